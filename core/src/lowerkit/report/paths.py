"""Takes the folders of the user's machine out of a report, since its page is made to be passed around."""

import re
from collections.abc import Iterator
from pathlib import PurePath, PureWindowsPath
from typing import Any

from lowerkit.report.reading import Facts

# These fields hold a path. Those that are names stay as they are, whatever they look like.
_PATHS, _NAMES = ("source", "reproducer"), ("method", "module", "modules", "name", "op", "backend")
# In a message, this finds the folders of an absolute path. One with a space is known only if a field has it too.
_FOLDERS = re.compile(r"(?<![\w.:/<-])(?:[A-Za-z]:[\\/]|/)(?:[^\s\\/'\"`]+[\\/])+")


def hide_folders(facts: Facts) -> Any:
    """Return a copy in which each path is only its file's name."""
    # The longest come first, since one may be the start of another.
    folders = sorted(set(_list_folders(facts)), key=len, reverse=True)

    def hide(value: Any, key: str) -> Any:
        if isinstance(value, dict):
            return {name: hide(one, name) for name, one in value.items()}
        if isinstance(value, list):
            return [hide(one, key) for one in value]
        if not isinstance(value, str) or key in _NAMES:
            return value
        if key in _PATHS:
            return PureWindowsPath(value).name  # That class knows both separators.
        if "/" not in value and "\\" not in value:
            return value
        for folder in folders:
            value = value.replace(folder, "")
        return _FOLDERS.sub("", value)

    return hide(facts, "")


def _list_folders(facts: Facts) -> Iterator[str]:
    for op in (*facts["ops"], *facts["verification"]["demoted"]):
        for path in filter(None, map(op.get, _PATHS)):
            is_absolute = PurePath(path).is_absolute() or PureWindowsPath(path).is_absolute()
            if is_absolute and len(folder := path.removesuffix(PureWindowsPath(path).name)) > 1:
                yield folder
