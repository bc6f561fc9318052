"""All that the driver knows of one method, and the parts of it that each later stage is given."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lowerkit.backends.backend import Backend
from lowerkit.frontend.export import Exported
from lowerkit.ir import MethodGraph
from lowerkit.passes.context import PassContext
from lowerkit.passes.decompose import Decomposer
from lowerkit.passes.preserve import Preservation
from lowerkit.placement.place import Placement, place
from lowerkit.placement.restrictions import Restrictions
from lowerkit.quantize.result import Quantization
from lowerkit.runtime.signature.signature import Signature
from lowerkit.settings import Request
from lowerkit.targets.limits import require_sizes_fit
from lowerkit.verify.reference import Reference


@dataclass(eq=False)
class Prepared:
    """A method that has been through the passes."""

    exported: Exported
    # This is the model's own signature. See also `stored_signature`.
    signature: Signature
    # These conditions hold the program to enumerated sizes. The model, and so its calibration, takes any size.
    enumerations: Sequence[str]
    # The example inputs, flat.
    example: Sequence[Any]
    preservations: Sequence[Preservation]
    context: PassContext
    # This is what the passes made, and what is placed.
    graph: MethodGraph
    # These are the names of the state that several methods have, whose dtype none may change by itself.
    shared_state: Collection[str] = ()
    quantization: Quantization | None = None
    # This is what "auto" has tried, as the report has it.
    trials: Sequence[dict[str, Any]] = ()

    @property
    def request(self) -> Request:
        return self.exported.request

    @property
    def name(self) -> str:
        return self.request.name

    @property
    def backends(self) -> Sequence[Backend]:
        return self.request.backends

    @property
    def stored_signature(self) -> Signature:
        """The program's signature, which differs from the model's if it takes int8 or only enumerated sizes."""
        signature = self.quantization.signature if self.quantization else self.signature
        return replace(signature, conditions=[*signature.conditions, *self.enumerations])

    @property
    def reference(self) -> Reference:
        """What the program must agree with."""
        return Reference(
            name=self.name,
            model=self.request.model,
            input_spec=self.exported.program.call_spec.in_spec,
            signature=replace(self.signature, conditions=self.stored_signature.conditions),
            example=self.example,
            exported=self.context.exported,
            quantization=self.quantization,
            shortcuts=self.exported.shortcuts,
        )

    def place(self, restrictions: Restrictions) -> Placement:
        """Decide where each op of the method runs."""
        decomposer = Decomposer.for_context(self.context)
        placement = place(self.graph, self.backends, decomposer, restrictions)
        require_sizes_fit(placement.method, self.context.dims)  # The pieces of an op may be larger than its result.
        return placement


def make_restrictions(methods: Sequence[Prepared]) -> Restrictions:
    """Return the restrictions that placement starts with: an op added for a backend goes to no earlier one."""
    restrictions = Restrictions()
    for method in methods:
        for op_id, owner in method.context.added_for.items():
            for earlier in method.backends[: method.backends.index(owner)]:
                restrictions.keep_off(earlier.name, op_id, f"a pass of {owner.name} added it", "no_gain")
    return restrictions
