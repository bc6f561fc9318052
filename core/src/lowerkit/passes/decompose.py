"""Takes composite ops apart, one at a time."""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from lowerkit import ir
from lowerkit.errors import LowerkitError, summary
from lowerkit.ir import MethodGraph, inline, op_info, provenance
from lowerkit.ir.dims import Dims
from lowerkit.ir.quantized import DEQUANTIZE, QUANTIZE
from lowerkit.passes.context import PassContext
from lowerkit.passes.decompositions import is_complex_arithmetic, must_be_exact, rewrites_of
from lowerkit.targets import portable
from lowerkit.targets.releases import Release
from lowerkit.upstream import exir
from lowerkit.upstream.pytorch import Op, is_composite, python_definition, reference_decomposition

aten = torch.ops.aten
_TRANSFORMS = (aten._fft_c2c.default, aten._fft_c2r.default, aten._fft_r2c.default)


def decompose(method: MethodGraph, context: PassContext) -> None:
    """Leave only the ops that a backend keeps whole, and those that ExecuTorch takes as basic."""
    decomposer = Decomposer.for_context(context)
    for node in list(method.ops()):
        decomposer.expand_unless_preserved(method, node)


def decompose_early(method: MethodGraph, context: PassContext) -> None:
    """Apply the user's own decompositions, and take apart the ops that find a size in a way that no kernel has.

    Their pieces tell how large such a size can be, which other decompositions need to know.
    """
    decomposer = Decomposer.for_context(context)
    for node in list(method.ops()):
        if decomposer.is_due_early(node):
            decomposer.expand(method, node)


@dataclass(frozen=True)
class Decomposer:
    """Takes the ops of one method apart, for this pass and for placement, where no backend takes an op whole."""

    preserved: Collection[object]
    dims: Dims
    runtime: Release
    users_decompositions: Mapping[Op, Callable[..., Any]] = field(default_factory=dict)

    @classmethod
    def for_context(cls, context: PassContext) -> "Decomposer":
        return cls(context.preserved, context.dims, context.runtime, context.decompositions)

    def expand(self, method: MethodGraph, node: Node, *, force: bool = False, has_backend: bool = False) -> bool:
        """Take `node` apart if the portable kernels cannot run it whole, or with `force` if there is any way to.

        `has_backend` says that a backend for the CPU will be offered the pieces.
        The pieces are taken apart in turn. The result tells whether the op is gone.
        """
        users_function = self._find_users_function(node)
        functions = _list_definitions(node, self.runtime, force, has_backend)
        if users_function:
            users_function = partial(_call_users_function, users_function, ir.value(node))
            functions = itertools.chain([users_function], functions)
        return any(self.rewrite(method, node, one, is_users=one is users_function) for one in functions)

    def rewrite(self, method: MethodGraph, node: Node, function: Callable[..., Any], *, is_users: bool = False) -> bool:
        """Replace `node` by the ops that `function` calls, unless it returns NotImplemented, and take those apart."""
        try:
            with self.dims.kept_dynamic(node):
                pieces = inline.inline(node, function, method.fake_mode)
        except LowerkitError:
            raise
        except Exception as error:
            raise LowerkitError(_explain(node, error, is_users=is_users)) from error
        if pieces is None:
            return False
        for piece in pieces:
            ir.add_mark(piece, _marks_of_piece(piece, node))
        for piece in pieces:
            self.expand_unless_preserved(method, piece)
        return True

    def expand_unless_preserved(self, method: MethodGraph, node: Node) -> None:
        is_compound = node.target not in self.preserved and _is_compound(node.target, self.runtime)
        if is_compound or is_complex_arithmetic(node) or self.is_due_early(node):
            self.expand(method, node)

    def is_due_early(self, node: Node) -> bool:
        """Return whether the op is taken apart whatever the backends say."""
        return ir.has_mark(node, ir.Mark.FINDS_A_SIZE) or self._find_users_function(node) is not None

    def _find_users_function(self, node: Node) -> Callable[..., Any] | None:
        # A decomposition may call its own op, as on another dtype.
        if not isinstance(node.target, Op) or ir.has_mark(node, ir.Mark.KERNEL_CALL):
            return None
        return self.users_decompositions.get(node.target)


def _call_users_function(function: Callable[..., Any], expected: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = function(*args, **kwargs)
    if result is not NotImplemented and _describe_types(result) != _describe_types(expected):
        raise TypeError(f"it returns {_describe_types(result)}, where the op returns {_describe_types(expected)}")
    return result


def _describe_types(results: Any) -> str:
    """Describe the dtypes and shapes. One dynamic size can be written in many ways, so those are all alike."""
    shapes = [
        (x.dtype, [size if isinstance(size, int) else "dynamic" for size in x.shape]) for x in ir.tensors(results)
    ]
    return ", ".join(f"{dtype} of shape {shape}" for dtype, shape in shapes)


def _explain(node: Node, error: Exception, *, is_users: bool) -> str:
    line = provenance.users_line(error)
    cause = f"{summary(error)} (at {line})" if line else summary(error)
    if is_users:
        return f"the function that decompositions= gives for {ir.describe(node)} fails: {cause}"
    return (
        f"{ir.describe(node)} cannot be expressed in ExecuTorch's ops: {cause}. Give lower a function that computes it "
        f"with other ops, from the same arguments: decompositions={{torch.ops.{ir.op_name(node)}: function}}"
    )


def _marks_of_piece(piece: Node, whole: Node) -> ir.Mark:
    """Return what a later stage must know of a piece, now that the op it came from is gone."""
    inherited = ir.Mark.NO_NEGATIVE_INDEX | ir.Mark.CONVERTS | ir.Mark.COMPLEX_KERNEL | ir.Mark.RECURRENT
    marks = ir.marks(whole) & (inherited | ir.Mark.EXACT)
    if must_be_exact(whole):
        marks |= ir.Mark.EXACT
    if whole.target is aten.index_copy.default:
        marks |= ir.Mark.NO_NEGATIVE_INDEX
    if whole.target in (QUANTIZE, DEQUANTIZE):
        marks |= ir.Mark.CONVERTS
    if whole.target is aten.view_as_complex.default:
        marks |= ir.Mark.COMPLEX_KERNEL
    # The rewrites of all the transforms end in the one kernel that the runtime has for them.
    if piece.target is whole.target or (piece.target is aten._fft_r2c.default and whole.target in _TRANSFORMS):
        marks |= ir.Mark.KERNEL_CALL
    # A primitive leads back to the op that it stands for, which must not be taken apart into it again.
    if getattr(whole.target, "namespace", "") == "prims" and op_info.family(piece) == op_info.family(whole):
        marks |= ir.Mark.KERNEL_CALL
    return marks


def _is_compound(op: Any, runtime: Release) -> bool:
    """Return whether ExecuTorch does not take the op as basic."""
    if not isinstance(op, Op):
        return False
    return op in exir.decompositions() or (is_composite(op) and (op.is_view or not portable.has_kernel(op, runtime)))


def _list_definitions(node: Node, runtime: Release, force: bool, has_backend: bool) -> Iterator[Callable[..., Any]]:
    """Yield the functions that write the op in other ops, best first."""
    op = node.target
    if not isinstance(op, Op):
        return
    bug = portable.find_bug(node, runtime)
    yield from rewrites_of(node, bug, has_backend=has_backend)
    if op in exir.decompositions():
        yield exir.decompositions()[op]
    if is_composite(op) and (force or _is_compound(op, runtime)):
        yield op.decompose
    # The reference for an op that PyTorch itself takes as basic only calls that op again.
    lacks_kernel = (bug or not portable.has_kernel(op, runtime)) and not ir.has_mark(node, ir.Mark.KERNEL_CALL)
    if (force or lacks_kernel) and (reference := reference_decomposition(op)):
        yield reference
    if lacks_kernel and (body := python_definition(op)):
        yield body
