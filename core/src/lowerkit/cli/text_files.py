"""Reads the text that `lowerkit run` is given: an argument, the file that one names, or standard input."""

import codecs
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from lowerkit.errors import LowerkitError
from lowerkit.tasks.evaluation.data_files import find_medium
from lowerkit.tasks.media.text import MOST_CHARACTERS

_READ_SUFFIXES = (".txt", ".md")
# A character has up to four bytes.
_MOST_BYTES = 4 * MOST_CHARACTERS


def read_argument(argument: str, task: str) -> str:
    """Return the text that an argument stands for. The name of a file is never taken for the text."""
    if argument == "-":
        return _join(read_standard_input(), "standard input")
    path = Path(argument)
    # Unlike those of `Path`, these functions raise nothing for a long text. A plain word is not meant as a name.
    is_file = os.path.exists(argument) and not os.path.isdir(argument)  # noqa: PTH110, PTH112
    if path.suffix.lower() in _READ_SUFFIXES and (is_file or argument.split() == [argument]):
        try:
            with path.open("rb") as file:
                return _join(_read_lines(file, argument), argument)
        except OSError as error:
            raise LowerkitError(
                f"cannot read {argument}: {error.strerror}. If that is the text itself, give it on standard input, "
                "with - as INPUT"
            ) from error
    if is_file and (medium := find_medium(path)) in ("image", "audio"):
        raise LowerkitError(f"{argument} is an {medium} file, and {task} takes the text itself")
    if is_file and argument != path.stem:
        raise LowerkitError(
            f"{argument} is a file, and only a {' or '.join(_READ_SUFFIXES)} file is read. To give its text, or its "
            "name as a text, send that to standard input, with - as INPUT"
        )
    return argument


def read_json_file(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            return json.loads(_join(_read_lines(file, path.name), path.name))
    except OSError as error:
        raise LowerkitError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise LowerkitError(f"{path.name} is not JSON: {error}") from error


def read_standard_input() -> Iterator[str]:
    """Yield each line as soon as it has come. A terminal may have an encoding other than UTF-8."""
    return _read_lines(sys.stdin.buffer, "standard input", sys.stdin.encoding if sys.stdin.isatty() else "utf-8-sig")


def _read_lines(file: BinaryIO, name: str, encoding: str = "utf-8-sig") -> Iterator[str]:
    for number, data in enumerate(iter(lambda: file.readline(_MOST_BYTES + 1), b""), start=1):
        # Windows saves "Unicode" so. A byte that ends a line of UTF-8 may there be half of any character.
        if number == 1 and data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            text = _decode(data + file.read(_MOST_BYTES), "utf-16", name)
        else:
            text = _decode(data, encoding, f"line {number} of {name}")
        yield from text.replace("\r\n", "\n").removesuffix("\n").split("\n")


def _decode(data: bytes, encoding: str, place: str) -> str:
    if len(data) > _MOST_BYTES:
        raise _explain_length(place)
    try:
        if "\0" not in (text := data.decode(encoding)):
            return text
    except UnicodeDecodeError:
        pass
    raise LowerkitError(f"{place} is not text in {encoding.removesuffix('-sig').upper()}. Convert it, as with iconv")


def _join(lines: Iterator[str], name: str) -> str:
    kept, length = [], -1
    for line in lines:
        kept.append(line)
        if (length := length + len(line) + 1) > MOST_CHARACTERS:
            raise _explain_length(name)
    return "\n".join(kept)


def _explain_length(place: str) -> LowerkitError:
    return LowerkitError(f"{place} is too long: a pipeline takes {MOST_CHARACTERS:,} characters. Give it in parts")
