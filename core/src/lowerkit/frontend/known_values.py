"""Constant propagation during a trace, for the small tensors that do not depend on the model's inputs.

Export takes every tensor as unknown. So it fails on `if self.flag:` for a buffer, and on a size that the model keeps in
a tensor. Here each such fake tensor has a real one as its shadow, on which every op is repeated.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from lowerkit import ir
from lowerkit.frontend import size_arithmetic
from lowerkit.frontend.size_arithmetic import Ratio
from lowerkit.ir.weights import memory
from lowerkit.upstream.exporting import count_writes, outside_function_modes
from lowerkit.upstream.pytorch import EagerMode, Op, is_fake, pytree, storage_of, untraced
from lowerkit.upstream.random_numbers import is_random

# A larger tensor gets no shadow, since repeating its ops would slow the trace down.
_MOST_ELEMENTS = 1 << 16
# These functions hand a tensor's values to Python.
_READS = frozenset("__bool__ __contains__ __float__ __index__ __int__ allclose equal is_nonzero item tolist".split())
# These functions take an integer 0-d tensor as they would take an int. The first kind take no tensor before it.
_FACTORIES = frozenset("arange empty eye full linspace ones rand randn zeros".split())
_TAKING_SIZES = frozenset(
    "__getitem__ __setitem__ chunk expand interpolate narrow new_empty new_full new_ones new_zeros pad repeat reshape "
    "roll select split tile topk unflatten unfold view".split()
)


@dataclass
class _Memory:
    """What is known of the memory that a fake tensor shares with its views."""

    # The number of writes to the fake tensors that the shadows have followed.
    writes: int
    # The values were computed from these tensors of the model, as `memory` names them.
    sources: set[Any] = field(default_factory=set)


class KnownValues:
    """The shadows of one trace.

    Attributes:
        relied_on: The model's tensors whose values have shaped the trace, as `memory` names them.
    """

    def __init__(self, state: Collection[Any]) -> None:
        """`state` names those of the model's tensors that change between calls, and so are never known."""
        self._state = state
        self._originals: dict[int, torch.Tensor] = {}
        # These are by the id of a traced tensor, which is held too, so that no other gets its id.
        self._shadows: dict[int, tuple[torch.Tensor, torch.Tensor | Ratio]] = {}
        self._memories: dict[int, _Memory] = {}
        self.relied_on: set[Any] = set()

    def learn_originals(self, fakes: Mapping[str, torch.Tensor], originals: Mapping[str, torch.Tensor]) -> None:
        """Take note of the real parameter or buffer behind each fake one."""
        self._originals |= {id(fake): originals[name] for name, fake in fakes.items() if name in originals}

    def read(self, x: Any) -> Any:
        """Return the real shadow of a tensor, or None if it has none."""
        shadow = self._find_shadow(x)
        if not isinstance(shadow, torch.Tensor):
            return None
        self._rely_on(x)
        return shadow

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Trace a torch function, with what is known of its arguments."""
        name = getattr(function, "__name__", "")
        if name in _FACTORIES or name in _TAKING_SIZES:
            first = 0 if name in _FACTORIES else 1
            last = 2 if name == "__setitem__" else len(args)
            args = (*args[:first], *map(self._as_sizes, args[first:last]), *args[last:])
            kwargs = {key: self._as_sizes(argument) for key, argument in kwargs.items()}
        operands = ir.tensors((args, kwargs))
        shadows = {id(x): self._find_shadow(x) for x in operands}
        if any(shadow is None for shadow in shadows.values()):
            return function(*args, **kwargs)

        real_args, real_kwargs = pytree.tree_map_only(torch.Tensor, lambda x: shadows[id(x)], (args, kwargs))
        is_symbolic = any(map(_is_symbolic, pytree.tree_leaves((real_args, real_kwargs))))
        if name in _READS and not is_symbolic:
            self._rely_on(*operands)
            with outside_the_trace():
                return function(*real_args, **real_kwargs)
        if name == "item" and isinstance(size := self._as_sizes(args[0]), int | torch.SymInt):
            return size

        result = function(*args, **kwargs)
        if not is_symbolic:
            self._repeat_on_shadows(lambda: function(*real_args, **real_kwargs), operands, result)
        elif isinstance(result, torch.Tensor) and result.dim() == 0 and set(kwargs) <= {"device", "dtype"}:
            with outside_the_trace():
                numbers = [x.item() if isinstance(x, torch.Tensor) and not x.dim() else x for x in real_args]
            if ratio := size_arithmetic.compute(name, numbers, result):
                self._remember([(result, ratio)], operands)
        return result

    def _repeat_on_shadows(self, repeat: Callable[[], Any], operands: list[torch.Tensor], result: Any) -> None:
        results = ir.tensors(result)
        is_written = any(count_writes(x) != self._memories[storage_of(x)].writes for x in operands)
        if not (results or is_written) or not all(map(_is_small, results)):
            return
        try:
            with outside_the_trace(), _NothingRandom():
                shadows = ir.tensors(repeat())
        except Exception:  # The results stay unknown, and so does an operand that was written to.
            return
        self._remember(list(zip(results, shadows, strict=False)), operands)

    def _remember(self, pairs: list[tuple[torch.Tensor, Any]], operands: list[torch.Tensor]) -> None:
        sources = {source for x in operands for source in self._memories[storage_of(x)].sources}
        written = [x for x in operands if count_writes(x) != self._memories[storage_of(x)].writes]
        self._shadows.update({id(fake): (fake, shadow) for fake, shadow in pairs})
        for fake in (*written, *(fake for fake, _ in pairs)):
            self._memories[storage_of(fake)] = _Memory(count_writes(fake), sources)

    def _find_shadow(self, x: Any) -> torch.Tensor | Ratio | None:
        if id(x) not in self._shadows:
            original = self._originals.get(id(x), None if is_fake(x) else x)
            if not (isinstance(original, torch.Tensor) and _is_small(original)) or memory(original) in self._state:
                return None
            if storage_of(x) in self._memories:  # Its shadow would have to be a view of another shadow.
                return None
            with outside_the_trace():
                self._shadows[id(x)] = x, original.detach().clone()
            self._memories[storage_of(x)] = _Memory(count_writes(x), {memory(original)})
        return self._shadows[id(x)][1] if count_writes(x) == self._memories[storage_of(x)].writes else None

    def _as_sizes(self, argument: Any) -> Any:
        """Return the argument with an int or a SymInt for each integer 0-d tensor whose value is known."""
        if type(argument) in (list, tuple):
            return type(argument)(map(self._as_sizes, argument))
        if isinstance(argument, slice):
            return slice(*map(self._as_sizes, (argument.start, argument.stop, argument.step)))
        is_a_size = isinstance(argument, torch.Tensor) and argument.dtype in (torch.int32, torch.int64)
        if not is_a_size or argument.dim() or (shadow := self._find_shadow(argument)) is None:
            return argument
        self._rely_on(argument)
        if isinstance(shadow, Ratio):
            return shadow.numerator
        with outside_the_trace():
            return int(shadow)

    def _rely_on(self, *tensors: torch.Tensor) -> None:
        for x in tensors:
            self.relied_on |= self._memories[storage_of(x)].sources


@contextmanager
def outside_the_trace() -> Iterator[None]:
    """Step out of the trace, to compute with real tensors."""
    with untraced(), outside_function_modes():
        yield


class _NothingRandom(EagerMode):
    def run(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_random(op):
            raise ValueError("a random value is not known")
        return op(*args, **kwargs)


def _is_small(x: torch.Tensor) -> bool:
    is_plain = (is_fake(x) or type(x) in (torch.Tensor, torch.nn.Parameter)) and x.layout == torch.strided
    return is_plain and all(type(size) is int for size in x.shape) and x.numel() <= _MOST_ELEMENTS


def _is_symbolic(leaf: Any) -> bool:
    if isinstance(leaf, slice):  # A tensor that is left in a slice is not known.
        return not all(isinstance(part, int | None) for part in (leaf.start, leaf.stop, leaf.step))
    return isinstance(leaf, (Ratio, *ir.SYMBOLIC))
