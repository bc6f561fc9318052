"""Random models for any backend: random ops, arguments, shapes, layouts and sharing.

A model is Python source, so that a failure prints something that can be pasted into a test.
"""

import math
import re
from dataclasses import dataclass, field

import torch
from hypothesis import assume, note
from hypothesis import strategies as st
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import lowerkit
from harness import assert_agrees

UNARY = (
    "{x}.abs();-{x};{x}.relu();{x}.sigmoid();{x}.tanh();{x}.sin();{x}.cos();{x}.floor();{x}.ceil();{x}.trunc();"
    "{x}.exp();({x}.abs() + 0.1).log();{x}.abs().sqrt();({x}.abs() + 0.1).rsqrt();1 / ({x}.abs() + 0.5);{x} ** 2;"
    "{x} ** 3;({x}.abs() + 0.1) ** 0.3;2 ** {x};F.gelu({x});F.gelu({x}, approximate='tanh');F.silu({x});F.mish({x});"
    "F.hardswish({x});F.hardsigmoid({x});F.relu6({x});F.elu({x}, 0.7);F.selu({x});F.celu({x}, 2.0);F.softplus({x});"
    "F.leaky_relu({x}, 0.2);F.logsigmoid({x});{x}.clamp(-0.3, 0.8);{x}.clamp(max=0.2);F.hardtanh({x}, 0.1, 0.4);"
    "{x} * 0.5;{x} + 1.5;3 - {x};{x} / 3;{x}.clone();{x}.erf()"
).split(";")
BINARY = (
    "{x} + {y};{x} - {y};{x} * {y};{x} / ({y}.abs() + 0.5);torch.add({x}, {y}, alpha=-2);"
    "torch.sub({x}, {y}, alpha=0.5);torch.maximum({x}, {y});torch.minimum({x}, {y});torch.where({x} > 0.1, {x}, {y})"
).split(";")
MAX_ELEMENTS = 20_000
STEPS = []


@dataclass
class Site:
    """Where the next op goes: its operand `x`, and what else it may use."""

    random: object
    x: str
    shapes: dict
    constants: dict = field(default_factory=dict)

    @property
    def shape(self):
        return self.shapes[self.x]

    @property
    def rank(self):
        return len(self.shape)

    def pick(self, *options):
        return self.random.choice(options)

    def number(self, low, high):
        return self.random.randint(low, high)

    def numbers(self, low, high, count):
        return [self.number(low, high) for _ in range(count)]

    def dim(self):
        return self.number(-self.rank, self.rank - 1)

    def weight(self, *shape, positive=False):
        twins = [name for name, data in self.constants.items() if data.shape == shape and not positive]
        if twins and self.pick(True, False):
            return self.pick(*twins)
        data = torch.rand(shape) + 0.5 if positive else torch.randn(shape) / math.sqrt(math.prod(shape[1:]))
        self.constants[name := f"w{len(self.constants)}"] = data
        return name

    def maybe_weight(self, *shape):
        return self.weight(*shape) if self.pick(True, False) else None

    def partner(self):
        """Another value that broadcasts with x, or a new constant that does."""
        fits = [
            name
            for name, shape in self.shapes.items()
            if all(a == b or 1 in (a, b) for a, b in zip(shape[::-1], self.shape[::-1], strict=False))
        ]
        if self.pick(True, True, False):
            return self.pick(*fits)
        return self.weight(*[self.pick(size, 1) for size in self.shape[self.number(0, self.rank) :]])


def step(*ranks, weight=1):
    """Register a function from a Site to an expression. PyTorch may reject it, and another is drawn."""

    def register(function):
        STEPS.extend([(ranks or range(1, 7), function)] * weight)
        return function

    return register


@step(*range(7), weight=5)
def unary(s):
    return s.pick(*UNARY).format(x=s.x)


@step(*range(7), weight=5)
def binary(s):
    x, y = s.pick((s.x, s.partner()), (s.partner(), s.x))
    return s.pick(*BINARY).format(x=x, y=y)


@step(3, 4, 5, weight=5)
def convolution(s):
    n, channels = s.rank - 2, s.shape[1]
    groups = s.pick(*[g for g in range(1, channels + 1) if channels % g == 0])
    outputs, kernel = groups * s.pick(1, 1, 2, 3), s.numbers(1, s.pick(1, 3, 3, 8 if n < 3 else 2), n)
    stride, padding, dilation = s.numbers(1, s.pick(1, 3), n), s.numbers(0, 3, n), s.numbers(1, s.pick(1, 2), n)
    bias = s.maybe_weight(outputs)
    if s.pick(True, False, False):
        weight, extra = s.weight(channels, outputs // groups, *kernel), s.numbers(0, 1, n)
        return f"F.conv_transpose{n}d({s.x}, {weight}, {bias}, {stride}, {padding}, {extra}, {groups}, {dilation})"
    weight = s.weight(outputs, channels // groups, *kernel)
    return f"F.conv{n}d({s.x}, {weight}, {bias}, {stride}, {s.pick(padding, padding, 'same')!r}, {dilation}, {groups})"


@step(2, 3, 4, 5, weight=4)
def pool(s):
    n = min(max(s.rank - s.pick(2, 2, 1), 1), 3)
    kernel = s.numbers(1, 4, n)
    window = f"{s.x}, {kernel}, {s.numbers(1, 4, n)}, {[s.number(0, k // 2) for k in kernel]}"
    ceil, divisor = s.pick(True, False), f", {s.pick(None, None, 3)}" * (n > 1)
    return s.pick(
        f"F.max_pool{n}d({window}, {s.numbers(1, 2, n)}, {ceil})",
        f"F.avg_pool{n}d({window}, {ceil}, {s.pick(True, False)}{divisor})",
        f"F.adaptive_{s.pick('avg', 'max')}_pool{n}d({s.x}, {s.numbers(1, 4, n)})",
    )


@step(4, weight=2)
def resize(s):
    target = s.pick(f"size={s.numbers(1, 12, 2)}", f"scale_factor={[s.pick(1.0, 2.0, 3.0, 0.5, 1.5) for _ in 'hw']}")
    mode = s.pick("'nearest'", f"{s.pick('bilinear', 'bilinear', 'bicubic')!r}, align_corners={s.pick(True, False)}")
    return f"F.interpolate({s.x}, {target}, mode={mode})"


@step(weight=4)
def product(s):
    width, outputs = s.shape[-1], s.number(1, 9)
    return s.pick(
        f"F.linear({s.x}, {s.weight(outputs, width)}, {s.maybe_weight(outputs)})",
        f"{s.x} @ {s.weight(*s.shape[s.number(0, s.rank) : -2], width, outputs)}",
        f"{s.weight(outputs, s.shape[max(-2, -s.rank)])} @ {s.x}",
        f"{s.x} @ {s.partner()}.transpose(-1, -2)",
    )


@step(3, 4)
def attention(s):
    length = s.shape[-2]
    mask = s.pick("", ", is_causal=True", f", {s.weight(length, length)} > 0.1", f", {s.weight(1, length)}")
    return f"F.scaled_dot_product_attention({s.x}, {s.partner()}, {s.x}.tanh(){mask})"


@step(2, 3, 4, 5, weight=4)
def norm(s):
    channels, last = s.shape[1], list(s.shape[-s.pick(1, 1, 2) :])
    affine = f"{s.maybe_weight(channels)}, {s.maybe_weight(channels)}"
    return s.pick(
        f"F.batch_norm({s.x}, {s.weight(channels)}, {s.weight(channels, positive=True)}, {affine})",
        f"F.batch_norm({s.x}, {s.weight(channels)}, {s.weight(channels, positive=True)}, {affine})",
        f"F.layer_norm({s.x}, {last}, {s.maybe_weight(*last)}, {s.maybe_weight(*last)})",
        f"F.rms_norm({s.x}, {last}, {s.maybe_weight(*last)})",
        f"F.group_norm({s.x}, {s.pick(1, 2, channels)}, {affine})",
        f"F.instance_norm({s.x}, None, None, {affine})",
        f"F.prelu({s.x}, {s.weight(s.pick(1, channels))})",
    )


@step(weight=4)
def reduction(s):
    dims, keep = s.random.sample(range(s.rank), s.number(1, s.rank)), s.pick(True, False)
    return s.pick(
        f"{s.x}.{s.pick('sum', 'mean', 'amax', 'amin', 'var')}({dims}, keepdim={keep})",
        f"{s.x}.{s.pick('softmax', 'log_softmax', 'cumsum')}({s.dim()})",
        f"{s.x}.max({s.dim()}, {keep}).values",
    )


@step(weight=8)
def movement(s):
    dim, x = s.dim(), s.x
    pads = s.numbers(s.pick(0, 0, -1), 2, 2 * s.number(1, s.rank))
    return s.pick(
        f"{x}.permute({s.random.sample(range(s.rank), s.rank)})",
        f"{x}.transpose({dim}, {s.dim()})",
        f"{x}.flatten({s.number(0, s.rank - 1)}, {s.dim()})",
        f"{x}.unflatten({dim}, ({s.pick(1, 2, 3)}, -1))",
        f"{x}.unsqueeze({dim})",
        f"{x}.squeeze({dim})",
        f"{x}.unsqueeze({dim % s.rank}).expand({[-1] * (dim % s.rank) + [3] + [-1] * (s.rank - dim % s.rank)})",
        f"{x}[{':, ' * (dim % s.rank)}{s.pick('', 1, -3)}:{s.pick('', 3, -1)}:{s.pick(1, 1, 2, 3)}]",
        f"{x}.select({dim}, {s.number(-2, 1)})",
        f"{x}.chunk(2, {dim})[-1]",
        f"torch.cat([{', '.join(s.pick(x, s.partner()) for _ in range(s.pick(2, 3, 7)))}], {dim})",
        f"torch.stack([{x}, {s.partner()}], {dim})",
        f"F.pad({x}, {pads}, value={s.pick(0, 0, -1.5)})",
        f"F.pad({x}, {pads}, {s.pick('reflect', 'replicate', 'circular')!r})",
        f"{x}.repeat({s.numbers(1, 2, s.rank)})",
        f"{x}.flip({dim})",
        f"{x}.roll({s.number(-3, 3)}, {dim})",
        f"F.pixel_{s.pick('shuffle', 'unshuffle')}({x}, 2)",
    )


class Generated(nn.Module):
    def __init__(self, lines, inputs, outputs, constants):
        super().__init__()
        self.lines, self.inputs, self.outputs = lines, inputs, outputs
        for name, data in constants.items():
            self.register_buffer(name, data)

    def forward(self, *tensors):
        values = {**dict(self.named_buffers()), **dict(zip(self.inputs, tensors, strict=True))}
        for name, expression in self.lines.items():
            values[name] = _evaluate(expression, values)
        return [values[name] for name in self.outputs]

    def __str__(self):
        lines = [f"{name} = torch.randn({list(data.shape)})" for name, data in self.named_buffers()]
        return "\n".join([*lines, *(f"{k} = {v}" for k, v in self.lines.items()), f"return {', '.join(self.outputs)}"])


@dataclass
class Example:
    model: Generated
    calls: list
    dynamic_shapes: object


@st.composite
def examples(draw, *, dynamic=False, dtype=torch.float32, layered=False):
    """With `layered`, more of the ops are those that quantization starts from and spreads through."""
    random = draw(st.randoms(use_true_random=True))
    torch.manual_seed(random.getrandbits(32))
    shape = [random.choice([1, 2, 2, 3, 4, 6, 7, 8]) for _ in range(random.choice([1, 2, 3, 3, 4, 4, 4, 4, 5]))]
    varied = [dim for dim, size in enumerate(shape) if dynamic and size > 1 and random.random() < 0.5]
    shapes = [shape, *[[random.randint(2, 11) if dim in varied else n for dim, n in enumerate(shape)]] * bool(varied)]
    names = ["x0", "x1"][: random.choice([1, 1, 2])]
    calls = [[_laid_out(torch.randn(one).to(dtype), random) for _ in names] for one in shapes]
    # Each call is also made with every value nudged, which shows an op that would magnify rounding.
    runs = [dict(zip(names, call, strict=True)) for call in calls]
    nudged = [{name: _nudged(x) for name, x in run.items()} for run in runs]
    lines, constants = {}, {}
    steps = STEPS + [one for one in STEPS if layered and one[1] in (convolution, product, movement, binary)] * 2
    steps += [(range(7), lambda s: f"{s.x}.relu()")] * 6 * layered
    wanted = draw(st.integers(1, 10))
    for _ in range(20 * wanted):
        x = random.choice([*runs[0], *[list(runs[0])[-1]] * 4])
        site = Site(random, x, {name: tuple(value.shape) for name, value in runs[0].items()}, dict(constants))
        expression = random.choice([make for ranks, make in steps if site.rank in ranks])(site)
        weights = {name: data.to(dtype) for name, data in site.constants.items()}
        if results := _sound_results(expression, weights, runs, nudged):
            lines[name := f"v{len(lines)}"], constants = expression, weights
            for run, result in zip([*runs, *nudged], results, strict=True):
                run[name] = result
        if len(lines) == wanted:
            break
    assume(lines)
    outputs = [list(lines)[-1], *(name for name in runs[0] if random.random() < 0.2)]
    axes = {dim: Dim.AUTO(min=2, max=11) for dim in varied}
    return Example(Generated(lines, names, outputs, constants), calls, ((axes,) * len(names),) if varied else None)


def check_example(example, backends, tolerance=None):
    """Lower without verification, and compare with PyTorch."""
    program = _lowered(example, backends)
    for call, got in _results(program, example.calls):
        assert_agrees(got, example.model(*call), tolerance)


def check_int8(example, backends, mode="int8"):
    """The same against the quantized PyTorch model, which a program must be far closer to than to noise."""
    models = []
    settings = lowerkit.Quantize(mode, metric=lambda model: models.append(model) or 1, min_metric=0)
    program = _lowered(example, backends, quantize=settings, calibration=example.calls[:1])
    for call, got in _results(program, example.calls):
        for ours, quantized, exact in zip(got, models[0](*call), example.model(*call), strict=True):
            # A kernel may round a value to the other neighbouring step, which is as much as quantizing moves it.
            allowed = 2 * (quantized - exact).abs().max() + 3 / 255 * exact.abs().max()
            torch.testing.assert_close(ours, quantized, rtol=0, atol=float(allowed), equal_nan=True)
    return program


def _lowered(example, backends, **options):
    layouts = [[(list(x.shape), x.stride()) for x in call] for call in example.calls]
    note(f"{layouts}, {example.dynamic_shapes}\n{example.model}")
    try:
        program = lowerkit.lower(
            example.model, example.calls[0], backends, example.dynamic_shapes, verify=False, **options
        )
    except lowerkit.LowerkitError as error:
        # Some ops cannot be exported or taken apart for a dynamic size, and say so.
        assume(not (example.dynamic_shapes and re.search("cannot be exported|lowered only where", str(error))))
        raise
    assert not any("a bug" in why for op in program.report.to_dict()["ops"] for why in op["reasons"].values())
    return program


def _results(program, calls):
    yield calls[0], program(*calls[0])
    for call in calls[1:]:
        try:
            got = program(*call)
        except lowerkit.LowerkitError as error:
            # Export may find that the ops allow fewer shapes than were offered. Such a call must be refused.
            assert re.search("^argument|exported for shapes", str(error))
        else:
            yield call, got


def _evaluate(expression, values):
    return eval(expression, {"torch": torch, "F": F}, values)


def _sound_results(expression, weights, runs, nudged):
    """The op's result in each run, if PyTorch accepts it and it is finite, small and well conditioned."""
    try:
        results = [_evaluate(expression, {**weights, **run}) for run in (*runs, *nudged)]
    except (RuntimeError, ValueError, IndexError, NotImplementedError, AssertionError):
        return None
    for exact, moved in zip(results, results[len(runs) :], strict=False):
        if not 0 < exact.numel() <= MAX_ELEMENTS or exact.dim() > 6 or not exact.isfinite().all():
            return None
        limit = 2e-5 if exact.dtype == torch.float32 else 3e-3
        if not (exact - moved).abs().max() <= limit * exact.abs().max() or not 1e-3 < exact.abs().max() < 1e3:
            return None
    return [*results[: len(runs)], *map(_nudged, results[len(runs) :])]


def _nudged(x):
    size = 4e-7 if x.dtype == torch.float32 else 3e-4
    return (x + size * torch.randn(x.shape) * x.abs().max()).to(x.dtype)


def _laid_out(x, random):
    order = random.choice([None, None, (0, 2, 3, 1) if x.dim() == 4 else None, random.sample(range(x.dim()), x.dim())])
    return x if order is None else x.permute(order).contiguous().permute([order.index(d) for d in range(x.dim())])
