"""Models that PT2E or torchao has quantized with asymmetric weights, which lowerkit's own modes never make."""

import torch
from torchao import quantization
from torchao.quantization.pt2e import MinMaxObserver, PerChannelMinMaxObserver
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import QuantizationAnnotation, QuantizationSpec, Quantizer

aten = torch.ops.aten
LAYERS = (aten.linear.default, aten.conv1d.default, aten.conv2d.default, aten.conv_transpose2d.input)


class LayerQuantizer(Quantizer):
    """Quantizes the input, the weight and the result of each layer. ExecuTorch's own refuse asymmetric weights."""

    def __init__(self, activation, weight):
        super().__init__()
        self.activation, self.weight = activation, weight

    def annotate(self, model):
        for node in model.graph.nodes:
            if node.target in LAYERS:
                operands = {node.args[0]: self.activation, node.args[1]: self.weight}
                node.meta["quantization_annotation"] = QuantizationAnnotation(operands, self.activation)
        return model

    def validate(self, model):
        pass


def skew(model):
    """Move each weight's range off zero, so that dropping its zero points would show."""
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.3 * weight.abs().max()
    return model.eval()


def by_pt2e(model, x, *, per_channel, bits=8):
    """Return the model with static int8 activations and asymmetric weights."""
    activation = QuantizationSpec(torch.int8, MinMaxObserver, -128, 127, torch.per_tensor_affine)
    low, high = -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
    if per_channel:
        weight = QuantizationSpec(torch.int8, PerChannelMinMaxObserver, low, high, torch.per_channel_affine, 0)
    else:
        weight = QuantizationSpec(torch.int8, MinMaxObserver, low, high, torch.per_tensor_affine)
    observed = prepare_pt2e(torch.export.export(skew(model), (x,)).module(), LayerQuantizer(activation, weight))
    observed(x)
    return convert_pt2e(observed)


def by_torchao(model, *, bits, group_size=None, dynamic=False):
    """Return the model with asymmetric weights in its linear layers, by groups or else by channels."""
    dtype = torch.int4 if bits == 4 else torch.int8
    granularity = quantization.PerGroup(group_size) if group_size else quantization.PerAxis(0)
    mapping = quantization.MappingType.ASYMMETRIC
    if dynamic:
        config = quantization.Int8DynamicActivationIntxWeightConfig(dtype, granularity, mapping)
    else:
        config = quantization.IntxWeightOnlyConfig(dtype, granularity, mapping)
    quantization.quantize_(skew(model), config)
    return model


def notes_on_float_weights(program):
    return [note for note in program.report.to_dict()["notes"] if "stored in float" in note]
