"""Each pass on a small model: the graph before it, the graph after it, and that both compute the same."""

# ruff: noqa: E501  (a graph has a line for each node)

import re
import textwrap
from dataclasses import dataclass, field
from typing import Any

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lowerkit
from harness import Fn, inputs_from, trained
from lowerkit import ir
from lowerkit.driver.passes import PASSES, Stage
from lowerkit.ir.evaluate import run
from lowerkit.ir.text import Printer
from lowerkit.passes.backend_passes import run_backend_passes
from lowerkit.passes.bound_data_sizes import bound_data_sizes
from lowerkit.plugin import Claim, Int8, Quantizer, hookimpl, narrow_kv_cache, reduce_ranks, replace_op
from lowerkit.upstream import exir  # noqa: F401  (registers the quantized ops)
from toy import Toy

aten, pt2e = torch.ops.aten, torch.ops.quantized_decomposed
LAYERS = (aten.linear.default, aten.scaled_dot_product_attention.default)


class Keeper(Toy):
    """Keeps linear layers and attention whole, runs the given passes, and can quantize."""

    def __init__(self, passes=(), only_int8=False, more_ops=()):
        super().__init__([*LAYERS, *more_ops], LAYERS)
        self.passes, self.only_int8 = passes, only_int8

    @hookimpl
    def lowerkit_graph_passes(self):
        return self.passes

    @hookimpl
    def lowerkit_quantizer(self):
        once_quantized = (lambda node, formats: Claim((node,))) if self.only_int8 else None
        return Quantizer(("int8", "int8-dynamic", "fp16"), lambda node: Int8.WEIGHTED, once_quantized)


@dataclass
class Case:
    model: Any
    inputs: list
    before: str
    after: str
    options: dict = field(default_factory=dict)
    backend: Keeper = field(default_factory=Keeper)


@torch.library.custom_op("passes::nms", mutates_args=())
def nms(boxes: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    """This keeps the best box."""
    return scores.argmax(0, keepdim=True)


nms.register_fake(lambda boxes, scores: scores.new_empty(1, dtype=torch.int64))


def through_int8(x, scale=0.5, zero_point=0):
    qparams = scale, zero_point, -128, 127, torch.int8
    return pt2e.dequantize_per_tensor(pt2e.quantize_per_tensor(x, *qparams), *qparams)


def quantize_dynamically(x):
    qparams = *pt2e.choose_qparams.tensor(x, -128, 127, 1e-9, torch.int8), -128, 127, torch.int8
    return pt2e.dequantize_per_tensor.tensor(pt2e.quantize_per_tensor.tensor(x, *qparams), *qparams)


def attend_to_repeated_heads(query, key):
    repeated = key.unsqueeze(2).expand(1, 2, 2, 3, 8).reshape(1, 4, 3, 8)
    return F.scaled_dot_product_attention(query, repeated, repeated)


def write_and_attend(m, query, place, mask):
    cache = m.cache.index_copy_(2, place, m.fc(query.tanh()))
    return F.scaled_dot_product_attention(query, cache, cache, mask)


def attend_to_a_cache(m, query, mask):
    return F.scaled_dot_product_attention(query, m.cache, m.cache, mask) + m.cache.add_(1).sum()


def square_by_multiplying(ops):
    squares = [op for op in ops if op.target is aten.pow.Tensor_Scalar and op.args[1] == 2]
    for op in squares:
        replace_op(op, lambda x, exponent: x * x)
    return bool(squares)


# The name of a case starts with that of its pass.
CASES = {
    "adopt_fake_quantized": Case(
        lambda x: torch.fake_quantize_per_tensor_affine(x, 0.5, 128, 0, 255),
        [(3,)],
        before="""
            args_0: float32[3] = input
            fake_quantize_per_tensor_affine: float32[3] = aten.fake_quantize_per_tensor_affine.default(args_0, 0.5, 128, 0, 255)
            return fake_quantize_per_tensor_affine
        """,
        after="""
            args_0: float32[3] = input
            quantize_per_tensor_default: int8[3] = quantized_decomposed.quantize_per_tensor.default(args_0, 0.5, 0, -128, 127, int8)
            dequantize_per_tensor_default: float32[3] = quantized_decomposed.dequantize_per_tensor.default(quantize_per_tensor_default, 0.5, 0, -128, 127, int8)
            return dequantize_per_tensor_default
        """,
    ),
    "decompose_early": Case(
        lambda x: x[x > 0],
        [(3,)],
        before="""
            args_0: float32[3] = input
            gt: bool[3] = aten.gt.Scalar(args_0, 0)
            index: float32[u0] = aten.index.Tensor(args_0, [gt])  # finds a size
            return index
        """,
        after="""
            args_0: float32[3] = input
            gt: bool[3] = aten.gt.Scalar(args_0, 0)
            nonzero_default: int64[u0, 1] = aten.nonzero.default(gt)  # finds a size
            select_int: int64[u0] = aten.select.int(nonzero_default, 1, 0)
            index_select_default: float32[u0] = aten.index_select.default(args_0, 0, select_int)
            return index_select_default
        """,
    ),
    "adopt_quantized": Case(
        quantize_dynamically,
        [(1, 4)],
        before="""
            args_0: float32[1, 4] = input
            choose_qparams: (float64[1], int64[1]) = quantized_decomposed.choose_qparams.tensor(args_0, -128, 127, 1e-09, int8)
            getitem: float64[1] = choose_qparams[0]
            getitem_1: int64[1] = choose_qparams[1]
            quantize_per_tensor: int8[1, 4] = quantized_decomposed.quantize_per_tensor.tensor(args_0, getitem, getitem_1, -128, 127, int8)
            dequantize_per_tensor: float32[1, 4] = quantized_decomposed.dequantize_per_tensor.tensor(quantize_per_tensor, getitem, getitem_1, -128, 127, int8)
            return dequantize_per_tensor
        """,
        after="""
            args_0: float32[1, 4] = input
            dequantize_per_tensor: float32[1, 4] = lowerkit.round_rows.default(args_0)
            return dequantize_per_tensor
        """,
    ),
    "upcast_half_precision": Case(
        nn.Linear(4, 5).bfloat16(),
        [torch.ones(1, 4).bfloat16()],
        before="""
            input_1: bfloat16[1, 4] = input
            constant: bfloat16[5, 4] = constant
            constant_1: bfloat16[5] = constant
            linear: bfloat16[1, 5] = aten.linear.default(input_1, constant, constant_1)
            return linear
        """,
        after="""
            input_1: bfloat16[1, 4] = input
            _to_copy_default: float32[1, 4] = aten._to_copy.default(input_1, dtype=float32)
            constant: float32[5, 4] = constant
            constant_1: float32[5] = constant
            linear: float32[1, 5] = aten.linear.default(_to_copy_default, constant, constant_1)
            _to_copy_default_1: bfloat16[1, 5] = aten._to_copy.default(linear, dtype=bfloat16)
            return _to_copy_default_1
        """,
    ),
    "tidy: folds constants": Case(
        lambda x: x + torch.arange(3.0) * 2,
        [(3,)],
        before="""
            args_0: float32[3] = input
            arange: float32[3] = aten.arange.default(3.0, device=device(type='cpu'), pin_memory=False)
            mul: float32[3] = aten.mul.Tensor(arange, 2)
            add: float32[3] = aten.add.Tensor(args_0, mul)
            return add
        """,
        after="""
            args_0: float32[3] = input
            constant_1: float32[3] = constant [0.0, 2.0, 4.0]
            add: float32[3] = aten.add.Tensor(args_0, constant_1)
            return add
        """,
    ),
    "tidy: drops identities and repeats": Case(
        lambda x: x.clone().sin() + (x * 1).sin(),
        [(3,)],
        before="""
            args_0: float32[3] = input
            clone: float32[3] = aten.clone.default(args_0)
            sin: float32[3] = aten.sin.default(clone)
            mul: float32[3] = aten.mul.Tensor(args_0, 1)
            sin_1: float32[3] = aten.sin.default(mul)
            add: float32[3] = aten.add.Tensor(sin, sin_1)
            return add
        """,
        after="""
            args_0: float32[3] = input
            sin: float32[3] = aten.sin.default(args_0)
            add: float32[3] = aten.add.Tensor(sin, sin)
            return add
        """,
    ),
    "decompose": Case(
        Fn(lambda m, x: F.silu(m.fc(x)), fc=nn.Linear(4, 5)),
        [(1, 4)],
        before="""
            args_0: float32[1, 4] = input
            constant: float32[5, 4] = constant
            constant_1: float32[5] = constant
            linear: float32[1, 5] = aten.linear.default(args_0, constant, constant_1)
            silu: float32[1, 5] = aten.silu.default(linear)
            return silu
        """,
        after="""
            args_0: float32[1, 4] = input
            constant: float32[5, 4] = constant
            constant_1: float32[5] = constant
            linear: float32[1, 5] = aten.linear.default(args_0, constant, constant_1)
            sigmoid_default: float32[1, 5] = aten.sigmoid.default(linear)
            mul_tensor: float32[1, 5] = aten.mul.Tensor(linear, sigmoid_default)
            return mul_tensor
        """,
    ),
    "simplify_linear_and_attention: leading dims": Case(
        Fn(lambda m, x: m.fc(x.view(6, 4)).view(2, 3, 5), fc=nn.Linear(4, 5)),
        [(2, 3, 4)],
        before="""
            args_0: float32[2, 3, 4] = input
            constant: float32[5, 4] = constant
            constant_1: float32[5] = constant
            view: float32[6, 4] = aten.view.default(args_0, [6, 4])
            linear: float32[6, 5] = aten.linear.default(view, constant, constant_1)
            view_1: float32[2, 3, 5] = aten.view.default(linear, [2, 3, 5])
            return view_1
        """,
        after="""
            args_0: float32[2, 3, 4] = input
            constant: float32[5, 4] = constant
            constant_1: float32[5] = constant
            view: float32[6, 4] = aten.view.default(args_0, [6, 4])
            linear: float32[2, 3, 5] = aten.linear.default(args_0, constant, constant_1)
            view_1: float32[2, 3, 5] = aten.view.default(linear, [2, 3, 5])
            return view_1
        """,
    ),
    "simplify_linear_and_attention: repeated heads": Case(
        attend_to_repeated_heads,
        [(1, 4, 3, 8), (1, 2, 3, 8)],
        before="""
            args_0: float32[1, 4, 3, 8] = input
            args_1: float32[1, 2, 3, 8] = input
            unsqueeze: float32[1, 2, 1, 3, 8] = aten.unsqueeze.default(args_1, 2)
            expand: float32[1, 2, 2, 3, 8] = aten.expand.default(unsqueeze, [1, 2, 2, 3, 8])
            view_default: float32[1, 4, 3, 8] = aten.view.default(expand, [1, 4, 3, 8])
            scaled_dot_product_attention: float32[1, 4, 3, 8] = aten.scaled_dot_product_attention.default(args_0, view_default, view_default)
            return scaled_dot_product_attention
        """,
        after="""
            args_0: float32[1, 4, 3, 8] = input
            args_1: float32[1, 2, 3, 8] = input
            unsqueeze: float32[1, 2, 1, 3, 8] = aten.unsqueeze.default(args_1, 2)
            expand: float32[1, 2, 2, 3, 8] = aten.expand.default(unsqueeze, [1, 2, 2, 3, 8])
            view_default: float32[1, 4, 3, 8] = aten.view.default(expand, [1, 4, 3, 8])
            scaled_dot_product_attention: float32[1, 4, 3, 8] = aten.scaled_dot_product_attention.default(args_0, args_1, args_1, None, 0.0, False, scale=None, enable_gqa=True)
            return scaled_dot_product_attention
        """,
    ),
    "simplify": Case(
        Fn(lambda m, x: m.fc(x.view(6, 4)).view(2, 3, 5), fc=nn.Linear(4, 5)),
        [(2, 3, 4)],
        before="""
            args_0: float32[2, 3, 4] = input
            constant: float32[5, 4] = constant
            constant_1: float32[5] = constant
            view: float32[6, 4] = aten.view.default(args_0, [6, 4])
            linear: float32[2, 3, 5] = aten.linear.default(args_0, constant, constant_1)
            view_1: float32[2, 3, 5] = aten.view.default(linear, [2, 3, 5])
            return view_1
        """,
        after="""
            args_0: float32[2, 3, 4] = input
            constant: float32[5, 4] = constant
            constant_1: float32[5] = constant
            linear: float32[2, 3, 5] = aten.linear.default(args_0, constant, constant_1)
            return linear
        """,
    ),
    "drop_unused_rows": Case(
        Fn(lambda m, x: m.fc(x.cumsum(0)).relu()[-1], fc=nn.Linear(4, 5)),
        [(6, 4)],
        before="""
            args_0: float32[6, 4] = input
            constant: float32[5, 4] = constant
            constant_1: float32[5] = constant
            cumsum: float32[6, 4] = aten.cumsum.default(args_0, 0)
            linear: float32[6, 5] = aten.linear.default(cumsum, constant, constant_1)
            relu: float32[6, 5] = aten.relu.default(linear)
            select: float32[5] = aten.select.int(relu, 0, -1)
            return select
        """,
        after="""
            args_0: float32[6, 4] = input
            constant: float32[5, 4] = constant
            constant_1: float32[5] = constant
            cumsum: float32[6, 4] = aten.cumsum.default(args_0, 0)
            slice_tensor: float32[1, 4] = aten.slice.Tensor(cumsum, 0, 5, 6)
            linear: float32[1, 5] = aten.linear.default(slice_tensor, constant, constant_1)
            relu: float32[1, 5] = aten.relu.default(linear)
            select: float32[5] = aten.select.int(relu, 0, 0)
            return select
        """,
    ),
    "select_early": Case(
        lambda x, scores: x.T.argmax(1)[scores > 0],
        [(3, 8), (8,)],
        before="""
            args_0: float32[3, 8] = input
            args_1: float32[8] = input
            permute_default: float32[8, 3] = aten.permute.default(args_0, [1, 0])
            argmax: int64[8] = aten.argmax.default(permute_default, 1)
            gt: bool[8] = aten.gt.Scalar(args_1, 0)
            nonzero_default: int64[u0, 1] = aten.nonzero.default(gt)  # finds a size
            select_int: int64[u0] = aten.select.int(nonzero_default, 1, 0)
            index_select_default: int64[u0] = aten.index_select.default(argmax, 0, select_int)
            return index_select_default
        """,
        after="""
            args_0: float32[3, 8] = input
            args_1: float32[8] = input
            permute_default: float32[8, 3] = aten.permute.default(args_0, [1, 0])
            argmax: int64[8] = aten.argmax.default(permute_default, 1)
            gt: bool[8] = aten.gt.Scalar(args_1, 0)
            nonzero_default: int64[u0, 1] = aten.nonzero.default(gt)  # finds a size
            select_int: int64[u0] = aten.select.int(nonzero_default, 1, 0)
            index_select_default_2: float32[3, u0] = aten.index_select.default(args_0, 1, select_int)
            permute_default_1: float32[u0, 3] = aten.permute.default(index_select_default_2, [1, 0])
            argmax_default: int64[u0] = aten.argmax.default(permute_default_1, 1, False)
            return argmax_default
        """,
    ),
    "round_ranked_sigmoids": Case(
        lambda boxes, logits: nms(boxes, logits.sigmoid().amax(1)),
        [(8, 4), (8, 3)],
        before="""
            args_0: float32[8, 4] = input
            args_1: float32[8, 3] = input
            sigmoid: float32[8, 3] = aten.sigmoid.default(args_1)
            amax: float32[8] = aten.amax.default(sigmoid, [1])
            nms: int64[1] = passes.nms.default(args_0, amax)
            return nms
        """,
        after="""
            args_0: float32[8, 4] = input
            args_1: float32[8, 3] = input
            neg_default: float32[8, 3] = aten.neg.default(args_1)
            exp_default: float32[8, 3] = aten.exp.default(neg_default)
            add_tensor: float32[8, 3] = aten.add.Tensor(exp_default, 1)
            reciprocal_default: float32[8, 3] = aten.reciprocal.default(add_tensor)
            amax: float32[8] = aten.amax.default(reciprocal_default, [1])
            nms: int64[1] = passes.nms.default(args_0, amax)
            return nms
        """,
    ),
    "run_backend_passes": Case(
        lambda x: x**2,
        [(3,)],
        before="""
            args_0: float32[3] = input
            pow_1: float32[3] = aten.pow.Tensor_Scalar(args_0, 2)
            return pow_1
        """,
        after="""
            args_0: float32[3] = input
            mul_tensor: float32[3] = aten.mul.Tensor(args_0, args_0)
            return mul_tensor
        """,
        backend=Keeper([square_by_multiplying]),
    ),
    "reduce_ranks": Case(
        torch.add,
        [(2, 3, 2, 3), (2, 3)],
        before="""
            args_0: float32[2, 3, 2, 3] = input
            args_1: float32[2, 3] = input
            add: float32[2, 3, 2, 3] = aten.add.Tensor(args_0, args_1)
            return add
        """,
        after="""
            args_0: float32[2, 3, 2, 3] = input
            args_1: float32[2, 3] = input
            view_default: float32[6, 6] = aten.view.default(args_0, [6, 6])
            view_default_1: float32[1, 6] = aten.view.default(args_1, [1, 6])
            add_tensor: float32[6, 6] = aten.add.Tensor(view_default, view_default_1)
            view_default_2: float32[2, 3, 2, 3] = aten.view.default(add_tensor, [2, 3, 2, 3])
            return view_default_2
        """,
        backend=Keeper([reduce_ranks(2)]),
    ),
    "narrow_kv_cache": Case(
        Fn(attend_to_a_cache, cache=nn.Buffer(torch.randn(1, 1, 16, 4))),
        [(1, 1, 1, 4), torch.arange(16).view(1, 16) < 3],
        before="""
            state0_cache: float32[1, 1, 16, 4] = state
            args_0: float32[1, 1, 1, 4] = input
            args_1: bool[1, 16] = input
            scaled_dot_product_attention: float32[1, 1, 1, 4] = aten.scaled_dot_product_attention.default(args_0, state0_cache, state0_cache, args_1)
            add_: float32[1, 1, 16, 4] = aten.add.Tensor(state0_cache, 1)
            sum_dim_int_list: float32[] = aten.sum.dim_IntList(add_, [])
            add: float32[1, 1, 1, 4] = aten.add.Tensor(scaled_dot_product_attention, sum_dim_int_list)
            state0_cache <- add_
            return add
        """,
        after="""
            state0_cache: float32[1, 1, 16, 4] = state
            args_0: float32[1, 1, 1, 4] = input
            args_1: bool[1, 16] = input
            any_dim: bool[16] = aten.any.dim(args_1, 0)
            constant: bool[16] = constant
            logical_or_default: bool[16] = aten.logical_or.default(any_dim, constant)
            nonzero_default: int64[n, 1] = aten.nonzero.default(logical_or_default)  # finds a size
            view_default_1: int64[n] = aten.view.default(nonzero_default, [-1])
            index_select_default: bool[1, n] = aten.index_select.default(args_1, -1, view_default_1)
            index_select_default_1: float32[1, 1, n, 4] = aten.index_select.default(state0_cache, -2, view_default_1)
            scaled_dot_product_attention: float32[1, 1, 1, 4] = aten.scaled_dot_product_attention.default(args_0, index_select_default_1, index_select_default_1, index_select_default, 0.0, False, scale=None, enable_gqa=False)
            add_: float32[1, 1, 16, 4] = aten.add.Tensor(state0_cache, 1)
            sum_dim_int_list: float32[] = aten.sum.dim_IntList(add_, [])
            add: float32[1, 1, 1, 4] = aten.add.Tensor(scaled_dot_product_attention, sum_dim_int_list)
            state0_cache <- add_
            return add
        """,
        backend=Keeper([narrow_kv_cache]),
    ),
    "store_float16_caches": Case(
        Fn(write_and_attend, cache=nn.Buffer(torch.zeros(1, 1, 16, 4)), fc=nn.Linear(4, 4, bias=False)),
        [(1, 1, 1, 4), torch.tensor([2]), torch.arange(16).view(1, 16) < 3],
        before="""
            state0_cache: float32[1, 1, 16, 4] = state
            args_0: float32[1, 1, 1, 4] = input
            args_1: int64[1] = input
            args_2: bool[1, 16] = input
            tanh: float32[1, 1, 1, 4] = aten.tanh.default(args_0)
            constant_2: float32[4, 4] = int8 weight with scales of shape [4, 1]
            round_rows_default: float32[1, 1, 1, 4] = lowerkit.round_rows.default(tanh)
            linear: float32[1, 1, 1, 4] = aten.linear.default(round_rows_default, constant_2)
            round_to_float16_default: float32[1, 1, 1, 4] = lowerkit.round_to_float16.default(linear)
            index_put_default: float32[1, 1, 16, 4] = aten.index_put.default(state0_cache, [None, None, args_1], round_to_float16_default)  # no negative index
            any_dim: bool[16] = aten.any.dim(args_2, 0)
            constant_1: bool[16] = constant
            logical_or_default: bool[16] = aten.logical_or.default(any_dim, constant_1)
            nonzero_default: int64[n, 1] = aten.nonzero.default(logical_or_default)  # finds a size
            view_default_1: int64[n] = aten.view.default(nonzero_default, [-1])
            index_select_default: bool[1, n] = aten.index_select.default(args_2, -1, view_default_1)
            index_select_default_1: float32[1, 1, n, 4] = aten.index_select.default(index_put_default, -2, view_default_1)
            scaled_dot_product_attention: float32[1, 1, 1, 4] = aten.scaled_dot_product_attention.default(args_0, index_select_default_1, index_select_default_1, index_select_default, 0.0, False, scale=None, enable_gqa=False)
            state0_cache <- index_put_default
            return scaled_dot_product_attention
        """,
        after="""
            state0_cache: float16[1, 1, 16, 4] = state
            args_0: float32[1, 1, 1, 4] = input
            args_1: int64[1] = input
            args_2: bool[1, 16] = input
            tanh: float32[1, 1, 1, 4] = aten.tanh.default(args_0)
            constant_2: float32[4, 4] = int8 weight with scales of shape [4, 1]
            round_rows_default: float32[1, 1, 1, 4] = lowerkit.round_rows.default(tanh)
            linear: float32[1, 1, 1, 4] = aten.linear.default(round_rows_default, constant_2)
            _to_copy_default: float16[1, 1, 1, 4] = aten._to_copy.default(linear, dtype=float16)
            index_put_default: float16[1, 1, 16, 4] = aten.index_put.default(state0_cache, [None, None, args_1], _to_copy_default)  # no negative index
            any_dim: bool[16] = aten.any.dim(args_2, 0)
            constant_1: bool[16] = constant
            logical_or_default: bool[16] = aten.logical_or.default(any_dim, constant_1)
            nonzero_default: int64[n, 1] = aten.nonzero.default(logical_or_default)  # finds a size
            view_default_1: int64[n] = aten.view.default(nonzero_default, [-1])
            index_select_default: bool[1, n] = aten.index_select.default(args_2, -1, view_default_1)
            index_select_default_1: float16[1, 1, n, 4] = aten.index_select.default(index_put_default, -2, view_default_1)
            _to_copy_default_1: float32[1, 1, n, 4] = aten._to_copy.default(index_select_default_1, dtype=float32)
            scaled_dot_product_attention: float32[1, 1, 1, 4] = aten.scaled_dot_product_attention.default(args_0, _to_copy_default_1, _to_copy_default_1, index_select_default, 0.0, False, scale=None, enable_gqa=False)
            state0_cache <- index_put_default
            return scaled_dot_product_attention
        """,
        options={"quantize": "int8-dynamic"},
        backend=Keeper([narrow_kv_cache]),
    ),
    "write_as_products": Case(
        nn.Conv1d(4, 5, 2, bias=False),
        [(1, 4, 3)],
        before="""
            input_1: float32[1, 4, 3] = input
            constant: float32[5, 4, 2] = constant
            convolution_default: float32[1, 5, 2] = aten.convolution.default(input_1, constant, None, [1], [0], [1], False, [0], 1)
            return convolution_default
        """,
        after="""
            input_1: float32[1, 4, 3] = input
            permute_copy_default: float32[1, 3, 4] = aten.permute.default(input_1, [0, 2, 1])
            slice_tensor: float32[1, 2, 4] = aten.slice.Tensor(permute_copy_default, 1, 0, 2)
            slice_tensor_1: float32[1, 2, 4] = aten.slice.Tensor(permute_copy_default, 1, 1, 3)
            cat_default: float32[1, 2, 8] = aten.cat.default([slice_tensor, slice_tensor_1], -1)
            constant_2: float32[5, 8] = constant
            linear_default: float32[1, 2, 5] = aten.linear.default(cat_default, constant_2)
            permute_default_1: float32[1, 5, 2] = aten.permute.default(linear_default, [0, 2, 1])
            return permute_default_1
        """,
        options={"quantize": "int8-dynamic"},
        backend=Keeper(more_ops=[aten.convolution.default]),
    ),
    "merge_branches": Case(
        Fn(lambda m, x: x + m.a(x), a=nn.Conv1d(5, 5, 3, padding=1, bias=False)),
        [(1, 5, 4)],
        before="""
            args_0: float32[1, 5, 4] = input
            constant: float32[5, 5, 3] = constant
            convolution_default: float32[1, 5, 4] = aten.convolution.default(args_0, constant, None, [1], [1], [1], False, [0], 1)
            add: float32[1, 5, 4] = aten.add.Tensor(args_0, convolution_default)
            return add
        """,
        after="""
            args_0: float32[1, 5, 4] = input
            constant_1: float32[5, 5, 3] = constant
            constant_2: float32[5] = constant
            convolution_default: float32[1, 5, 4] = aten.convolution.default(args_0, constant_1, constant_2, [1], [1], [1], False, [0], 1)
            return convolution_default
        """,
    ),
    "drop_unused_taps": Case(
        nn.Conv1d(2, 3, 3, padding=4, dilation=4, bias=False),
        [(1, 2, 4)],
        before="""
            input_1: float32[1, 2, 4] = input
            constant: float32[3, 2, 3] = constant
            convolution_default: float32[1, 3, 4] = aten.convolution.default(input_1, constant, None, [1], [4], [4], False, [0], 1)
            return convolution_default
        """,
        after="""
            input_1: float32[1, 2, 4] = input
            constant: float32[3, 2, 3] = constant
            slice_tensor: float32[3, 2, 1] = aten.slice.Tensor(constant, 2, 1, 2)
            convolution_default: float32[1, 3, 4] = aten.convolution.default(input_1, slice_tensor, None, [1], [0], [1], False, [0], 1)
            return convolution_default
        """,
    ),
    "convolve_at_low_resolution": Case(
        nn.Sequential(nn.Conv2d(2, 3, 1, bias=False), nn.AvgPool2d(2)),
        [(1, 2, 4, 4)],
        before="""
            input_1: float32[1, 2, 4, 4] = input
            constant: float32[3, 2, 1, 1] = constant
            convolution_default: float32[1, 3, 4, 4] = aten.convolution.default(input_1, constant, None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1)
            avg_pool2d: float32[1, 3, 2, 2] = aten.avg_pool2d.default(convolution_default, [2, 2], [2, 2])
            return avg_pool2d
        """,
        after="""
            input_1: float32[1, 2, 4, 4] = input
            constant: float32[3, 2, 1, 1] = constant
            avg_pool2d: float32[1, 2, 2, 2] = aten.avg_pool2d.default(input_1, [2, 2], [2, 2])
            convolution_default: float32[1, 3, 2, 2] = aten.convolution.default(avg_pool2d, constant, None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1)
            return convolution_default
        """,
    ),
    "shorten_concatenations": Case(
        Fn(lambda x: torch.cat([x[:1], x[1:], -x])),
        [(3,)],
        before="""
            args_0: float32[3] = input
            slice_1: float32[1] = aten.slice.Tensor(args_0, 0, 0, 1)
            slice_2: float32[2] = aten.slice.Tensor(args_0, 0, 1, 9223372036854775807)
            neg: float32[3] = aten.neg.default(args_0)
            cat: float32[6] = aten.cat.default([slice_1, slice_2, neg])
            return cat
        """,
        after="""
            args_0: float32[3] = input
            slice_1: float32[1] = aten.slice.Tensor(args_0, 0, 0, 1)
            slice_2: float32[2] = aten.slice.Tensor(args_0, 0, 1, 9223372036854775807)
            neg: float32[3] = aten.neg.default(args_0)
            cat: float32[6] = aten.cat.default([args_0, neg])
            return cat
        """,
    ),
    "fold_channel_shuffles": Case(
        nn.Sequential(nn.ChannelShuffle(2), nn.Conv1d(4, 3, 1, bias=False)),
        [(1, 4, 3)],
        before="""
            input_1: float32[1, 4, 3] = input
            constant: float32[3, 4, 1] = constant
            view_default: float32[1, 2, 2, 3] = aten.view.default(input_1, [1, 2, 2, 3])
            permute_default: float32[1, 2, 2, 3] = aten.permute.default(view_default, [0, 2, 1, 3])
            view_default_1: float32[1, 4, 3] = aten.view.default(permute_default, [1, 4, 3])
            convolution_default: float32[1, 3, 3] = aten.convolution.default(view_default_1, constant, None, [1], [0], [1], False, [0], 1)
            return convolution_default
        """,
        after="""
            input_1: float32[1, 4, 3] = input
            constant: float32[3, 4, 1] = constant
            view_default: float32[1, 2, 2, 3] = aten.view.default(input_1, [1, 2, 2, 3])
            permute_default: float32[1, 2, 2, 3] = aten.permute.default(view_default, [0, 2, 1, 3])
            view_default_1: float32[1, 4, 3] = aten.view.default(permute_default, [1, 4, 3])
            slice_tensor: float32[1, 4, 3] = aten.slice.Tensor(input_1, 1, 0, 4)
            cat_default: float32[1, 4, 3] = aten.cat.default([slice_tensor], 1)
            constant_1: float32[3, 4, 1] = constant
            convolution_default: float32[1, 3, 3] = aten.convolution.default(cat_default, constant_1, None, [1], [0], [1], False, [0], 1)
            return convolution_default
        """,
    ),
    "fold_batch_norms": Case(
        trained(nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5))),
        [(2, 4)],
        before="""
            input_1: float32[2, 4] = input
            constant: float32[5, 4] = constant
            constant_1: float32[5] = constant
            constant_2: float32[5] = constant
            constant_3: float32[5] = constant
            constant_4: float32[5] = constant
            constant_5: float32[5] = constant
            linear: float32[2, 5] = aten.linear.default(input_1, constant, constant_1)
            _native_batch_norm_legit_no_training_default: (float32[2, 5], float32[0], float32[0]) = aten._native_batch_norm_legit_no_training.default(linear, constant_2, constant_3, constant_4, constant_5, 0.1, 1e-05)
            getitem: float32[2, 5] = _native_batch_norm_legit_no_training_default[0]
            return getitem
        """,
        after="""
            input_1: float32[2, 4] = input
            constant_6: float32[5, 4] = constant
            constant_7: float32[5] = constant
            linear: float32[2, 5] = aten.linear.default(input_1, constant_6, constant_7)
            return linear
        """,
        options={"quantize": "int8-dynamic"},
    ),
    "store_float16_tables": Case(
        nn.Embedding(5, 4),
        [torch.tensor([1, 2])],
        before="""
            input_1: int64[2] = input
            constant_1: float32[5, 4] = constant
            embedding: float32[2, 4] = aten.embedding.default(constant_1, input_1)  # in float16
            return embedding
        """,
        after="""
            input_1: int64[2] = input
            constant: float16[5, 4] = constant
            embedding_default: float16[2, 4] = aten.embedding.default(constant, input_1)
            _to_copy_default: float32[2, 4] = aten._to_copy.default(embedding_default, dtype=float32)
            return _to_copy_default
        """,
        options={"quantize": "fp16"},
    ),
    "permute_channels_last_io": Case(
        torch.relu,
        [torch.randn(1, 2, 3, 4).to(memory_format=torch.channels_last)],
        before="""
            args_0: float32[1, 2, 3, 4] = input
            relu: float32[1, 2, 3, 4] = aten.relu.default(args_0)
            return relu
        """,
        after="""
            args_0: float32[1, 3, 4, 2] = input
            permute_default: float32[1, 2, 3, 4] = aten.permute.default(args_0, [0, 3, 1, 2])
            relu: float32[1, 2, 3, 4] = aten.relu.default(permute_default)
            permute_default_1: float32[1, 3, 4, 2] = aten.permute.default(relu, [0, 2, 3, 1])
            return permute_default_1
        """,
    ),
    "widen_unsigned_integers": Case(
        lambda x: x.to(torch.uint16).float(),
        [torch.tensor([7, 70_000])],
        before="""
            args_0: int64[2] = input
            to: uint16[2] = aten.to.dtype(args_0, uint16)
            to_1: float32[2] = aten.to.dtype(to, float32)
            return to_1
        """,
        after="""
            args_0: int64[2] = input
            to: int32[2] = aten.to.dtype(args_0, int32)
            bitwise_and_scalar: int32[2] = aten.bitwise_and.Scalar(to, 65535)
            to_1: float32[2] = aten.to.dtype(bitwise_and_scalar, float32)
            return to_1
        """,
    ),
    "quantize_bytes_as_integers": Case(
        lambda x: through_int8(x.float(), 1.0, -128),
        [torch.tensor([0, 127, 128, 255], dtype=torch.uint8)],
        before="""
            args_0: uint8[4] = input
            _to_copy_default: float32[4] = aten._to_copy.default(args_0, dtype=float32)
            quantize_per_tensor: int8[4] = quantized_decomposed.quantize_per_tensor.default(_to_copy_default, 1.0, -128, -128, 127, int8)
            dequantize_per_tensor: float32[4] = quantized_decomposed.dequantize_per_tensor.default(quantize_per_tensor, 1.0, -128, -128, 127, int8)
            return dequantize_per_tensor
        """,
        after="""
            args_0: uint8[4] = input
            bitwise_xor_scalar: uint8[4] = aten.bitwise_xor.Scalar(args_0, 128)
            _to_copy_default_1: int8[4] = aten._to_copy.default(bitwise_xor_scalar, dtype=int8)
            dequantize_per_tensor: float32[4] = quantized_decomposed.dequantize_per_tensor.default(_to_copy_default_1, 1.0, -128, -128, 127, int8)
            return dequantize_per_tensor
        """,
        backend=Keeper(only_int8=True),
    ),
    "unshare_dequantize": Case(
        lambda x: ((y := through_int8(x)).sin(), y.cos()),
        [(3,)],
        before="""
            args_0: float32[3] = input
            quantize_per_tensor: int8[3] = quantized_decomposed.quantize_per_tensor.default(args_0, 0.5, 0, -128, 127, int8)
            dequantize_per_tensor: float32[3] = quantized_decomposed.dequantize_per_tensor.default(quantize_per_tensor, 0.5, 0, -128, 127, int8)
            sin: float32[3] = aten.sin.default(dequantize_per_tensor)
            cos: float32[3] = aten.cos.default(dequantize_per_tensor)
            return sin, cos
        """,
        after="""
            args_0: float32[3] = input
            quantize_per_tensor: int8[3] = quantized_decomposed.quantize_per_tensor.default(args_0, 0.5, 0, -128, 127, int8)
            dequantize_per_tensor_1: float32[3] = quantized_decomposed.dequantize_per_tensor.default(quantize_per_tensor, 0.5, 0, -128, 127, int8)  # unshared
            sin: float32[3] = aten.sin.default(dequantize_per_tensor_1)
            dequantize_per_tensor_2: float32[3] = quantized_decomposed.dequantize_per_tensor.default(quantize_per_tensor, 0.5, 0, -128, 127, int8)  # unshared
            cos: float32[3] = aten.cos.default(dequantize_per_tensor_2)
            return sin, cos
        """,
        backend=Keeper(only_int8=True),
    ),
}
# A backend lists these, so they are watched through `run_backend_passes`, which tidies after each.
BACKENDS_PASSES = ("reduce_ranks", "narrow_kv_cache")


def show(method):
    """Return the method's text without its heading, and with `n` for a size that PyTorch names as it likes."""
    text = Printer(origins=False).format_method(method).partition("\n")[2]
    return re.sub(r"\bs\d+\b", "n", textwrap.dedent(text).strip())


def watch(name, monkeypatch):
    """Return a list that gets the graphs before and after each run of the pass that changes something."""
    changes = []

    def watching(graph_pass):
        def watched(method, context):
            before = method.copy()
            graph_pass(method, context)
            if show(method.copy()) != show(before):
                changes.append((before, method.copy()))

        return watched

    for stage, passes in PASSES.items():
        monkeypatch.setitem(PASSES, stage, [watching(one) if one.__name__ == name else one for one in passes])
    return changes


@pytest.mark.parametrize("name", CASES)
def test_a_pass_rewrites_the_graph_and_keeps_its_results(name, monkeypatch):
    case, pass_name = CASES[name], name.partition(":")[0]
    changes = watch(run_backend_passes.__name__ if pass_name in BACKENDS_PASSES else pass_name, monkeypatch)
    model, inputs = case.model if isinstance(case.model, nn.Module) else Fn(case.model), inputs_from(*case.inputs)
    lowerkit.lower(model.eval(), inputs, [case.backend], verify=False, **case.options)

    [(before, after)] = changes
    assert show(before) == textwrap.dedent(case.before).strip()
    assert show(after) == textwrap.dedent(case.after).strip()
    torch.testing.assert_close(run(after, inputs, {}), run(before, inputs, {}))


@pytest.mark.parametrize(
    ("count", "largest"),
    [(lambda x: (x > 0).sum(), 30), (lambda x: x.argmax() + 1, 30), (lambda x: x[0].long().abs().clamp(max=7), 7)],
)
def test_bound_data_sizes_reads_a_bound_from_the_graph(count, largest, monkeypatch):
    """This pass changes no node, so it has no graph to show."""
    bounds = []

    def note_bound(method, context):
        bounds.append(ir.largest_shape(method.results[0]))

    passes = PASSES[Stage.IN_FLOAT]
    after = passes.index(bound_data_sizes) + 1
    monkeypatch.setitem(PASSES, Stage.IN_FLOAT, [*passes[:after], note_bound, *passes[after:]])
    lowerkit.lower(Fn(lambda x: torch.ones(count(x).item())), torch.randn(30), [], verify=False)
    assert bounds == [[largest]]


def test_every_pass_has_a_case():
    listed = {graph_pass.__name__ for passes in PASSES.values() for graph_pass in passes}
    assert {name.partition(":")[0] for name in CASES} | {"bound_data_sizes"} == {*listed, *BACKENDS_PASSES}
