"""Enumerated sizes, and payloads that several methods load."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import lowerkit
from harness import Fn, Linked, ops_on, partitions, reasons
from lowerkit import LowerkitError
from lowerkit.assembly import Parameter, Routine, call

LAYER, X = nn.Linear(512, 512).eval(), torch.randn(2, 512)
# In float16 the layer's weight has this number of bytes.
WEIGHT_BYTES = 2 * 512 * 512


def assert_close(got, wanted):
    wanted = wanted.detach()
    torch.testing.assert_close(got, wanted, rtol=0, atol=5e-3 * float(wanted.abs().max()))


def test_each_enumerated_size_runs_on_the_npu_and_any_other_is_refused():
    model = Fn(lambda m, x: m.conv(x).relu().flatten(2).softmax(-1), conv=nn.Conv2d(3, 4, 3))
    sizes = [(8, 8), (8, 12), (12, 8)]
    qnn = lowerkit.backend("qnn", enumerated_shapes={("height", "width"): sizes})
    dims = (({2: Dim("height", min=4, max=16), 3: Dim("width", min=4, max=16)},),)
    program = lowerkit.lower(model, torch.randn(1, 3, 8, 12), [qnn], dims)
    assert (ops_on(program, "portable"), len(partitions(program))) == ([], 1)
    assert "stored with its weights for each of 3 sizes" in str(program.report)
    for size in [*sizes, sizes[0]]:
        assert_close(program(x := torch.randn(1, 3, *size)), model(x))
    with pytest.raises(LowerkitError, match="enumerated sizes"):
        program(torch.randn(1, 3, 12, 12))


def test_an_op_with_a_dim_that_is_not_listed_falls_back():
    model = Fn(lambda x, y: (x.tanh(), y.sigmoid()))
    qnn = lowerkit.backend("qnn", enumerated_shapes={"rows": [2]})
    program = lowerkit.lower(model, (X, X[0]), [qnn], (({0: Dim("rows", max=4)}, {0: Dim("other", max=600)}),))
    assert (ops_on(program, "qnn"), ops_on(program, "portable")) == (["tanh"], ["sigmoid"])
    assert "the option enumerated_shapes" in reasons(program, "qnn")[0]


def assert_verified_in_bytes(program, copies):
    verification = program.report.to_dict()["verification"]
    assert (verification["status"], verification["demoted"]) == ("passed", [])
    assert copies * WEIGHT_BYTES < len(program.buffer) < (copies + 0.5) * WEIGHT_BYTES


def test_methods_share_their_weights_on_request():
    bent = Fn(lambda m, x: m.layer(x).tanh(), layer=LAYER)
    methods = {"plain": lowerkit.Method(LAYER, X), "bent": lowerkit.Method(bent, torch.randn(5, 512))}
    assert_verified_in_bytes(lowerkit.lower(methods, backends=[lowerkit.backend("qnn", share_weights=True)]), copies=1)


def test_a_method_of_another_name_can_load_what_it_is_linked_to():
    twice = Routine(lambda x: call("once", *call("once", x)), [Parameter("x", torch.float32, [2, 512])])
    linked = Linked({"once": lowerkit.Method(LAYER, X)}, {"twice": twice})
    assert_verified_in_bytes(lowerkit.lower(linked, backends=[lowerkit.backend("qnn", share_weights=True)]), copies=1)
    assert_verified_in_bytes(program := lowerkit.lower(linked, backends=["qnn"]), copies=2)
    assert "stored again for twice. share_weights=True saves that copy" in str(program.report)
    loaded = lowerkit.load(program.buffer)
    assert_close(loaded["twice"](X), LAYER(LAYER(X)))
    assert_close(loaded["once"](X), LAYER(X))
