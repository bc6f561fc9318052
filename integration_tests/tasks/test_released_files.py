"""Files of task format 1 still give what the release that wrote them gave. Each is of a tiny random checkpoint."""

import json
import lzma
from functools import partial
from pathlib import Path

import pytest

import checkpoints
import lowerkit
from lowerkit.tasks.registry import find_task

RELEASED = Path(__file__).with_name("released")
# Of a long text, this has only the start.
RESULTS = json.loads((RELEASED / "results.json").read_text(encoding="utf-8"))
INPUTS = {"text": "The café in Paris is good.", "image": checkpoints.photo(), "audio": checkpoints.sound(1)}


@pytest.mark.filterwarnings("ignore::lowerkit.LowerkitWarning")  # A random model writes until its cache is full.
@pytest.mark.parametrize("name", RESULTS)
def test_a_file_of_version_1_gives_the_same_result(name):
    run, wanted = lowerkit.pipeline(lzma.decompress((RELEASED / f"{name}.pte.xz").read_bytes())), RESULTS[name]
    options = {"threshold": 0} if run.task == "object-detection" else {}
    result = run(INPUTS[find_task(run.task).medium], **options)
    if isinstance(wanted, str):
        assert result.startswith(wanted)
    elif run.task == "embedding":
        assert result.tolist() == [pytest.approx(wanted[0], abs=1e-5)]
    else:
        near = {"score": partial(pytest.approx, abs=1e-5), "box": partial(pytest.approx, abs=1e-3)}
        assert result and result == [
            {key: near[key](x) if key in near else x for key, x in row.items()} for row in wanted
        ]
