"""Adds routines to a program, as methods beside those that ExecuTorch has emitted."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from lowerkit.assembly.arrays import Array
from lowerkit.assembly.control import variable
from lowerkit.assembly.listing import Listing, writing
from lowerkit.assembly.plan_writer import ConstantPool, PlanWriter
from lowerkit.emit import container
from lowerkit.emit.container import Emitted
from lowerkit.runtime.signature.signature import Signature, Slot, dtype_name
from lowerkit.upstream.file_format import schema
from lowerkit.upstream.file_outline import STATE_MEMORY, Pte


@dataclass(frozen=True)
class Parameter:
    """One input of a routine.

    Attributes:
        shape: Each size is a number, or the name of a size that may be anything from 0 to that of `bound`.
        bound: The largest shape. It can be left out if all sizes are numbers.
    """

    name: str
    dtype: torch.dtype
    shape: Sequence[int | str]
    bound: Sequence[int] = ()


@dataclass(frozen=True)
class Routine:
    """`write` takes an `Array` for each parameter, and returns one or a sequence of them."""

    write: Callable[..., Array | Sequence[Array]]
    parameters: Sequence[Parameter] = ()


def link(routines: Mapping[str, Routine], emitted: Emitted) -> Emitted:
    """Add a method for each routine to the emitted program, and return that with their signatures and checks."""
    program, checks, signatures = emitted.program, dict(emitted.checks), {}
    compiled, constants = {plan.name: plan for plan in program.execution_plan}, ConstantPool(program.constant_buffer)
    # Python's bindings, and a Module that shares memory, give all methods the same memory under each number.
    own_memory = STATE_MEMORY + 1
    for number, (name, routine) in enumerate(routines.items(), 1):
        with writing(listing := Listing(compiled, number)):
            inputs = list(map(_make_input, routine.parameters))
            results = routine.write(*inputs)
            # The copies have memory of their own, so the caller gets neither a constant nor the routine's state.
            outputs = [variable(result) for result in ([results] if isinstance(results, Array) else results)]
        writer = PlanWriter(name, compiled, emitted.checks, constants, own_memory, listing.shared)
        program.execution_plan.append(writer.write(listing.list_needed_steps(outputs), inputs, outputs))
        if writer.checks:
            checks[name] = writer.checks
        signatures[name] = _describe(routine.parameters, len(outputs), is_stateful=writer.is_stateful)
        own_memory += writer.is_stateful
    return replace(emitted, checks=checks, routines=signatures)


def write_program(routines: Mapping[str, Routine]) -> Pte:
    """Return a .pte that has only these routines."""
    no_constants = schema.SubsegmentOffsets(0, [])
    program = schema.Program(0, [], [schema.Buffer(b"")], [], [], no_constants)
    return container.write(link(routines, Emitted(program, [])), {}, {}, {})


def _make_input(parameter: Parameter) -> Array:
    sizes: Any = parameter.bound or parameter.shape
    given = Array(parameter.dtype, sizes)
    given.is_static = not parameter.bound
    return given


def _describe(parameters: Sequence[Parameter], output_count: int, *, is_stateful: bool) -> Signature:
    names = [parameter.name for parameter in parameters]
    slots = [Slot(one.name, dtype_name(one.dtype), list(one.shape)) for one in parameters]
    sizes = [pair for one in parameters for pair in zip(one.shape, one.bound, strict=False)]
    bounds = {size: (0, most) for size, most in sizes if isinstance(size, str)}
    outputs = None if output_count == 1 else {"kind": "tuple", "children": [None] * output_count}
    return Signature(dict.fromkeys(names), names, slots, outputs, bounds, stateful=is_stateful)
