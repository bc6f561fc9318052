"""Works out a method's signature from its export."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from lowerkit import ir
from lowerkit.backends.backend import Backend
from lowerkit.errors import LowerkitError
from lowerkit.frontend.empty_inputs import allow_empty_inputs
from lowerkit.frontend.export import Exported
from lowerkit.ir import MethodGraph
from lowerkit.ir.dims import Dims
from lowerkit.runtime.signature import formulas, structure
from lowerkit.runtime.signature.signature import Signature, Slot, dtype_name
from lowerkit.runtime.signature.structure import Tree
from lowerkit.upstream.pytorch import pytree
from lowerkit.wording import describe_sizes

# This is the highest rank that the runtime's tensors may have.
MAX_RANK = 16


def read_signature(exported: Exported, method: MethodGraph) -> tuple[Signature, Dims]:
    """Return how the method is called, and its dynamic dims."""
    args, kwargs = exported.program.call_spec.in_spec.children()
    positional = _name_positional_arguments(exported, args.num_children)
    names = [*positional[: args.num_children], *kwargs.context]
    arguments: Mapping[str, Tree] = {
        name: structure.describe(spec) for name, spec in zip(names, [*args.children(), *kwargs.children()], strict=True)
    }
    leaves = [leaf for name, tree in arguments.items() for leaf in structure.leaf_names(tree, name)]
    dims = Dims(method, leaves, exported.dims)
    allow_empty_inputs(exported, method, dims)
    signature = Signature(
        arguments,
        positional,
        [_describe_input(name, node, dims) for name, node in zip(leaves, method.inputs, strict=True)],
        structure.describe(exported.program.call_spec.out_spec),
        dims.bounds,
        dims.conditions(),
        [index for name in method.written for index, node in enumerate(method.inputs) if node.name == name],
        stateful=len(method.inputs) < len(ir.placeholders(method.graph)),
    )
    return signature, dims


def _name_positional_arguments(exported: Exported, count: int) -> list[str]:
    model = exported.request.model
    if isinstance(model, ExportedProgram):
        recorded = model.module_call_graph[0].signature
        names = list((recorded and recorded.forward_arg_names) or ())
    else:
        parameters = inspect.signature(model.forward).parameters.values()
        names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return names + [f"args[{index}]" for index in range(count - len(names))]


def _describe_input(name: str, node: Node, dims: Dims) -> Slot:
    example: Any = ir.value(node)
    if isinstance(example, torch.SymInt):
        number = dims.formula(example)
        return Slot(name, value=number) if isinstance(number, int) else Slot(name, "int64", number=number)
    if not isinstance(example, torch.Tensor):
        if not isinstance(example, bool | int | float | str | None):
            raise LowerkitError(f"argument {name!r} is a {type(example).__name__}, which a .pte cannot take")
        return Slot(name, value=example)
    if example.dim() > MAX_RANK:
        raise LowerkitError(f"argument {name!r} has {example.dim()} dimensions, and ExecuTorch allows {MAX_RANK}")
    shape = [dims.formula(size) for size in example.shape]
    return Slot(name, dtype_name(example.dtype), shape, ir.is_channels_last(example))


def enumerate_sizes(signature: Signature, backends: Sequence[Backend], method: str) -> Iterator[str]:
    """Yield the conditions that hold the method's dims to the sizes that its backends list."""
    for backend in backends:
        for names, rows in backend.enumerated_sizes().items():
            choices = [
                {name: size for name, size in zip(names, row, strict=True) if name in signature.bounds} for row in rows
            ]
            if any(choices):
                where = "" if method == "forward" else f" for method {method!r}"
                _check_choices(signature, choices, f"backend {backend.name!r} is given the enumerated sizes", where)
                yield formulas.write_choices({tuple(sizes.values()): sizes for sizes in choices}.values())


def _check_choices(signature: Signature, choices: Sequence[Mapping[str, int]], given: str, where: str) -> None:
    for sizes in choices:
        fault = f"{given} {describe_sizes(sizes)}{where}, but the model was exported for"
        for name, size in sizes.items():
            low, high = signature.bounds[name]
            if not low <= size <= high:
                raise LowerkitError(f"{fault} {low} <= {name} <= {high}. Drop that size, or widen the Dim")
        for condition in signature.conditions:
            if formulas.names(condition) <= set(sizes) and not formulas.evaluate(condition, sizes):
                raise LowerkitError(f"{fault} shapes with {condition}")
    example = {name: signature.example[name] for name in choices[0]}
    if example not in choices:
        raise LowerkitError(
            f"the example inputs{where} have {describe_sizes(example)}, but {given} "
            f"{'; '.join(map(describe_sizes, choices))}. Resize the example, or list its sizes too"
        )


def flatten_example(exported: Exported, signature: Signature) -> list[Any]:
    """Return the example inputs as the runtime takes them."""
    request = exported.request
    if isinstance(request.model, ExportedProgram):
        return signature.checked(signature.flatten(request.args, request.kwargs))
    return signature.checked(pytree.tree_leaves((request.args, request.kwargs)))
