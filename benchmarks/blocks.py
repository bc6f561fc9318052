"""Blocks of real models that are small enough to emulate. Each function returns a model and its input."""

import torch
from torch import nn
from torch.nn import functional as F


class Fn(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def conv(inputs, outputs, kernel=1, stride=1, groups=1, activation=nn.ReLU):
    layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), activation())


def encoder(width=384, heads=6, length=64, depth=1):
    """As in BERT and MiniLM."""

    def forward(m, x):
        q, k, v = (fc(x).unflatten(-1, (heads, -1)).transpose(1, 2) for fc in (m.q, m.k, m.v))
        x = m.a(x + m.o(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)))
        return m.b(x + m.down(F.gelu(m.up(x))))

    def layer():
        square = {name: nn.Linear(width, width) for name in "qkvo"}
        norms = {name: nn.LayerNorm(width) for name in "ab"}
        return Fn(forward, up=nn.Linear(width, 4 * width), down=nn.Linear(4 * width, width), **square, **norms)

    return nn.Sequential(*(layer() for _ in range(depth))), torch.randn(1, length, width)


def encoder_long():
    return encoder(192, 3, 384)


def convnext(width=96):
    def forward(m, x):
        y = m.down(F.gelu(m.up(m.norm(m.conv(x).permute(0, 2, 3, 1)))))
        return x + (m.gain * y).permute(0, 3, 1, 2)

    def block():
        layers = {"up": nn.Linear(width, 4 * width), "down": nn.Linear(4 * width, width), "norm": nn.LayerNorm(width)}
        depthwise = nn.Conv2d(width, width, 7, padding=3, groups=width)
        return Fn(forward, conv=depthwise, gain=nn.Parameter(torch.rand(width)), **layers)

    return nn.Sequential(block(), block()), torch.randn(1, width, 28, 28)


def unet():
    def forward(m, x):
        skip = m.a(x)
        return m.c(torch.cat([m.up(m.b(F.max_pool2d(skip, 2))), skip], 1))

    layers = {"a": conv(16, 32, 3), "b": conv(32, 64, 3), "up": nn.ConvTranspose2d(64, 32, 2, 2), "c": conv(64, 32, 3)}
    return Fn(forward, **layers), torch.randn(1, 16, 48, 48)


def diffusion_unet():
    def forward(m, x):
        y = x + m.d(F.silu(m.c(m.b(F.silu(m.a(x))))))
        return F.interpolate(y, scale_factor=2.0)

    convs = {name: nn.Conv2d(64, 64, 3, padding=1) for name in "bd"}
    return Fn(forward, a=nn.GroupNorm(32, 64), c=nn.GroupNorm(32, 64), **convs), torch.randn(1, 64, 32, 32)


def mobilenet_v2():
    def block():
        body = (
            conv(32, 192, 1, 1, 1, nn.ReLU6),
            conv(192, 192, 3, 1, 192, nn.ReLU6),
            conv(192, 32, 1, 1, 1, nn.Identity),
        )
        return Fn(lambda m, x: x + m.body(x), body=nn.Sequential(*body))

    return nn.Sequential(block(), block()), torch.randn(1, 32, 28, 28)


def mobilenet_v3():
    def forward(m, x):
        y = m.a(x)
        return x + m.b(y * F.hardsigmoid(m.excite(m.squeeze(F.adaptive_avg_pool2d(y, 1)).relu())))

    def block():
        a = nn.Sequential(conv(40, 240, activation=nn.Hardswish), conv(240, 240, 5, 1, 240, nn.Hardswish))
        b = conv(240, 40, activation=nn.Identity)
        return Fn(forward, a=a, b=b, squeeze=nn.Conv2d(240, 64, 1), excite=nn.Conv2d(64, 240, 1))

    return nn.Sequential(block(), block()), torch.randn(1, 40, 14, 14)


def lstm():
    return Fn(lambda m, x: m.rnn(x)[0], rnn=nn.LSTM(128, 256, batch_first=True)), torch.randn(1, 6, 128)


BLOCKS = [encoder, encoder_long, convnext, unet, diffusion_unet, mobilenet_v2, mobilenet_v3, lstm]
