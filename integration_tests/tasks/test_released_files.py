"""Files of task format 1 still give what the release that wrote them gave. Each is of a tiny random checkpoint."""

import json
import lzma
from pathlib import Path

import pytest

import checkpoints
import lowerkit

RELEASED = Path(__file__).with_name("released")
# Of a long text, this has only the start.
RESULTS = json.loads((RELEASED / "results.json").read_text(encoding="utf-8"))


@pytest.mark.filterwarnings("ignore::lowerkit.LowerkitWarning")  # A random model writes until its cache is full.
@pytest.mark.parametrize("name", RESULTS)
def test_a_file_of_version_1_gives_the_same_result(name):
    run, wanted = lowerkit.pipeline(lzma.decompress((RELEASED / f"{name}.pte.xz").read_bytes())), RESULTS[name]
    result = run(checkpoints.sound(1) if run.task == "speech-recognition" else "The café in Paris is good.")
    if isinstance(wanted, str):
        assert result.startswith(wanted)
    elif run.task == "embedding":
        assert result.tolist() == [pytest.approx(wanted[0], abs=1e-5)]
    else:
        assert result == [row | {"score": pytest.approx(row["score"], abs=1e-5)} for row in wanted]
