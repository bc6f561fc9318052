"""What calibration has found for a large model, kept so that a later lowering of it need not find that again.

The entries depend on the layers' weights, on the data and on what the method computes, but not on its largest sizes or
on its backends. So they serve a lowering with another `max_length` too.
"""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

from lowerkit import ir
from lowerkit.files import tensor_cache
from lowerkit.ir import MethodGraph, op_info
from lowerkit.ir.weights import content_key, memory
from lowerkit.quantize.calibration.batches import Batch

_Entry = TypeVar("_Entry")
# This number of the values of each result tell whether the method still computes the same.
_SAMPLES = 4096
# They may differ by this share of the largest, since other sizes and backends lead to sums in another order.
_TOLERANCE = 1e-3


class CalibrationCache:
    """The entries of one method with one set of data. Without a key, it keeps nothing.

    Attributes:
        has_served: Whether any entry has been found.
    """

    def __init__(self, key: str | None = None) -> None:
        self._key, self.has_served = key, False

    def __bool__(self) -> bool:
        return self._key is not None

    def read(self, *name: object) -> Any:
        """Return the entry, or None. The parts of its name are as for `tensor_cache.make_key`."""
        entry = tensor_cache.read(tensor_cache.make_key(self._key, *name)) if self else None
        self.has_served |= entry is not None
        return entry

    def write(self, entry: Any, *name: object) -> None:
        if self:
            tensor_cache.write(tensor_cache.make_key(self._key, *name), entry)

    def provide(self, compute: Callable[[], _Entry], *name: object) -> _Entry:
        """Return the entry, which is computed and stored if there is none."""
        entry: _Entry | None = self.read(*name)
        if entry is None:
            self.write(entry := compute(), *name)
        return entry


def open_cache(method: MethodGraph, batches: Iterable[Batch], run: Callable[[], list[Any]]) -> CalibrationCache:
    """Return the cache of a method that is still in float. `run` gives its results for one of the batches."""
    layers = filter(None, (op_info.weight_of(op) for op in method.ops() if op.target in op_info.WEIGHTED))
    weights = {memory(data): data for data in (ir.constant_data(layer.node) for layer in layers)}.values()
    if not tensor_cache.is_used_for(sum(data.numel() for data in weights)):
        return CalibrationCache()
    key = tensor_cache.make_key(list(map(_describe, weights)), [list(map(_describe, batch)) for batch in batches])
    # The same weights may be used otherwise, as with another rope. The results show that, however it was written.
    results = [x.flatten().double().nan_to_num(0, 0, 0) for x in ir.tensors(run()) if not x.is_complex()]
    samples = torch.cat([torch.zeros(1), *(x[:: len(x) // _SAMPLES * 2 + 1] for x in results)])
    known = tensor_cache.read(key)
    if known is None or known.shape != samples.shape or (known - samples).abs().max() > _TOLERANCE * known.abs().max():
        tensor_cache.write(key, known := samples)
    return CalibrationCache(tensor_cache.make_key(key, content_key(known)))


def _describe(value: Any) -> object:
    return (value.dtype, value.shape, content_key(value)) if isinstance(value, torch.Tensor) else value
