"""A KV cache that is read in place and head by head, and that a quantized method keeps in float16."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lowerkit
from harness import Fn, check, ops_on
from kv_caches import (
    CAPACITY,
    DYNAMIC_SHAPES,
    WIDTH,
    CachedAttention,
    check_reading_in_place,
    list_views,
    make_call,
    make_calls,
)
from lowerkit.devices.emulated import CORES
from lowerkit.devices.registry import open_device
from lowerkit.testing import assert_agrees

pytestmark = pytest.mark.filterwarnings("ignore:.*(dB|quantiz):lowerkit.LowerkitWarning")


def check_layer(model, calls=None, backends=("xnnpack",), **options):
    first, *more = calls or make_calls()
    return check(model, *first, more=more, dynamic_shapes=DYNAMIC_SHAPES, backends=list(backends), **options)


def list_notes(program):
    return [note for note in program.report.to_dict()["notes"] if "KV cache" in note]


@pytest.mark.parametrize(("quantize", "shares"), [("int8-dynamic", False), ("int8-dynamic", True), (None, True)])
def test_methods_and_routines_read_their_caches_in_place(quantize, shares):
    with open_device(None) as host:
        check_reading_in_place(host, quantize=quantize, shares=shares)


@pytest.mark.slow
@pytest.mark.parametrize(("quantize", "shares"), [("int8-dynamic", False), (None, True)])
@pytest.mark.parametrize("core", CORES)
def test_they_do_so_on_emulated_cores(emulator, core, quantize, shares):
    with open_device(f"emulated:{core}") as device:
        check_reading_in_place(device, quantize=quantize, shares=shares)


@pytest.mark.parametrize(
    ("mask", "views", "searches"),
    [
        (lambda places, at: places <= at, 4, False),
        (lambda places, at: (at >= places) & (places % 3 != 1), 4, False),
        (lambda places, at: (places <= at) & (places > at - 600), 4, False),
        (lambda places, at: (places <= at) & (places + torch.arange(4).view(4, 1, 1) != 5), 4, False),
        (lambda places, at: places <= at - 2, 4, False),  # The first rows see nothing.
        (lambda places, at: (places <= at) & (places > at - 8), 0, True),
        (lambda places, at: (places <= at) | (places == 700), 0, True),
        (lambda places, at: places.flip(0) <= at, 0, True),
    ],
)
def test_only_a_mask_that_shows_the_front_of_a_cache_has_it_read_in_place(mask, views, searches):
    model = CachedAttention()
    model.mask = lambda positions: mask(torch.arange(CAPACITY), positions[:, None])
    program = check_layer(model)
    assert (len(list_views(program)), "nonzero" in ops_on(program, "portable")) == (views, searches)


def test_a_short_cache_is_copied_for_all_heads_at_once():
    program = check_layer(CachedAttention(capacity=40), [make_call(0, 3), make_call(38, 2), make_call(7, 1)])
    assert ops_on(program, "xnnpack").count("scaled_dot_product_attention") == 1
    assert not list_views(program) and "nonzero" not in ops_on(program, "portable")


def test_the_kernels_get_a_copy_of_a_head():
    """With no view planned for it, the program is right wherever repair moves an op."""
    backend = lowerkit.backend("xnnpack", skip="_to_copy")
    program = check_layer(CachedAttention(), backends=[backend], quantize="int8-dynamic", tolerance=0.1)
    assert not list_views(program) and "lowerkit" in ops_on(program, "portable")


def test_a_method_that_only_reads_a_cache_does_so_in_place():
    model, query, (ids, positions) = CachedAttention(), torch.randn(1, 2, 3, WIDTH), make_call(5, 3)
    reader = Fn(lambda m, q, at: F.scaled_dot_product_attention(q, m.a.keys, m.a.values, m.a.mask(at)), a=model)
    methods = {
        "write": lowerkit.Method(model, (ids, positions)),
        "read": lowerkit.Method(reader.eval(), (query, positions)),
    }
    program = lowerkit.lower(methods, verify=False)
    runner = lowerkit.load(program.buffer)
    assert_agrees(runner["write"](ids, positions), model(ids, positions))
    assert_agrees(runner["read"](query, positions), reader(query, positions))
    assert len(list_views(program, "read")) == 4


def test_a_nan_that_an_earlier_text_left_is_not_read():
    model, good, positions = CachedAttention(), torch.randn(1, 4, 64), torch.arange(4)
    program = lowerkit.lower(model, (good, positions), dynamic_shapes=DYNAMIC_SHAPES, verify=False)
    program(good * torch.nan, positions)
    assert_agrees(program(good[:, :2], positions[:2]), model(good[:, :2], positions[:2]))


@pytest.mark.parametrize("quantize", ["int8-dynamic", "int4", "fp16"])
def test_a_quantized_method_is_verified_with_its_cache_in_float16(quantize):
    first, *more = make_calls()
    options = {"dynamic_shapes": DYNAMIC_SHAPES, "quantize": quantize, "verify": lowerkit.Verify(inputs=more)}
    program = lowerkit.lower(CachedAttention(), first, **options)
    verification = program.report.to_dict()["verification"]
    assert (verification["status"], verification["demoted"]) == ("passed", [])
    assert list_views(program) == ["HALF"] * 4 and not list_notes(program)


@pytest.mark.parametrize(
    ("factor", "norm", "skip", "reason"),
    [
        (1e5, None, [], "1 of its 2 tensors in float32, since the norms and the weights before them do not prove"),
        (1e-6, None, [], "1 of its 2 tensors in float32, since their values are so small"),
        (1, nn.GELU(), [], "2 of its 2 tensors in float32, since the norms and the weights"),
        (1, None, ["v"], "1 of its 2 tensors in float32, since the layers that write them are not quantized"),
    ],
)
def test_a_cache_that_float16_may_not_hold_stays_in_float32(factor, norm, skip, reason):
    model = CachedAttention(norm)
    for tensor in (model.v.weight, model.v.bias, model.values):
        tensor *= factor
    program = check_layer(model, quantize=lowerkit.Quantize("int8-dynamic", skip=skip), tolerance=0.1)
    [note] = list_notes(program)
    assert reason in note and list_views(program).count("FLOAT") == 2 * int(reason[0])


def test_a_cache_that_a_float_method_shares_stays_in_float32():
    model, (first, second) = CachedAttention(), [make_call(0, 3), make_call(3, 3)]
    methods = {"a": lowerkit.Method(model, first, quantize="int8-dynamic"), "b": lowerkit.Method(model, second)}
    program, reference = lowerkit.lower(methods, verify=False), copy.deepcopy(model)
    runner = lowerkit.load(program.buffer)
    assert_agrees([runner["a"](*first), runner["b"](*second)], [reference(*first), reference(*second)], 0.1)
    assert "another method shares them" in list_notes(program)[0]


@pytest.mark.parametrize(("batch", "heads_of_table", "is_shortened"), [(1, 1, True), (2, 1, False), (1, 2, False)])
def test_a_rotary_embedding_is_a_product_and_a_mean(batch, heads_of_table, is_shortened):
    def step(m, x, cos, sin, at):
        q, k = (one * cos + torch.cat([-one[..., 4:], one[..., :4]], dim=-1) * sin for one in (x, x.exp()))
        keys = m.keys.index_copy_(2, at, k)
        return F.scaled_dot_product_attention(q, keys, keys, torch.arange(32) <= at[:, None])

    model, table = Fn(step, keys=nn.Buffer(torch.randn(batch, 2, 32, 8))), (1, heads_of_table, 3, 8)
    program = check(model, (batch, 2, 3, 8), table, table, torch.arange(4, 7), backends=["xnnpack"])
    assert ops_on(program, "xnnpack").count("mean") == 2 * is_shortened
