"""Random models for any backend: random ops, arguments, shapes, layouts and sharing.

A model is Python source, so that a failure prints something that can be pasted into a test.
"""

from collections.abc import Collection
from random import Random
from typing import TypeAlias

import torch
from hypothesis import assume
from hypothesis import strategies as st
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

from lowerkit.testing.cases import Example
from lowerkit.testing.random_ops import BINARY, STEPS, UNARY, Site, Step, binary, convolution, movement, product

MAX_ELEMENTS = 20_000
Values: TypeAlias = dict[str, torch.Tensor]


class Generated(nn.Module):
    """A model whose `lines` assign an expression to each name, in order."""

    def __init__(self, lines: dict[str, str], inputs: list[str], outputs: list[str], constants: Values) -> None:
        super().__init__()
        self.lines, self.inputs, self.outputs = lines, inputs, outputs
        for name, data in constants.items():
            self.register_buffer(name, data)

    def forward(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        values = {**dict(self.named_buffers()), **dict(zip(self.inputs, tensors, strict=True))}
        for name, expression in self.lines.items():
            values[name] = _evaluate(expression, values)
        return [values[name] for name in self.outputs]

    def __str__(self) -> str:
        lines = [f"{name} = torch.randn({list(data.shape)})" for name, data in self.named_buffers()]
        return "\n".join([*lines, *(f"{k} = {v}" for k, v in self.lines.items()), f"return {', '.join(self.outputs)}"])


class _ModelWriter:
    """A model that is being written, with the values that it has computed so far in each call."""

    def __init__(self, inputs: list[str], calls: list[list[torch.Tensor]], dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.lines: dict[str, str] = {}
        self.constants: Values = {}
        self.runs = [dict(zip(inputs, call, strict=True)) for call in calls]
        # Each call is also made with every value perturbed, which shows an op that would magnify rounding.
        self.perturbed_runs = [{name: _perturb(x) for name, x in run.items()} for run in self.runs]

    @property
    def names(self) -> list[str]:
        return list(self.runs[0])

    def site(self, x: str, random: Random) -> Site:
        shapes = {name: tuple(value.shape) for name, value in self.runs[0].items()}
        return Site(random, x, shapes, dict(self.constants))

    def try_to_add(self, expression: str, site: Site) -> bool:
        """Add a line, if PyTorch accepts it and its results are fit to compare."""
        constants = {name: data.to(self.dtype) for name, data in site.constants.items()}
        try:
            results = [_evaluate(expression, {**constants, **run}) for run in self.runs]
            perturbed_results = [_evaluate(expression, {**constants, **run}) for run in self.perturbed_runs]
        except (RuntimeError, ValueError, IndexError, NotImplementedError, AssertionError):
            return False
        if not all(map(_is_fit_to_compare, results, perturbed_results)):
            return False

        name = f"v{len(self.lines)}"
        self.lines[name] = expression
        self.constants = constants
        for run, result in zip(self.runs, results, strict=True):
            run[name] = result
        for run, result in zip(self.perturbed_runs, perturbed_results, strict=True):
            run[name] = _perturb(result)
        return True


@st.composite
def examples(
    draw: st.DrawFn, *, dynamic: bool = False, dtype: torch.dtype = torch.float32, layered: bool = False
) -> Example:
    """Draw a model. With `layered`, more of its ops are those that quantization starts from and spreads through."""
    random = draw(st.randoms(use_true_random=True))
    torch.manual_seed(random.getrandbits(32))
    shapes, dynamic_dims = _draw_shapes(random, dynamic=dynamic)
    inputs = ["x0", "x1"][: random.choice([1, 1, 2])]
    calls = [[_draw_layout(torch.randn(shape).to(dtype), random) for _ in inputs] for shape in shapes]

    writer = _ModelWriter(inputs, calls, dtype)
    steps = _layered_steps() if layered else STEPS
    length = draw(st.integers(1, 10))
    for _ in range(20 * length):
        # The newest value is the likeliest operand, which makes chains.
        site = writer.site(random.choice(writer.names + writer.names[-1:] * 4), random)
        step = random.choice([step for ranks, step in steps if site.rank in ranks])
        writer.try_to_add(step(site), site)
        if len(writer.lines) == length:
            break
    assume(writer.lines)

    outputs = [writer.names[-1], *(name for name in writer.names if random.random() < 0.2)]
    model = Generated(writer.lines, inputs, outputs, writer.constants)
    if not dynamic_dims:
        return Example(model, calls)
    axes = {dim: Dim.AUTO(min=2, max=11) for dim in dynamic_dims}
    return Example(model, calls, ((axes,) * len(inputs),))


def one_of_each_op(dtype: torch.dtype) -> Example:
    """Return a fixed model that calls each function that `examples` can draw."""
    shapes = {"x0": (4, 4), "x1": (2, 4, 4), "x2": (2, 4, 4, 4), "x3": (2, 4, 4, 4, 4)}
    random = Random(0)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        call = [torch.randn(shape).to(dtype) for shape in shapes.values()]
        writer = _ModelWriter(list(shapes), [call], dtype)
        # Arithmetic calls no function by name, so the loop below would keep only one of its ops.
        for template in (*UNARY, *BINARY):
            writer.try_to_add(template.format(x="x0", y="x1"), writer.site("x0", random))

        called = {_functions_in(expression, writer.site("x0", random)) for expression in writer.lines.values()}
        for _ in range(5000):
            site = Site(random, random.choice(list(shapes)), shapes, dict(writer.constants))
            step = random.choice([step for ranks, step in STEPS if site.rank in ranks])
            expression = step(site)
            functions = _functions_in(expression, site)
            if functions not in called and writer.try_to_add(expression, site):
                called.add(functions)
    return Example(Generated(writer.lines, list(shapes), list(writer.lines), writer.constants), [call])


def _functions_in(expression: str, site: Site) -> frozenset[str]:
    names = compile(expression, "<graph>", "eval").co_names
    return frozenset(names).difference(site.shapes, site.constants)


def _draw_shapes(random: Random, *, dynamic: bool) -> tuple[list[list[int]], list[int]]:
    """Return the shape of the inputs in each call, and the dims in which the calls may differ."""
    rank = random.choice([1, 2, 3, 3, 4, 4, 4, 4, 5])
    shape = [random.choice([1, 2, 2, 3, 4, 6, 7, 8]) for _ in range(rank)]
    dynamic_dims = [dim for dim, size in enumerate(shape) if dynamic and size > 1 and random.random() < 0.5]
    if not dynamic_dims:
        return [shape], []
    other_shape = [random.randint(2, 11) if dim in dynamic_dims else size for dim, size in enumerate(shape)]
    return [shape, other_shape], dynamic_dims


def _layered_steps() -> list[tuple[Collection[int], Step]]:
    """Return the steps to draw from, in which a step is as likely as it is often listed."""
    favoured = [(ranks, step) for ranks, step in STEPS if step in (convolution, product, movement, binary)]
    relu: tuple[Collection[int], Step] = (range(7), lambda site: f"{site.x}.relu()")
    return STEPS + favoured * 2 + [relu] * 6


def _evaluate(expression: str, values: Values) -> torch.Tensor:
    return eval(expression, {"torch": torch, "F": F}, values)


def _is_fit_to_compare(result: torch.Tensor, perturbed: torch.Tensor) -> bool:
    """Return whether a result is small, finite and well conditioned."""
    if not 0 < result.numel() <= MAX_ELEMENTS or result.dim() > 6 or not result.isfinite().all():
        return False
    largest = result.abs().max()
    limit = 2e-5 if result.dtype == torch.float32 else 3e-3
    return bool((result - perturbed).abs().max() <= limit * largest and 1e-3 < largest < 1e3)


def _perturb(x: torch.Tensor) -> torch.Tensor:
    size = 4e-7 if x.dtype == torch.float32 else 3e-4
    return (x + size * torch.randn(x.shape) * x.abs().max()).to(x.dtype)


def _draw_layout(x: torch.Tensor, random: Random) -> torch.Tensor:
    """Return the same values, which are stored contiguous, channels-last or in any order of dims."""
    channels_last = (0, 2, 3, 1) if x.dim() == 4 else None
    order = random.choice([None, None, channels_last, random.sample(range(x.dim()), x.dim())])
    if order is None:
        return x
    return x.permute(order).contiguous().permute([order.index(dim) for dim in range(x.dim())])
