"""Turns an exception that no stage expected into a LowerkitError that says where it arose, and whose fault it is.

The user's code and the plugins' hooks run under `errors.blamed_on`. So an exception that gets here means that the host
ran out of something, or that lowerkit has a bug.
"""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from torch.fx import Node

from lowerkit import ir
from lowerkit.errors import LowerkitError, LowerkitWarning, summary

# This has the name of each stage by the package or module that holds it.
_STAGES = {
    "driver.arguments": "the reading of the arguments",
    "frontend": "capture",
    "quantize": "quantization",
    "placement": "placement",
    "emit.compile": "compilation",
    "emit": "emission",
    "verify": "verification",
    "driver.repair": "repair",
    "driver.report_data": "the writing of the report",
}


@contextmanager
def crashes_explained(step: str | None = None) -> Iterator[None]:
    """Let no exception but a LowerkitError leave the block.

    Args:
        step: What the block does, such as "the pass tidy". By default the traceback tells which stage it was.
    """
    try:
        yield
    except (LowerkitError, LowerkitWarning):  # The user's filters may have made an error of a warning.
        raise
    except Exception as error:
        raise LowerkitError(_explain(error, step)) from error


def _explain(error: Exception, step: str | None) -> str:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if _module_of(frame).startswith("lowerkit.")]
    step = step or _find_stage(frames)
    node = _find_op(frames)
    at_op = f" at {ir.describe(node)}" if node else ""
    # PyTorch has no exception class for a failed allocation on the CPU, so only its words tell.
    if isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and "can't allocate memory" in str(error)):
        return (
            f"this machine ran out of memory in {step}{at_op}. Free some, use smaller inputs, or lower the max of a "
            f"Dim. ({summary(error)})"
        )
    if isinstance(error, RecursionError):
        return (
            f"Python's recursion limit was reached in {step}{at_op}. If the model or its inputs are nested very "
            "deeply, raise it with sys.setrecursionlimit. Otherwise this is a bug in lowerkit."
        )
    if isinstance(error, OSError) and error.errno:
        return f"the operating system refused a request in {step}: {error}"
    return f"{step} failed{at_op}, which is a bug in lowerkit: {summary(error)}"


def _find_stage(frames: list[FrameType]) -> str:
    """Return the outermost stage that the frames are in."""
    for frame in frames:
        for module, stage in _STAGES.items():
            if f"{_module_of(frame)}.".startswith(f"lowerkit.{module}."):
                return stage
    return "lowering"


def _find_op(frames: list[FrameType]) -> Node | None:
    """Return the op that the innermost function was working on. Throughout the core its variable is called `node`."""
    for frame in reversed(frames):
        node = frame.f_locals.get("node")
        if isinstance(node, Node) and ir.has_origin(node):
            return node
    return None


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
