"""The simulator, on MIL programs that lowerkit did not write.

If a rule and the simulator misread an op in the same way, their errors cancel. Here coremltools' own converter writes
the program, and the simulator must still give PyTorch's results.

Output padding, causal attention and an LSTM in both directions are left out. The converter writes those with ops or
options that lowerkit's rules never emit, and that the simulator therefore lacks.
"""

import coremltools as ct
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from harness import Fn, as_module, inputs_from, trained
from lowerkit.testing import assert_agrees
from lowerkit_coreml.simulator import Evaluator

SIGNAL, IMAGE, VOLUME, SEQUENCE = (2, 4, 11), (2, 4, 9, 10), (1, 4, 5, 6, 7), (5, 2, 4)
# The queries, keys and values. There are more keys than queries, and the values are narrower than both.
HEADS = [(2, 3, 5, 8), (2, 3, 6, 8), (2, 3, 6, 4)]
STATE = (1, 2, 3)
attention = F.scaled_dot_product_attention


def lstm(**options):
    """Return a model that takes a sequence, with or without the first state, and returns it with the last state."""

    def forward(m, x, *state):
        y, (h, c) = m.lstm(x, state or None)
        return y, h, c

    return Fn(forward, lstm=nn.LSTM(4, 3, **options))


def resize(**options):
    return lambda x: F.interpolate(x, **options)


# The MIL op that the converter must use, the model, and its inputs.
MODELS = {
    "conv": ("conv", nn.Conv2d(4, 6, (3, 2), (2, 1), (2, 1), (1, 2)), IMAGE),
    "conv, grouped": ("conv", nn.Conv2d(4, 6, 3, groups=2, bias=False), IMAGE),
    "conv, depthwise": ("conv", nn.Conv2d(4, 8, 3, padding=1, groups=4), IMAGE),
    "conv, same with an even kernel": ("conv", nn.Conv2d(4, 6, (2, 4), padding="same"), IMAGE),
    "conv 1d": ("conv", nn.Conv1d(4, 6, 3, 2, 1), SIGNAL),
    "conv 3d": ("conv", nn.Conv3d(4, 2, (1, 2, 3), (1, 2, 1), (0, 1, 2)), VOLUME),
    "transposed": ("conv_transpose", nn.ConvTranspose2d(4, 6, (3, 4), (2, 3), (1, 2)), IMAGE),
    "transposed, grouped": ("conv_transpose", nn.ConvTranspose2d(4, 6, 3, 2, groups=2), IMAGE),
    "transposed, dilated": ("conv_transpose", nn.ConvTranspose1d(4, 6, 3, 2, 1, dilation=2), SIGNAL),
    "max pool of negatives": ("max_pool", lambda x: F.max_pool2d(x - 9, (3, 2), (2, 1), (1, 0)), IMAGE),
    "max pool 1d": ("max_pool", nn.MaxPool1d(3, 2, 1), SIGNAL),
    "max pool 3d": ("max_pool", nn.MaxPool3d((1, 2, 3), (2, 1, 2), (0, 1, 1)), VOLUME),
    "avg pool, counting padding": ("avg_pool", nn.AvgPool2d((3, 4), 2, (1, 2)), IMAGE),
    "avg pool, not counting it": ("avg_pool", nn.AvgPool2d((3, 4), 2, (1, 2), count_include_pad=False), IMAGE),
    "avg pool 1d": ("avg_pool", nn.AvgPool1d(3, 2, 1), SIGNAL),
    "batch norm": ("batch_norm", nn.BatchNorm2d(4, eps=0.1), IMAGE),
    "batch norm 3d": ("batch_norm", nn.BatchNorm3d(4), VOLUME),
    "layer norm": ("layer_norm", nn.LayerNorm(10, eps=0.1), IMAGE),
    "layer norm of two dims": ("layer_norm", nn.LayerNorm([9, 10]), IMAGE),
    "group norm": ("reduce_mean", nn.GroupNorm(2, 4), IMAGE),
    "lstm": ("lstm", lstm(), SEQUENCE),
    "lstm from a state": ("lstm", lstm(), SEQUENCE, STATE, STATE),
    "lstm of two layers, no bias": ("lstm", lstm(num_layers=2, bias=False, batch_first=True), SEQUENCE),
    "attention": ("scaled_dot_product_attention", attention, *HEADS),
    "attention, float mask": ("scaled_dot_product_attention", attention, *HEADS, (5, 6)),
    "attention, bool mask": (
        "scaled_dot_product_attention",
        lambda q, k, v, mask: attention(q, k, v, mask > 0),
        *HEADS,
        torch.ones(5, 6).tril(1),
    ),
    "nearest": ("upsample_nearest_neighbor", resize(scale_factor=(2, 3)), IMAGE),
    "bilinear": ("upsample_bilinear", resize(scale_factor=(2, 3), mode="bilinear"), IMAGE),
    "bilinear, corners": ("upsample_bilinear", resize(scale_factor=(2, 3), mode="bilinear", align_corners=True), IMAGE),
    "bilinear to a size": ("upsample_bilinear", resize(size=(13, 7), mode="bilinear"), IMAGE),
}


def convert(model, inputs):
    """Return the MIL function that coremltools makes of the model, in float32."""
    program = ct.convert(
        torch.jit.trace(model, inputs),
        inputs=[ct.TensorType(shape=x.shape) for x in inputs],
        convert_to="milinternal",
        minimum_deployment_target=ct.target.iOS18,
        compute_precision=ct.precision.FLOAT32,
        pass_pipeline=ct.PassPipeline.EMPTY,
    )
    return program.functions["main"]


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="torch 2.16 has no TorchScript")
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:Using padding=.same.")
@pytest.mark.parametrize("name", MODELS)
def test_a_program_from_coremltools_gives_pytorchs_results(name):
    op_type, model, *specs = MODELS[name]
    model, inputs = trained(as_module(model)), inputs_from(*specs)
    function = convert(model, inputs)
    assert op_type in [op.op_type for op in function.operations]
    results = Evaluator(function)(dict(zip(function.inputs, inputs, strict=True)))
    assert_agrees(list(results.values()), model(*inputs), 1e-5)
