"""Where in the user's model an op comes from. This is for people to read: no pass decides by it."""

import re
import traceback
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch.fx import Node

from lowerkit.wording import place

# In a model that has one module under two names, torch.export names an item of `layers[1:]` by its place in that slice.
_SLICED = re.compile(r"slice\((?:None|(\d+)), [^,]+, (?:None|(\d+))\)\.(\d+)")
_FRAME = re.compile(r'File "(.*)", line (\d+)')
_TORCH = Path(torch.__file__).parent
_LOWERKIT = Path(__file__).parents[1]


@dataclass(frozen=True)
class Origin:
    # The name and the qualified type of each module around the op, outermost first.
    modules: tuple[tuple[str, str], ...] = ()
    # The user's file and line.
    source: str = ""
    # The ops that this one is a piece of, outermost first.
    part_of: tuple[str, ...] = ()

    @property
    def module(self) -> str:
        """The name of the innermost module around the op."""
        return self.modules[-1][0] if self.modules else ""

    def piece_of(self, whole: str) -> "Origin":
        """Return the origin of a piece of this op, whose name is `whole`."""
        return replace(self, part_of=(*self.part_of, whole))

    def beside(self) -> "Origin":
        """Return the origin of an op that a pass adds next to this one."""
        return replace(self, part_of=())

    def __str__(self) -> str:
        return place(self.module, self.source)


def read_origin(node: Node, outer: Origin) -> Origin:
    """Return what torch.export noted on `node`. In a branch it notes less, and the `outer` op fills in."""
    stack = (node.meta.get("nn_module_stack") or {}).values()
    modules = tuple((_SLICED.sub(_name_item, name), str(kind)) for name, kind in stack)
    frames = [(file, int(line)) for file, line in _FRAME.findall(node.meta.get("stack_trace") or "")]
    users_frames = [(file, line) for file, line in frames if is_users_file(file)]
    source = _format_innermost(users_frames) or outer.source or _format_innermost(frames)
    earlier = [op for op in _list_ancestors(node.meta.get("from_node")) if op != str(node.target)]
    return Origin(modules or outer.modules, source, tuple(dict.fromkeys(earlier)))


def _name_item(found: re.Match[str]) -> str:
    start, step, index = (int(number or default) for number, default in zip(found.groups(), (0, 1, 0), strict=True))
    return str(start + step * index)


def copy_exported_origin(old: Node, new: Node) -> None:
    """Give a new node in torch.export's own graph the module and the line of another."""
    new.meta.update({key: old.meta[key] for key in ("nn_module_stack", "stack_trace", "torch_fn") if key in old.meta})


def users_line(error: BaseException) -> str:
    """Return the innermost line outside torch and lowerkit that `error` passed through, with its code."""
    stack = getattr(error, "real_stack", None) or traceback.extract_tb(error.__traceback__)
    for frame in reversed(stack):
        if is_users_file(frame.filename):
            code = f" (`{frame.line}`)" if frame.line else ""
            return f"{frame.filename}:{frame.lineno}{code}"
    return ""


def _list_ancestors(sources: Iterable[Any] | None) -> list[str]:
    """List the ATen ops from which a retrace made a node, the earliest first."""
    ancestors = []
    for source in sources or ():
        ancestors += _list_ancestors(source.from_node)
        if source.target.startswith("aten."):
            ancestors.append(source.target)
    return ancestors


def is_users_file(file: str) -> bool:
    """Return whether code in this file is the model's, and not that of torch or lowerkit."""
    path = Path(file)
    is_library = path.is_relative_to(_TORCH) or path.is_relative_to(_LOWERKIT) or path.name == "contextlib.py"
    return not is_library and not file.startswith("<eval_with_key>")


def _format_innermost(frames: list[tuple[str, int]]) -> str:
    if not frames:
        return ""
    file, line = frames[-1]
    return f"{file}:{line}"
