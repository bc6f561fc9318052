"""Derives further inputs from the example, which alone is too kind: it is often zeros, one row, or a mask of ones."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lowerkit import ir
from lowerkit.ir import op_info
from lowerkit.verify.input_roles import Integers, Mask, Positions, Signal, Tokens, find_roles
from lowerkit.verify.reference import Reference
from lowerkit.verify.sizes import find_sizes_for_variety, resize_example
from lowerkit.wording import describe_sizes

# The first of these factors that the model takes makes the larger magnitudes.
_FACTORS = (16, 4)
# Positions that no table or cache limits are tried up to this one.
_LATE = 4096
_MOST_LIMITS = 8
# Inputs with fewer floats than this are drawn several times.
_ENOUGH_ELEMENTS = 4096
# They are drawn at most this number of times.
_MOST_DRAWS = 12
_READING_SIZES = frozenset({"_local_scalar_dense", "bincount", "one_hot", "repeat_interleave"})
_LOOKUPS = frozenset({"embedding", "gather", "index", "index_copy", "index_put", "index_select", "scatter"})


@dataclass(frozen=True)
class Variation:
    """One kind of input, with candidates for it in order of preference. The first that the model takes is used."""

    label: str
    candidates: Sequence[Sequence[Any]]
    # Whether it is as ordinary as the example, so that a program should be as accurate on it.
    is_typical: bool = False


class Deriver:
    """Derives inputs for one method, the same in every lowering."""

    def __init__(self, method: Reference) -> None:
        self._method, self._roles = method, find_roles(method)
        self._generator = torch.Generator().manual_seed(0)
        signature = method.signature
        self._sizes = find_sizes_for_variety(signature, signature.sizes(method.example))
        self._base = resize_example(signature, method.example, self._sizes)
        # Larger values could become sizes there, and take all of this host's memory.
        self._sizes_follow_values = any(
            ir.found_sizes(op) and op_info.family(op) in _READING_SIZES for op in method.exported.ops()
        )

    def list_variations(self) -> Iterator[Variation]:
        """Yield the variations, the gentlest first, since a method with state remembers them."""
        at = f" at {describe_sizes(self._sizes)}" if self._sizes else ""
        fresh = self.draw_fresh()
        yield Variation(f"fresh values{at}", self._list_fallbacks(fresh), is_typical=True)

        def vary(label: str, role: type, *functions: Callable[..., torch.Tensor]) -> Iterator[Variation]:
            if any(isinstance(one, role) for one in self._roles):
                starts = (fresh, self._base)
                yield Variation(label, [self.change(start, role, f) for f in functions for start in starts])

        yield from vary("masks padded on the right", Mask, lambda x, mask: _pad(x, mask, on_left=False))
        yield from vary("masks padded on the left", Mask, lambda x, mask: _pad(x, mask, on_left=True))
        yield from vary("full masks", Mask, lambda x, mask: torch.full_like(x, mask.shown))
        yield from vary("empty masks", Mask, lambda x, mask: torch.full_like(x, mask.hidden))
        yield from vary("zeros", Signal, lambda x, _: torch.zeros_like(x))
        if not self._sizes_follow_values:
            yield from vary("late positions", Positions, *map(_end_before, self._list_limits()))
            yield from vary("larger magnitudes", Signal, *(lambda x, _, by=by: x * by for by in _FACTORS))
            # In a few numbers, chance may hide a fault behind a ReLU or a maximum. Such calls are also quick.
            elements = sum(x.numel() for x, role in zip(fresh, self._roles, strict=True) if isinstance(role, Signal))
            for _ in range(min(_ENOUGH_ELEMENTS // elements, _MOST_DRAWS) if elements else 0):
                yield Variation("values of either sign", [self.change(self.draw_fresh(), Signal, self._draw_widely)])

    def draw_fresh(self) -> list[Any]:
        """Return inputs whose values are new, and differ from row to row. Masks and positions stay as they are."""
        fresh = self.change(self._base, Signal, lambda x, _: self._draw_floats(x))
        fresh = self.change(fresh, Tokens, lambda x, tokens: self._draw_integers(x, 0, tokens.count - 1))
        return self.change(fresh, Integers, lambda x, _: self._shuffle(x))

    def change(self, inputs: Sequence[Any], role: Any, function: Callable[..., torch.Tensor]) -> list[Any]:
        """Return the inputs with the function applied to each that has the role, and to the role itself."""
        pairs = zip(inputs, self._roles, strict=True)
        changed = [function(x, one).to(x.dtype) if isinstance(one, role) else x for x, one in pairs]
        return self._method.signature.checked(changed)

    def _list_fallbacks(self, fresh: Sequence[Any]) -> list[Sequence[Any]]:
        """List the fresh inputs, and then gentler ones: without negative floats, and with one input changed only."""
        candidates = [fresh, self.change(fresh, Signal, lambda x, _: x.double().abs() if not x.is_complex() else x)]
        for index, role in enumerate(self._roles):
            if isinstance(role, Signal | Tokens | Integers):
                candidates.append([*self._base[:index], fresh[index], *self._base[index + 1 :]])
        return candidates

    def _draw_floats(self, x: torch.Tensor) -> torch.Tensor:
        if x.is_complex():
            return torch.complex(self._draw_floats(x.real), self._draw_floats(x.imag))
        x = x.double()
        finite = x[x.isfinite()]
        if not len(finite):
            return x
        noise = torch.randn(x.shape, generator=self._generator)
        low, high = map(float, finite.aminmax())
        if low == high:  # A constant example says nothing of the range.
            drawn = low + max(abs(low), 1) * noise
        else:
            drawn = (finite.mean() + finite.std() * noise).clamp(low, high)
        if low < high and x.shape[-1] > 2 and (x.diff() >= 0).all():  # Boundaries and times must stay in order.
            drawn = drawn.sort().values
        return x.where(~x.isfinite(), drawn)

    def _draw_widely(self, x: torch.Tensor, _role: Signal) -> torch.Tensor:
        """Return values around 0 that are as large as those of `x`, whose range says little if they are few."""
        size = x.abs().nan_to_num(0, 0, 0).max()
        return (size * torch.randn(x.shape, generator=self._generator)).to(x.dtype).where(x.isfinite(), x)

    def _draw_integers(self, x: torch.Tensor, low: int, high: int) -> torch.Tensor:
        high = min(high, torch.iinfo(x.dtype).max)
        if len(x.unique()) == x.numel() <= high - low + 1:  # They may be places to write to, which must differ.
            return low + torch.randperm(high - low + 1, generator=self._generator)[: x.numel()].reshape(x.shape)
        return torch.randint(low, high + 1, x.shape, generator=self._generator)

    def _shuffle(self, x: torch.Tensor) -> torch.Tensor:
        """Return the same integers in another order, as only those are known to be valid. Bytes may have any value."""
        if x.dtype == torch.uint8:
            return self._draw_integers(x, int(x.min()), int(x.max()) or 255)
        if (torch.atleast_1d(x).long().diff() >= 0).all():  # Offsets must stay in order.
            return x
        return x[..., torch.randperm(x.shape[-1], generator=self._generator)]

    def _list_limits(self) -> list[int]:
        """List what might limit a position, from the largest down: the sizes of the tensors that are looked up."""
        lookups = [op for op in self._method.exported.ops() if op_info.family(op) in _LOOKUPS]
        sizes = {size for op in lookups for size in ir.largest_shape(op.all_input_nodes[0]) if size > 1}
        return sorted({_LATE, *sizes}, reverse=True)[:_MOST_LIMITS]


def _end_before(limit: int) -> Callable[..., torch.Tensor]:
    return lambda x, _: x.long() + max(min(limit - 1, torch.iinfo(x.dtype).max) - int(x.max()), 0)


def _pad(x: torch.Tensor, mask: Mask, *, on_left: bool) -> torch.Tensor:
    """Hide one end of the last dim: half of it in the first row of the batch, and less in each later row."""
    if x.dim() == 0:
        return x
    length, rows = x.shape[-1], x.shape[0] if x.dim() > 1 else 1
    counts = (length // 2 * torch.arange(rows, 0, -1) // rows).reshape(-1, *[1] * (x.dim() - 1))
    places = torch.arange(length) if on_left else torch.arange(length).flip(0)
    return torch.where(places < counts, torch.full_like(x, mask.hidden), x)
