"""What one method of a program must agree with."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import nn
from torch.export import ExportedProgram

from lowerkit.ir import MethodGraph
from lowerkit.quantize.result import Quantization
from lowerkit.runtime.signature import structure
from lowerkit.runtime.signature.signature import Signature


@dataclass(frozen=True, eq=False)
class Reference:
    name: str
    # This is the user's own model.
    model: nn.Module | ExportedProgram
    # This pytree spec turns flat inputs into the model's args and kwargs.
    input_spec: Any
    # This has the model's dtypes, and the conditions on shapes under which the program runs.
    signature: Signature
    # The example inputs, flat.
    example: Sequence[Any]
    # This is the graph as it was exported.
    exported: MethodGraph
    quantization: Quantization | None
    # At these lines the model has a way of its own for an empty tensor, which the export lacks.
    shortcuts: Sequence[str] = ()

    @property
    def graph(self) -> MethodGraph:
        """The graph that the program must compute, which is the quantized one if lowerkit quantized the method."""
        return self.quantization.method if self.quantization else self.exported

    @cached_property
    def result_names(self) -> list[str]:
        """A name for each result of the runtime: the inputs that the method writes to, and then its outputs."""
        written = [self.signature.inputs[index].name for index in self.signature.written]
        return [*written, *structure.leaf_names(self.signature.outputs, "output")]
