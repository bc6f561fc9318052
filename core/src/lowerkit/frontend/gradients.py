"""Traces a model that takes a gradient, which export can do only at the level of the ops that autograd sees."""

from typing import Any

from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.nn.attention import SDPBackend, sdpa_kernel

from lowerkit import ir
from lowerkit.errors import LowerkitError
from lowerkit.upstream.exporting import export_below_autograd, is_tracing_above_autograd
from lowerkit.upstream.pytorch import is_part_of_a_derivative, pytree


class TakesGradients(Exception):
    """The trace must start again, with `export_with_gradients`."""


def export_with_gradients(model: nn.Module, *example: Any, **options: Any) -> ExportedProgram:
    """Export a model that the caller restores. Outputs are detached, or export would trace their backward pass."""
    model.register_forward_hook(lambda _model, _args, outputs: pytree.tree_map_only(Tensor, Tensor.detach, outputs))
    with sdpa_kernel(SDPBackend.MATH):  # The backward pass of the fused attention is one op, without a kernel.
        return export_below_autograd(model, *example, **options)


def require_no_derivatives(program: ExportedProgram) -> None:
    """Raise TakesGradients for a transform such as `torch.func.jvp`, which export records and cannot resolve."""
    if any(is_part_of_a_derivative(node.target) for node in program.graph.nodes):
        raise TakesGradients


def grad(outputs: Any, *_args: Any, **_kwargs: Any) -> Any:
    """Stand for `torch.autograd.grad`."""
    if is_tracing_above_autograd():
        raise TakesGradients
    if not any(x.requires_grad for x in ir.tensors(outputs)):
        raise LowerkitError(
            "it takes the gradient of a tensor that has none. A model is lowered as it runs under torch.no_grad(), so "
            "put that step in `with torch.enable_grad():`, and call requires_grad_() on what it starts from."
        )
    return NotImplemented


def backward(output: Any, *args: Any, inputs: Any = None, **kwargs: Any) -> None:
    """Stand for `Tensor.backward`, and leave out the parameters, which have no `grad` in a program."""
    grad(output)
    inputs = _find_leaves(output) if inputs is None else inputs
    if not ir.tensors(inputs):
        raise LowerkitError("its backward() reaches only parameters. Ask for the gradient with torch.autograd.grad.")
    output.backward(*args, inputs=inputs, **kwargs)


def _find_leaves(output: Tensor) -> list[Tensor]:
    """Return the tensors that the call has asked gradients for. In a trace, no parameter is a leaf."""
    steps: list[Any] = [output.grad_fn]
    seen = set(steps)
    for step in steps:
        earlier = dict.fromkeys(one for one, _ in getattr(step, "next_functions", ()) if one not in seen)
        seen.update(earlier)
        steps += earlier
    return [step.variable for step in steps if hasattr(step, "variable")]
