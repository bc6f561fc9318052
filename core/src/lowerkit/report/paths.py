"""Takes the folders of the user's machine out of a report or a profile, since those are made to be passed around."""

import re
from collections.abc import Iterator, Mapping
from pathlib import PureWindowsPath
from typing import Any

# These fields hold a path.
_PATHS = ("source", "reproducer")
# These fields hold names, which stay as they are even if they look like paths.
_NAMES = ("method", "module", "modules", "name", "op", "backend")

# The rest finds a path in a message, such as the error of another library.
_START = r"(?<![\w./\\<>)\]-])(?:file:/{2,3}|[A-Za-z]:[\\/]+|(?:~\w*|\.\.?)[\\/]|\\{2,}|/)"
_WORD = r"(?:[^\s\\/'\"`]|(?<=\w)'(?=\w))+"
# A folder's name may have a few spaces. A word that ends as a clause or a file's name does is followed by prose.
_FOLDER = rf"(?:(?!\S*(?:[.,:;)]|\.\w+|:\d+) ){_WORD} ){{0,4}}{_WORD}[\\/]+"
_PATH = re.compile(rf"{_START}(?P<folders>(?:{_FOLDER})*)(?P<last>[^\s\\/'\"`,;:)\]]*)")


def hide_folders(facts: Mapping[str, Any]) -> Any:
    """Return a copy in which each path is only its file's name."""
    # The longest come first, since one may be the start of another.
    folders = sorted(set(_list_folders(facts)), key=len, reverse=True)

    def hide(value: Any, key: str) -> Any:
        if isinstance(value, str) and ("/" in value or "\\" in value) and key not in _NAMES:
            return _name_file(value) if key in _PATHS else _hide_in_message(value, folders)
        if isinstance(value, dict):
            return {name: hide(one, name) for name, one in value.items()}
        return [hide(one, key) for one in value] if isinstance(value, list | tuple) else value

    return hide(dict(facts), "")


def _name_file(path: str) -> str:
    # A path that starts inside PyTorch's package is the same on every machine.
    return path if path.startswith("torch/") else PureWindowsPath(path).name  # That class knows both separators.


def _hide_in_message(message: str, known_folders: list[str]) -> str:
    def shorten(path: re.Match[str]) -> str:
        if not path["folders"] and path[0] == f"/{path['last']}":  # It is a division, or a folder of every machine.
            return path[0]
        # A last part without a suffix may itself be a folder.
        return path["last"] if "." in path["last"].strip(".") else "..."

    # The folders of the model's sources are known, whatever their names hold.
    for folder in known_folders:
        message = re.sub(rf"(?<![\w./\\-]){re.escape(folder)}", "./", message)
    return _PATH.sub(shorten, message)


def _list_folders(facts: Mapping[str, Any]) -> Iterator[str]:
    for source in {row.get("source", "") for row in facts.get("ops") or facts.get("steps", ())}:
        if len(folder := source.removesuffix(_name_file(source))) > 1:
            yield folder
