"""What stays the same while one method is quantized, even if that is tried in several modes."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from lowerkit import ir
from lowerkit.backends.backend import Backend
from lowerkit.ir import MethodGraph, OpId
from lowerkit.ir.weights import content_key, list_weights, memory
from lowerkit.protocols import LanguageModel
from lowerkit.quantize.bounds import Bound, read_bound
from lowerkit.quantize.calibrate import require_finite_layers
from lowerkit.quantize.data import Data
from lowerkit.quantize.roles import require_modes
from lowerkit.quantize.study import Study
from lowerkit.runtime.signature.signature import Signature
from lowerkit.settings import BEST, Quantize, Request


@dataclass(frozen=True)
class Job:
    settings: Quantize
    # This is the user's own model, to which the patterns in `settings` refer.
    model: object
    backends: Sequence[Backend]
    study: Study
    bound: Bound | None
    data: Data
    # These ops have a weight that another method has too.
    sharing: Collection[OpId]

    @classmethod
    def start(
        cls,
        method: MethodGraph,
        request: Request,
        signature: Signature,
        example: Sequence[Any],
        sharing: Collection[OpId],
    ) -> "Job":
        """Look for mistakes in the settings, and then get the data, which can take a while."""
        settings = request.quantize
        assert settings
        require_modes(settings.modes, request.backends)
        study = Study.of(method, signature, is_language_model=isinstance(request.model, LanguageModel))
        bound = read_bound(settings, study)
        data = Data(request, signature, example)
        require_finite_layers(study, method, data.given.batches)
        return cls(settings, request.model, request.backends, study, bound, data, sharing)

    @property
    def uses_data(self) -> bool:
        """Whether weights are rounded with the help of calibration data."""
        return self.settings.rounding == BEST and bool(self.data.calibration.batches)

    def learns(self, op: Node) -> bool:
        """Return whether that holds for this op. A weight that each method rounded its own way would not be shared."""
        op_id = ir.identity(op)  # The id of an op's piece starts with the op's.
        return self.uses_data and not any(op_id[:length] in self.sharing for length in range(1, len(op_id) + 1))


def find_ops_that_share_weights(methods: Sequence[MethodGraph]) -> set[OpId]:
    """Return the ops that have a weight which another method has too, or one that is equal to it."""
    with_ops = [method for method in methods if any(method.ops())]
    if len(with_ops) < 2:
        return set()
    readers: dict[str, set[OpId]] = defaultdict(set)
    digests: dict[Hashable, str] = {}
    for op in (op for method in with_ops for op in method.ops()):
        for data in list_weights(op):
            if memory(data) not in digests:
                digests[memory(data)] = content_key(data)
            readers[digests[memory(data)]].add(ir.identity(op))
    # An op's id starts with the name of its method.
    return {op_id for ids in readers.values() if len({op_id[0] for op_id in ids}) > 1 for op_id in ids}
