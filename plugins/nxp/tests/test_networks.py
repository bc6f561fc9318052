"""MobileNetV2 and the four architectures of MLPerf Tiny, with random weights."""

import itertools

import pytest
import torch
from torch import nn

from harness import Fn, partitions
from neutron import assert_micro_agrees, lowered, operators


def block(inputs, outputs, kernel=1, stride=1, groups=1, activation=nn.ReLU):
    padding = [(side - 1) // 2 for side in (kernel if isinstance(kernel, tuple) else [kernel] * 2)]
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs, momentum=1), activation())


def separable(inputs, outputs, stride=1):
    return nn.Sequential(block(inputs, inputs, 3, stride, inputs), block(inputs, outputs))


def head(width, classes):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(), nn.Linear(width, classes), nn.Softmax(1))


def ds_cnn():
    return nn.Sequential(block(1, 64, (10, 4), 2), *(separable(64, 64) for _ in range(4)), head(64, 12)), (1, 49, 10)


def mobilenet_v1():
    widths = [8, 16, 32, 32, 64, 64, *[128] * 6, 256, 256]
    layers = [separable(a, b, 2 if b > a > 8 else 1) for a, b in itertools.pairwise(widths)]
    return nn.Sequential(block(3, 8, 3, 2), *layers, head(256, 2)), (3, 96, 96)


def resnet8():
    def stage(inputs, outputs):
        stride = outputs // inputs
        body = nn.Sequential(block(inputs, outputs, 3, stride), block(outputs, outputs, 3, activation=nn.Identity))
        skip = nn.Conv2d(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()
        return Fn(lambda m, x: (m.body(x) + m.skip(x)).relu(), body=body, skip=skip)

    return nn.Sequential(block(3, 16, 3), stage(16, 16), stage(16, 32), stage(32, 64), head(64, 10)), (3, 32, 32)


def autoencoder():
    pairs = itertools.pairwise([640, *[128] * 4, 8, *[128] * 4])
    layers = [nn.Sequential(nn.Linear(a, b), nn.BatchNorm1d(b, momentum=1), nn.ReLU()) for a, b in pairs]
    return nn.Sequential(*layers, nn.Linear(128, 640)), (640,)


def mobilenet_v2():
    layers, width = [block(3, 32, 3, 2, activation=nn.ReLU6)], 32
    for outputs, count, first in [(16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]:
        for stride in [first, *[1] * (count - 1)]:
            wide = width * (1 if outputs == 16 else 6)
            widen, taps = block(width, wide, activation=nn.ReLU6), block(wide, wide, 3, stride, wide, nn.ReLU6)
            body = nn.Sequential(widen, taps, block(wide, outputs, activation=nn.Identity))
            layers.append(Fn(lambda m, x: x + m.body(x), body=body) if width == outputs else body)
            width = outputs
    return nn.Sequential(*layers, block(width, 1280, activation=nn.ReLU6), head(1280, 10)), (3, 64, 64)


@pytest.mark.parametrize("network", [ds_cnn, mobilenet_v1, resnet8, autoencoder, mobilenet_v2])
def test_one_partition_that_agrees_with_pytorch_and_with_tflite_micro(network):
    model, shape = network()
    model(torch.randn(8, *shape))  # Gives the norms their statistics.
    program = lowered(model, (1, *shape), verify=True)
    [partition], [found] = partitions(program), operators(program)
    assert program.report.to_dict()["verification"]["runners"] == {"nxp": "simulated"}
    assert partition["transposes"] == (shape[0] == 3)
    assert not {"RELU", "RELU6", "MUL"} & set(found)
    assert_micro_agrees(program)
