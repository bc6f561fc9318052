"""What stays the same while one method is quantized, even if that is tried in several modes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lowerkit.backends import Backend
from lowerkit.ir import MethodGraph
from lowerkit.quantize.bounds import Bound, read_bound
from lowerkit.quantize.data import Data
from lowerkit.quantize.layers import read_requested
from lowerkit.quantize.roles import require_modes
from lowerkit.quantize.study import Study
from lowerkit.scripted import LanguageModel
from lowerkit.settings import Quantize, Request
from lowerkit.signature.signature import Signature


@dataclass(frozen=True)
class Job:
    settings: Quantize
    # This is the user's own model, to which the patterns in `settings` refer.
    model: object
    backends: Sequence[Backend]
    study: Study
    bound: Bound | None
    data: Data

    @classmethod
    def start(cls, method: MethodGraph, request: Request, signature: Signature, example: Sequence[Any]) -> "Job":
        """Look for mistakes in the settings, and then get the data, which can take a while."""
        settings = request.quantize
        assert settings
        require_modes(settings.modes, request.backends)
        read_requested(method, request.model, settings, settings.mode)
        study = Study.of(method, signature, is_language_model=isinstance(request.model, LanguageModel))
        bound = read_bound(settings, study)
        return cls(settings, request.model, request.backends, study, bound, Data(request, signature, example))
