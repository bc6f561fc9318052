"""Writes layers as plain matrix products and tables, which are all that the dynamic modes can quantize."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional as F

from lowerkit import ir
from lowerkit.ir import MethodGraph, op_info
from lowerkit.ir.recurrent import CELLS, Cell, Layers, stack_layers, take_step
from lowerkit.passes.context import PassContext
from lowerkit.passes.decompose import Decomposer
from lowerkit.passes.tidy import tidy
from lowerkit.upstream.pytorch import untraced

aten = torch.ops.aten
# With more matrices than this, the ops that split and join them cost more than integers gain.
_MOST_MATRICES = 256
# The same holds for a window with more taps than this.
_MOST_TAPS = 32


def write_as_products(method: MethodGraph, context: PassContext) -> None:
    """Rewrite the recurrent layers, batches of experts, and 1x1 and 1D convolutions that are to be quantized."""
    decomposer, has_changed = Decomposer.for_context(context), False
    for node in list(method.ops()):
        if ir.identity(node) in context.wanted_as_products and (function := _choose_form(node)):
            if op_info.family(node) in CELLS:
                ir.add_mark(node, ir.Mark.RECURRENT)
            has_changed |= decomposer.rewrite(method, node, function)
    if has_changed:
        tidy(method)  # This folds the views of the weights.


def _choose_form(node: Node) -> Callable[..., Any] | None:
    if node.target is aten.convolution.default and op_info.weight_of(node):
        return _convolve_by_product
    if node.target in (aten.bmm.default, aten.matmul.default) and ir.constant(node.args[1]) is not None:
        return _multiply_one_by_one
    if op_info.picks_matrices(node):
        return _look_up_matrices
    if (cell := CELLS.get(op_info.family(node))) and "batch_first" in ir.arguments(node):
        return partial(_unroll_layers, cell)
    return None


def _convolve_by_product(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    _output_padding: list[int],
    groups: int,
) -> Any:
    """Lay the values under each window side by side, with the channels last, and multiply them by the weight."""
    kernel = weight.shape[2:]
    # The window may be long in the last dim, if that is the only one in which the layer has any extent.
    is_a_line = all(size == 1 for size in (*x.shape[2:-1], *kernel[:-1]))
    if transposed or groups != 1 or not (max(kernel) == 1 or (is_a_line and kernel[-1] <= _MOST_TAPS)):
        return NotImplemented
    stride, padding, dilation = (given * (len(kernel) // len(given)) for given in (stride, padding, dilation))
    if max(kernel) == max(stride) == 1 or all(isinstance(size, int) for size in x.shape[2:]):
        rows = _slice_taps(x, kernel, stride, padding, dilation)
    else:
        rows = _pick_taps(x, kernel, stride, padding, dilation)
    return F.linear(rows, weight.movedim(1, -1).flatten(1), bias).movedim(-1, 1)


def _slice_taps(x: Tensor, kernel: Sequence[int], stride: list[int], padding: list[int], dilation: list[int]) -> Tensor:
    """Return, for each place of the window, the channels under each of its taps in turn."""
    rows = _put_channels_last(x)
    if any(padding):
        rows = F.pad(rows, [0, 0, *(amount for amount in reversed(padding) for _ in range(2))])
    for dim, (taps, step, gap) in enumerate(zip(kernel, stride, dilation, strict=True), 1):
        if taps > 1 or step > 1:
            starts = rows.shape[dim] - gap * (taps - 1)
            rows = torch.cat([aten.slice(rows, dim, tap * gap, tap * gap + starts, step) for tap in range(taps)], -1)
    return rows


def _pick_taps(x: Tensor, kernel: Sequence[int], stride: list[int], padding: list[int], dilation: list[int]) -> Tensor:
    """Do the same along a dynamic dim, which no backend can slice. A depthwise convolution picks each tap."""
    channels, taps = x.shape[1], []
    with untraced():
        pickers = [one.view(kernel).repeat(channels, 1, *[1] * len(kernel)) for one in torch.eye(kernel[-1])]
    for picker in pickers:
        tap = aten.convolution(x, picker, None, stride, padding, dilation, False, [0] * len(kernel), channels)
        taps.append(_put_channels_last(tap))
    return torch.cat(taps, -1)


def _put_channels_last(x: Tensor) -> Tensor:
    """A view would have strides, about which later ops would ask questions that a dynamic size leaves open."""
    return torch.permute_copy(x, [0, *range(2, x.dim()), 1])


def _multiply_one_by_one(x: Tensor, weights: Tensor) -> Any:
    """Give each of a batch of constant matrices, as a dense mixture of experts has, a product of its own."""
    if weights.dim() != 3 or x.dim() < 2 or len(weights) > _MOST_MATRICES:
        return NotImplemented
    if len(weights) == 1:
        return F.linear(x if x.dim() > 2 else x[None], weights[0].T)
    if x.dim() == 2:
        x = x[None]
    is_shared = x.shape[-3] == 1
    products = [F.linear(x.narrow(-3, 0 if is_shared else index, 1), weights[index].T) for index in range(len(weights))]
    return torch.cat(products, -3)


def _look_up_matrices(experts: Tensor, *how: Any) -> Tensor:
    """Pick whole matrices as rows of a table, so that each row can have its own scales. The product stays in float."""
    count, rows, width = experts.shape
    chosen = how[-1] if isinstance(how[-1], Tensor) else how[-1][0]
    first_rows = torch.where(chosen < 0, chosen + count, chosen).long() * rows
    return F.embedding(first_rows.unsqueeze(-1) + torch.arange(rows), experts.reshape(count * rows, width))


def _unroll_layers(cell: Cell, x: Tensor, start: Any, *settings: Any) -> Any:
    *of_layers, batch_first = settings
    x = x.transpose(0, 1) if batch_first else x
    if not isinstance(x.shape[0], int):
        return NotImplemented
    y, *ends = stack_layers(partial(_unroll_steps, cell), x, start, Layers(*of_layers))
    return y.transpose(0, 1) if batch_first else y, *ends


def _unroll_steps(
    cell: Cell, state: Sequence[Tensor], projected: Tensor, weights: Mapping[str, Tensor], is_backwards: bool
) -> list[Tensor]:
    length, outputs = len(projected), {}
    state = [part[None] for part in state]  # With the dim of the steps, no step needs a reshape.
    for step in reversed(range(length)) if is_backwards else range(length):
        state = take_step(cell, projected.narrow(0, step, 1), state, weights)
        outputs[step] = state[0]
    return [*(part[0] for part in state), torch.cat([outputs[step] for step in range(length)])]
