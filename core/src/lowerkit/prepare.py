"""The steps that are done once, however often verification has the program rebuilt."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from lowerkit import precision, preserve
from lowerkit.backends import Backend
from lowerkit.capture import capture
from lowerkit.decompose import Decomposer
from lowerkit.dims import Dims
from lowerkit.export import Exported
from lowerkit.interface import example_inputs, interface
from lowerkit.ir import MethodGraph
from lowerkit.preserve import Preservation
from lowerkit.signature import Signature


@dataclass(frozen=True)
class Prepared:
    exported: Exported
    signature: Signature
    dims: Dims
    example: Sequence[Any]
    # As exported, which is what verification reasons about.
    captured: MethodGraph
    preservations: Sequence[Preservation]
    decomposer: Decomposer
    decomposed: MethodGraph
    notes: Sequence[str]

    @property
    def name(self) -> str:
        return self.exported.request.name

    @property
    def backends(self) -> Sequence[Backend]:
        return self.exported.request.backends


def prepare(exported: Exported, state: Mapping[str, torch.Tensor]) -> Prepared:
    request, notes = exported.request, []
    captured = capture(request.name, exported.program, state)
    signature, dims = interface(exported, captured)
    example = example_inputs(exported, signature)
    if isinstance(request.model, nn.Module) and request.model.training:
        notes.append("The model was in training mode, and was lowered as in eval mode.")

    method = captured.copy()
    if precision.widen_bfloat16(method):
        notes.append("The model is in bfloat16. The program computes and stores its weights in float32.")
    preservations = preserve.ask(request.backends)
    decomposer = Decomposer(preserve.granted(preservations), dims)
    decomposer.decompose(method)
    return Prepared(exported, signature, dims, example, captured, preservations, decomposer, method, notes)


def bind_skips(methods: Sequence[Prepared]) -> None:
    """A backend that serves several methods matches its patterns against all of them."""
    for backend in {backend for method in methods for backend in method.backends}:
        served = [method for method in methods if backend in method.backends]
        models = [model for method in served if isinstance(model := method.exported.request.model, nn.Module)]
        modules = [named for model in models for named in model.named_modules(remove_duplicate=False)]
        backend.skip.bind(
            modules, [op for one in served for graph in (one.captured, one.decomposed) for op in graph.ops()]
        )
