"""Random models for any backend: random ops, arguments, shapes, layouts and sharing.

A model is Python source, so that a failure prints something that can be pasted into a test.
"""

from random import Random
from typing import TypeAlias

import torch
from hypothesis import assume
from hypothesis import strategies as st
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

from lowerkit.testing.cases import Example
from lowerkit.testing.random_ops import STEPS, Site, binary, convolution, movement, product

MAX_ELEMENTS = 20_000
Values: TypeAlias = dict[str, torch.Tensor]


class Generated(nn.Module):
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


@st.composite
def examples(
    draw: st.DrawFn, *, dynamic: bool = False, dtype: torch.dtype = torch.float32, layered: bool = False
) -> Example:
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
    lines: dict[str, str] = {}
    constants: Values = {}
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


def _evaluate(expression: str, values: Values) -> torch.Tensor:
    return eval(expression, {"torch": torch, "F": F}, values)


def _sound_results(
    expression: str, weights: Values, runs: list[Values], nudged: list[Values]
) -> list[torch.Tensor] | None:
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


def _nudged(x: torch.Tensor) -> torch.Tensor:
    size = 4e-7 if x.dtype == torch.float32 else 3e-4
    return (x + size * torch.randn(x.shape) * x.abs().max()).to(x.dtype)


def _laid_out(x: torch.Tensor, random: Random) -> torch.Tensor:
    order = random.choice([None, None, (0, 2, 3, 1) if x.dim() == 4 else None, random.sample(range(x.dim()), x.dim())])
    return x if order is None else x.permute(order).contiguous().permute([order.index(d) for d in range(x.dim())])
