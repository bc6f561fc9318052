"""Splits texts with ExecuTorch's C++ tokenizer. It may crash on a file, so it runs in a process of its own.

That process runs this file as a script, which therefore imports nothing of lowerkit.
"""

import json
import re
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

PACKAGE = "pytorch_tokenizers"
_SECONDS = 60
_TOKENIZER, _TEXTS, _RESULTS = "tokenizer.json", "texts.json", "results.jsonl"
# It logs some causes of a failure as errors, and others as information.
_LOGGED_ERROR = re.compile(r"^(?:E tokenizers:\S+ |I tokenizers:\S+ (?=Could not))(.*)", re.MULTILINE)


@dataclass(frozen=True)
class TokenizerTrial:
    """What the C++ tokenizer did with a file.

    Attributes:
        ids: For each text before any failure, its ids without the special tokens that a tokenizer adds, and with them.
        failure: Why it stopped before the last text, if it did.
    """

    has_loaded: bool
    ids: Sequence[list[list[int]]]
    failure: str | None


def is_installed() -> bool:
    return find_spec(PACKAGE) is not None


def try_tokenizer(description: bytes, texts: Sequence[str]) -> TokenizerTrial:
    """Take the content of a tokenizer.json."""
    with TemporaryDirectory(prefix="lowerkit-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        (folder / _TOKENIZER).write_bytes(description)
        (folder / _TEXTS).write_text(json.dumps(texts), encoding="ascii")
        (folder / _RESULTS).touch()
        failure = _run_script(folder)
        # The first line says only that the file has loaded, and a crash may leave the last one unfinished.
        lines = (folder / _RESULTS).read_text(encoding="ascii").split("\n")[:-1]
    ids = [json.loads(line) for line in lines[1:]]
    return TokenizerTrial(bool(lines), ids, failure if len(ids) < len(texts) else None)


def _run_script(folder: Path) -> str:
    """Return the likeliest cause of a failure, in case there was one."""
    # With -P, the modules beside this one cannot hide those of the same name.
    command = [sys.executable, "-P", __file__]
    try:
        done = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, timeout=_SECONDS)
    except subprocess.TimeoutExpired:
        return f"it did not finish in {_SECONDS} seconds"
    log = done.stderr.decode(errors="replace").strip()
    if done.returncode != 1:  # That is the status of an exception.
        return "it crashed"
    return (_LOGGED_ERROR.findall(log) or [log.rpartition("\n")[2]])[-1]


def _split_texts() -> None:
    tokenizer = import_module(PACKAGE).CppHFTokenizer()
    tokenizer.load(_TOKENIZER)
    with Path(_RESULTS).open("w", encoding="ascii") as results:
        print(file=results, flush=True)
        for text in json.loads(Path(_TEXTS).read_bytes()):
            print([tokenizer.encode(text, bos=count, eos=count) for count in (0, 1)], file=results, flush=True)


if __name__ == "__main__":
    _split_texts()
