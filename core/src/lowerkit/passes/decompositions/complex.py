"""Complex arithmetic on real and imaginary parts, which backends and kernels can compute.

Each op takes its operands apart with `view_as_real` and puts its result together with `view_as_complex`.
Between two such ops the pair cancels, so only a model's own inputs and outputs stay complex.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from lowerkit import ir
from lowerkit.ir import op_info
from lowerkit.passes.decompositions.registry import aten, rewrite
from lowerkit.upstream import exir
from lowerkit.upstream.pytorch import call, is_composite, pytree, untraced

Parts = tuple[Any, ...]
_BORDERS = (aten.view_as_real.default, aten.view_as_complex.default)
# f(a + bi) = f(a) + f(b)i, as for every op that only moves data.
_LINEAR = frozenset({"add", "cumsum", "index_put", "mean", "neg", "scatter_add", "sub", "sum", "where"})
_BILINEAR = frozenset({"bmm", "mm", "mul"})


def is_complex_arithmetic(node: Node) -> bool:
    values = ir.tensors([ir.value(x) for x in (node, *node.all_input_nodes)])
    final = ir.has_mark(node, ir.Mark.COMPLEX_KERNEL)
    return any(x.is_complex() for x in values) and node.target not in _BORDERS and not final


def parts(z: Any) -> Parts:
    if not isinstance(z, Tensor):
        return complex(z).real, complex(z).imag
    return (
        tuple(torch.view_as_real(z).unbind(-1))
        if z.is_complex()
        else (z, torch.zeros((), dtype=z.dtype).expand(z.shape))
    )


@rewrite(aten.complex.default)
def joined(real: Tensor, imaginary: Tensor) -> Tensor:
    return torch.view_as_complex(torch.stack(torch.broadcast_tensors(real, imaginary), -1))


@rewrite(aten.view_as_complex.default)
def as_complex(pairs: Tensor) -> Tensor:
    """Make a complex output. The kernels have no such view, but can convert, multiply and add."""
    how = {"dtype": pairs.dtype.to_complex(), "dim_order": list(range(pairs.dim() - 1))}
    real, imaginary = (exir.CONVERT(part.contiguous(), **how) for part in pairs.unbind(-1))
    with untraced():
        unit = torch.tensor(1j, dtype=real.dtype)
    return real + imaginary * unit.expand(real.shape)  # The kernel for a single factor takes no complex one.


def _polar(size: Tensor, angle: Tensor) -> Parts:
    return size * angle.cos(), size * angle.sin()


def _multiply(product: Callable[[Any, Any], Tensor], x: Any, y: Any) -> Parts:
    (a, b), (c, d) = parts(x), parts(y)
    if _is_real(y):
        return product(a, c), product(b, c)
    if _is_real(x):
        return product(a, c), product(a, d)
    return product(a, c) - product(b, d), product(a, d) + product(b, c)


def _is_real(z: Any) -> bool:
    return not (z.is_complex() if isinstance(z, Tensor) else isinstance(z, complex))


def _quotient(x: Any, y: Any) -> Parts:
    (a, b), (c, d) = parts(x), parts(y)
    return (a * c + b * d) / (c * c + d * d), (b * c - a * d) / (c * c + d * d)


def _conjugate(z: Tensor) -> Parts:
    return parts(z)[0], -parts(z)[1]


_BY_FAMILY: dict[str, Callable[..., Any]] = {
    "abs": lambda z: torch.view_as_real(z).square().sum(-1).sqrt(),
    "angle": lambda z: torch.atan2(*reversed(parts(z))),
    "_conj": _conjugate,
    "_conj_physical": _conjugate,
    "div": _quotient,
    "exp": lambda z: _polar(parts(z)[0].exp(), parts(z)[1]),
    "polar": _polar,
    "reciprocal": lambda z: _quotient(1, z),
}


@rewrite(when=is_complex_arithmetic)
def on_parts(*arguments: Any, node: Node) -> Any:
    family, result = op_info.family(node), ir.value(node)
    if is_composite(node.target):
        return NotImplemented  # Its pieces come back here.
    if family == "_to_copy":
        wide = result.dtype.to_real()
        pair = tuple(part.to(wide) for part in parts(arguments[0]))
        return joined(*pair) if result.is_complex() else pair[0]
    if family in _BY_FAMILY:
        pair = _BY_FAMILY[family](*arguments)
    elif family in _BILINEAR:
        product: Any = torch.mul if family == "mul" else node.target
        pair = _multiply(product, *arguments)
    elif family in _LINEAR or op_info.only_moves_data(node):
        pair = tuple(_on_one_part(node, arguments, side) for side in (0, 1))
    else:
        return NotImplemented
    if not isinstance(pair, tuple):
        return pair
    return pytree.tree_map(
        lambda a, b, like: joined(a.to(like.dtype.to_real()), b.to(like.dtype.to_real())), *pair, result
    )


def _on_one_part(node: Node, arguments: Any, side: int) -> Any:
    def part(name: str, x: Any) -> Any:
        is_operand = (
            name not in ("index", "indices", "condition") if isinstance(x, Tensor) else name in ("other", "value")
        )
        return parts(x)[side] if is_operand else x.to_real() if isinstance(x, torch.dtype) else x

    named = zip(ir.arguments(node), arguments, strict=True)
    return call(node.target, *(pytree.tree_map(partial(part, name), argument) for name, argument in named))
