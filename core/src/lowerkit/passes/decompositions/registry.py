"""The table of rewrites."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.fx import Node

from lowerkit import ir
from lowerkit.ir.recorder import while_loop
from lowerkit.ir.types import example, size_of
from lowerkit.targets.kernel_bugs import KernelBug

F = TypeVar("F", bound=Callable[..., Any])
aten = torch.ops.aten
# Those under None are tried for every op.
_REWRITES: dict[Any, list[tuple[Callable[..., Any], Callable[[Node], bool], bool]]] = defaultdict(list)
_EXACT: set[Any] = set()
# On fewer elements than this, the slowest kernel takes less time than the further ops of a faster form.
_LARGE = 1 << 12


def rewrite(
    *ops: Any, when: Callable[[Node], bool] = lambda _node: True, exact: bool = False, needs_backend: bool = False
) -> Callable[[F], F]:
    """Register a function that computes `ops` in PyTorch, or returns NotImplemented.

    It gets every argument in the order of the schema, and the node too if it has a keyword `node`.
    For a result that the model does not use it may give None. An op of another library is given by its name, since
    that library may not be installed. A `KernelBug` stands for the calls that would meet it.
    With `exact`, the pieces get the mark of that name. With `needs_backend`, they are faster than the op's kernel only
    on a backend for the CPU, so the rewrite applies only if one can be offered them.
    """
    _EXACT.update(ops if exact else ())

    def register(function: F) -> F:
        for op in ops or [None]:
            _REWRITES[op].append((function, when, needs_backend))
        return function

    return register


def rewrites_of(node: Node, bug: KernelBug | None, *, has_backend: bool) -> Iterator[Callable[..., Any]]:
    """Yield the rewrites that apply to the op: those for its own kind, for every op, and then for its kernel's bug."""
    for key in (node.target, ir.op_name(node), None, *filter(None, [bug])):
        for function, applies, needs_backend in _REWRITES.get(key, ()):
            if (has_backend or not needs_backend) and applies(node):
                yield partial(_call, function, node)


def must_be_exact(node: Node) -> bool:
    """Return whether the op's rewrite has asked for that."""
    return node.target in _EXACT or ir.op_name(node) in _EXACT


def uses(node: Node, result: int) -> bool:
    """Return whether the model reads this one of the op's results."""
    return any(pick.args[1] == result for pick in ir.getitems(node))


def not_yet_rewritten(node: Node) -> bool:
    """Return whether the op is the model's own. A rewrite that calls the op again must ask, or it would never end."""
    return not ir.has_mark(node, ir.Mark.KERNEL_CALL)


def repeat(
    count: Any, step: Callable[..., Sequence[Tensor]], carried: Sequence[Tensor], operands: Sequence[Tensor] = ()
) -> list[Tensor]:
    """Call `step(index, *carried, *operands)` `count` times in a loop of the program, and return what it carries.

    The index is a tensor of shape [1], as the count may be. The step may read no fake tensor but its arguments.
    """
    limit = count if isinstance(count, Tensor) else torch.full((1,), count, dtype=torch.int64)
    return while_loop(
        lambda index, *rest: (index < rest[-1]).reshape(()),
        lambda index, *rest: [index + 1, *step(index, *rest[:-1])],
        [torch.zeros(1, dtype=torch.int64), *carried],
        [*operands, limit],
    )[1:]


def fixed(*sizes: Any) -> bool:
    """Return whether none of the sizes is dynamic."""
    return all(isinstance(size, int) for size in sizes)


def typical(size: Any) -> int:
    """Return the size in the example call. It may choose among forms that are right for every size."""
    return example(size_of(size))


def is_large(node: Node, elements: int | None = None) -> bool:
    """Return whether the op is worth a faster form for this many elements, by default those of its largest tensor.

    One with a size that depends on data is not, since that may be 0.
    """
    tensors = ir.tensors([ir.value(one) for one in (node, *node.all_input_nodes)])
    if ir.data_dependent_sizes(node) or any(ir.may_be_zero(size) for x in tensors for size in x.shape):
        return False
    sizes = [typical(x.numel()) for x in tensors]
    return min(sizes) > 0 and (max(sizes) if elements is None else elements) >= _LARGE


def _call(function: Callable[..., Any], node: Node, /, *args: Any, **kwargs: Any) -> Any:
    rest = list(ir.arguments(node).items())[len(args) :]
    keywords = {"node": node} if "node" in inspect.signature(function).parameters else {}
    return function(*args, *(kwargs.get(name, default) for name, default in rest), **keywords)
