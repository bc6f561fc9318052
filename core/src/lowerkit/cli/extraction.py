"""`lowerkit extract`."""

import json
import re
import warnings
from collections.abc import Mapping
from pathlib import Path

from lowerkit import files
from lowerkit.cli.output_guard import OutputGuard
from lowerkit.cli.tokenizer_check import check_tokenizer
from lowerkit.cli.wrappers.languages import LANGUAGES
from lowerkit.cli.wrappers.rendering import write_wrapper
from lowerkit.errors import LowerkitError, LowerkitWarning
from lowerkit.runtime import reading
from lowerkit.tasks.stored import (
    CHAT_TEMPLATE,
    GENERATION_CONFIG,
    TOKENIZER,
    TOKENIZER_CONFIG,
    StoredTask,
    require_task,
)

_DESCRIPTION = "task.json"
_PACKAGE = re.compile(r"[A-Za-z]\w*(\.[A-Za-z]\w*)*", re.ASCII)


def extract_files(program: Path, folder: Path, *, overwrites: bool) -> list[Path]:
    """Write the files of a program's task into the folder, and return their paths."""
    pte = files.read(program)
    stored = require_task(pte, str(program))
    methods = reading.read_intact(pte, str(program)).signatures
    named = {**stored.files, _DESCRIPTION: json.dumps(stored.describe(), indent=1).encode()}
    if CHAT_TEMPLATE in named:
        try:
            named[TOKENIZER_CONFIG] = _complete_chat_config(stored)
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise LowerkitError(f"{program} has a damaged tokenizer or chat template") from error
    paths = _save({folder / name: data for name, data in named.items()}, folder, program, overwrites)
    if TOKENIZER in named and (warning := check_tokenizer(named[TOKENIZER], methods)):
        warnings.warn(warning, LowerkitWarning, stacklevel=2)
    return paths


def extract_code(program: Path, code: str, output: Path, *, package: str | None = None, overwrites: bool) -> Path:
    """Write a wrapper of any program, and return its path.

    `output` is a source file, after which the class is named, or else a folder. Then both are named after the program.
    """
    language = LANGUAGES[code]
    if package is not None and code != "kotlin":
        raise LowerkitError("--package is only for --code kotlin")
    if package is not None and not _PACKAGE.fullmatch(package):
        raise LowerkitError(f"{package!r} is no name of a package, such as com.example.app")
    if package:  # A part may be a keyword, as "in" is for India.
        package = ".".join(f"`{part}`" if part in language.reserved.split() else part for part in package.split("."))
    is_file = output.suffix in language.suffixes
    if not is_file and any(output.suffix in other.suffixes for other in LANGUAGES.values()) and not output.is_dir():
        raise LowerkitError(f"a {language.name} wrapper is saved as {language.suffixes[0]}, not as {output.name}")
    contents = reading.read_intact(files.read(program), str(program))
    name, source = write_wrapper(contents, language, (output if is_file else program).stem, package)
    path = output if is_file else output / f"{name}{language.suffixes[0]}"
    _save({path: source.encode()}, path.parent, program, overwrites)
    for fault in contents.faults:
        warnings.warn(fault, LowerkitWarning, stacklevel=2)
    return path


def _complete_chat_config(stored: StoredTask) -> bytes:
    """Return a tokenizer_config.json with the template and the end token, both of which react-native-executorch needs.

    A file of task format 1 has the template only in a file of its own.
    """
    config, lacking = stored.read_json(TOKENIZER_CONFIG), {}
    if "chat_template" not in config:
        lacking["chat_template"] = stored.files[CHAT_TEMPLATE].decode()
    if not config.get("eos_token") and GENERATION_CONFIG in stored.files:
        ends = stored.read_json(GENERATION_CONFIG).get("eos_token_id")
        added = {token["id"]: token["content"] for token in stored.read_json(TOKENIZER).get("added_tokens", ())}
        if known := [added[end] for end in (ends if isinstance(ends, list) else [ends]) if end in added]:
            lacking["eos_token"] = known[0]
    return json.dumps(config | lacking).encode() if lacking else stored.files[TOKENIZER_CONFIG]


def _save(contents: Mapping[Path, bytes], folder: Path, program: Path, overwrites: bool) -> list[Path]:
    # A checkpoint's own folder has files of these names, with more in them. A wrapper may have been edited.
    for path, data in contents.items():
        if not overwrites and path.is_file() and files.read(path) != data:
            raise LowerkitError(f"{path} exists, and has another content. Choose another folder, or give --force")
    files.make_folder(folder)
    OutputGuard(contents).protect(program)
    files.write(dict(contents.items()))
    return list(contents)
