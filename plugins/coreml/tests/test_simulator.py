"""The simulator's meaning of MIL's ops, beside coremltools' own value inference."""

import numpy as np
import pytest
import torch
from coremltools import target
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import Function, types

from lowerkit_coreml.simulator import Evaluator

random = np.random.default_rng(0)
X, Y = (random.uniform(0.1, 0.9, (2, 3, 4)).astype(np.float32) for _ in "xy")
SIGNED, VECTOR = X * 6 - 3, Y[0, 0]
UNARY = "abs atan ceil cos cosh erf exp floor gelu relu sigmoid sign sin sinh softplus tan tanh identity shape"
BINARY = "add equal greater greater_equal less less_equal maximum minimum mul not_equal pow real_div sub floor_div"
REDUCTIONS = "reduce_max reduce_mean reduce_min reduce_prod reduce_sum"
OPS = [
    *((name, {"x": SIGNED}) for name in UNARY.split()),
    *((name, {"x": X}) for name in ("acos", "asin", "log", "rsqrt", "sqrt")),
    *((name, {"x": X, "y": VECTOR}) for name in BINARY.split()),
    *((name, {"x": X, "axes": [0, -1], "keep_dims": True}) for name in REDUCTIONS.split()),
    ("reduce_argmax", {"x": X, "axis": 1}),
    ("cast", {"x": SIGNED, "dtype": "int32"}),
    ("clip", {"x": SIGNED, "alpha": -1.0, "beta": 0.5}),
    ("cumsum", {"x": X, "axis": 1, "reverse": True}),
    ("elu", {"x": SIGNED, "alpha": 0.7}),
    ("expand_dims", {"x": X, "axes": [0, -1]}),
    ("gather", {"x": X, "indices": [[2, 0]], "axis": 1}),
    ("gather_along_axis", {"x": X, "indices": (Y * 3).astype(np.int32), "axis": 1}),
    ("gelu", {"x": SIGNED, "mode": "TANH_APPROXIMATION"}),
    ("layer_norm", {"x": X, "axes": [-1], "gamma": VECTOR, "beta": VECTOR, "epsilon": 0.1}),
    ("leaky_relu", {"x": SIGNED, "alpha": 0.2}),
    ("linear", {"x": X, "weight": Y[0], "bias": VECTOR[:3]}),
    ("matmul", {"x": X, "y": Y, "transpose_y": True}),
    ("pad", {"x": X, "pad": [1, 0, 2, 1], "mode": "constant", "constant_val": 2.0}),
    ("pad", {"x": X, "pad": [1, 0, 2, 1], "mode": "reflect"}),
    ("pad", {"x": X, "pad": [1, 0, 2, 1], "mode": "replicate"}),
    ("reshape", {"x": X, "shape": [4, -1]}),
    ("reverse", {"x": X, "axes": [0, 2]}),
    ("sigmoid_hard", {"x": SIGNED, "alpha": 0.3, "beta": 0.5}),
    ("slice_by_index", {"x": X, "begin": [0, -2, 1], "end": [1, 0, -1], "end_mask": [False, True, False]}),
    ("slice_by_index", {"x": X, "begin": [0, 0, 1], "end": [2, 3, 4], "stride": [1, 2, 2]}),
    ("softmax", {"x": X, "axis": 1}),
    ("tile", {"x": X, "reps": [2, 1, 3]}),
    ("transpose", {"x": X, "perm": [2, 0, 1]}),
]


def evaluated(build, x, dtype=types.fp32):
    function = Function({"x": mb.placeholder(x.shape, dtype)}, opset_version=target.iOS17)
    with function:
        function.set_outputs(results := build(function.inputs["x"]))
    return Evaluator(function)({"x": torch.from_numpy(x)})[results[0].name].numpy(), results


@pytest.mark.parametrize(("name", "inputs"), OPS, ids=[name for name, _ in OPS])
def test_an_op_gives_what_coremltools_infers_for_constants(name, inputs):
    op = getattr(mb, name)
    got, (_, inferred) = evaluated(lambda x: [op(**inputs | {"x": x}), op(**inputs)], inputs["x"])
    np.testing.assert_allclose(got, inferred.val, rtol=1e-5, atol=1e-6)


def test_each_result_is_rounded_to_the_type_that_the_program_gives_it():
    x, half = np.array([2048, 40000], np.float16), np.float16
    got, _ = evaluated(lambda x: [mb.mul(x=mb.mul(x=mb.add(x=x, y=half(1)), y=half(2)), y=half(0.5))], x, types.fp16)
    assert got.tolist() == [2048, np.inf]


def test_an_op_that_it_does_not_know_is_named():
    with pytest.raises(NotImplementedError, match="l2_norm"):
        evaluated(lambda x: [mb.l2_norm(x=x)], X)
