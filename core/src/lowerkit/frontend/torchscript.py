"""Traces the parts of a model that are TorchScript, by following their graphs in Python.

Export cannot see into such a part, and TorchScript's own interpreter would fix each dynamic size that it reads.
"""

import inspect
import operator
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule

from lowerkit import ir
from lowerkit.errors import LowerkitError
from lowerkit.upstream.pytorch import call, registered_in, schema
from lowerkit.upstream.torchscript import find_method, read_op

_NUMBERS: Any = (int, float, *ir.SYMBOLIC)
ADVICE_FOR_TORCHSCRIPT = "Lower the module that this TorchScript was made from."


def _as_number(convert: Callable[[Any], Any], x: Any) -> Any:
    return convert(x.item() if isinstance(x, Tensor) else x)


def _divide(a: Any, b: Any, rounding: str | None = None) -> Any:
    return a / b if rounding is None else a // b if rounding == "floor" else torch.sym_int(a / b)


def _raise(message: str, *_kind: Any) -> None:
    raise ValueError(message)


# TorchScript's ops on containers and on what describes a tensor. A traced size stays a number, and so stays dynamic.
_PYTHON_OPS: dict[str, Callable[..., Any]] = {
    "aten::Bool": bool,
    "aten::Float": partial(_as_number, torch.sym_float),
    "aten::Int": partial(_as_number, torch.sym_int),
    "aten::IntImplicit": partial(_as_number, torch.sym_int),
    "aten::ScalarImplicit": partial(_as_number, lambda x: x),
    "aten::__contains__": operator.contains,
    "aten::__derive_index": lambda index, start, step: start + index * step,
    "aten::__getitem__": operator.getitem,
    "aten::__is__": operator.is_,
    "aten::__isnot__": operator.is_not,
    "aten::__not__": operator.not_,
    "aten::_convolution": lambda *args: torch.ops.aten.convolution.default(*args[:9]),
    "aten::_set_item": lambda held, key, item: held.__setitem__(key, item) or held,
    "aten::append": lambda items, item: items.append(item) or items,
    "aten::dim": lambda x: x.dim(),
    "aten::format": lambda text, *items: text.format(*items),
    "aten::len": lambda x: x.shape[0] if isinstance(x, Tensor) else len(x),
    "aten::list": list,
    "aten::numel": lambda x: x.numel(),
    "aten::size": lambda x, *dim: x.size(*dim) if dim else list(x.shape),
    "aten::warn": lambda *_: None,
    "prim::DictConstruct": lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
    "prim::ListConstruct": lambda *items: list(items),
    "prim::NumToTensor": lambda x: x,
    "prim::Print": lambda *_: None,
    "prim::RaiseException": _raise,
    "prim::TupleConstruct": lambda *items: items,
    "prim::TupleIndex": operator.getitem,
    "prim::Uninitialized": lambda: None,
    "prim::data": lambda x: x.detach(),
    "prim::device": lambda x: x.device,
    "prim::is_nested": lambda x: x.is_nested,
    "prim::max": lambda *items: max(*items),
    "prim::min": lambda *items: min(*items),
    "prim::unchecked_cast": lambda x: x,
}
# These are what the ops mean if none of their operands is a tensor.
_WITHOUT_TENSORS: dict[str, Callable[..., Any]] = {
    "aten::add": lambda a, b, alpha=1: a + b * alpha,
    "aten::add_": lambda a, b, alpha=1: operator.iadd(a, b * alpha),
    "aten::sub": lambda a, b, alpha=1: a - b * alpha,
    "aten::div": _divide,
    "aten::floor_divide": operator.floordiv,
    "aten::remainder": operator.mod,
    "aten::slice": lambda items, start, end, step: items[start:end:step],
    **{f"aten::{name}": getattr(operator, name) for name in "eq floordiv ge gt le lt mul ne neg pow".split()},
}


def replace_scripted_modules(model: nn.Module) -> None:
    """Put a plain module in the place of each scripted or traced one. The caller restores the model."""
    for module in list(model.modules()):
        for table in registered_in(module):
            table.update(
                {name: _InterpretedModule(held) for name, held in table.items() if isinstance(held, ScriptModule)}
            )


def is_from_torchscript(error: BaseException) -> bool:
    """Return whether the error arose while a graph was followed, other than at the model's own `raise`."""
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    return _run_block.__code__ in codes and _raise.__code__ not in codes


class ScriptedModel(nn.Module):
    """Holds a model that is TorchScript as a whole, and has the arguments of its `forward`."""

    def __init__(self, scripted: ScriptModule) -> None:
        super().__init__()
        self.scripted, self.training = scripted, False
        if not (method := find_method(scripted, "forward")):
            raise LowerkitError("the TorchScript model has no forward method. Wrap it in a module that calls another.")
        parameters = [
            inspect.Parameter(
                argument.name,
                inspect.Parameter.POSITIONAL_OR_KEYWORD,
                default=argument.default_value if argument.has_default_value() else inspect.Parameter.empty,
            )
            for argument in method.schema.arguments[1:]
        ]
        forward: Any = partial(lambda holder, /, *args, **kwargs: holder.scripted(*args, **kwargs), self)
        forward.__signature__ = inspect.Signature(parameters)
        self.forward = forward


class _InterpretedModule(nn.Module):
    """Has the tensors, the attributes and the methods of a TorchScript module."""

    def __init__(self, scripted: ScriptModule) -> None:
        super().__init__()
        self.training = False
        for name, parameter in scripted.named_parameters(recurse=False, remove_duplicate=False):
            self.register_parameter(name, nn.Parameter(parameter.detach(), requires_grad=False))
        for name, buffer in scripted.named_buffers(recurse=False, remove_duplicate=False):
            self.register_buffer(name, buffer)
        for name, child in scripted.named_children():
            self.add_module(name, _InterpretedModule(child))  # type: ignore[arg-type]
        if method := find_method(scripted, "forward"):
            self.forward = partial(self._call_method, method)
        vars(self)["_scripted"] = scripted  # It is no submodule, so export does not see it.

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("__") or name == "_scripted":
                raise
        if method := find_method(self._scripted, name):
            return partial(self._call_method, method)
        held = getattr(self._scripted, name)
        return _InterpretedModule(held) if isinstance(held, ScriptModule) else held

    def _call_method(self, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        later = method.schema.arguments[1 + len(args) :]
        operands = [self, *args, *(kwargs.get(argument.name, argument.default_value) for argument in later)]
        return _run_block(method.inlined_graph, operands, {})[0]


def _run_block(block: Any, operands: Sequence[Any], values: dict[int, Any]) -> list[Any]:
    """Run a graph, or a branch or loop body in it. `values` has all that has been computed, by its number."""
    values.update(zip((given.unique() for given in block.inputs()), operands, strict=True))
    for node in block.nodes():
        results = _run_node(node, [values[operand.unique()] for operand in node.inputs()], values)
        values.update(zip((result.unique() for result in node.outputs()), results, strict=False))
    return [values[result.unique()] for result in block.outputs()]


def _run_node(node: Any, args: list[Any], values: dict[int, Any]) -> Sequence[Any]:
    """Return a value for each of the node's outputs."""
    kind = node.kind()
    if kind == "prim::Constant":
        return [None if node.output().type().kind() == "FunctionType" else node.output().toIValue()]
    if kind == "prim::GetAttr":
        return [getattr(args[0], node.s("name"))]
    if kind == "prim::SetAttr":
        setattr(args[0], node.s("name"), args[1])
        return []
    if kind in ("prim::ListUnpack", "prim::TupleUnpack"):
        return list(args[0])
    if kind == "prim::If":
        return _run_block(list(node.blocks())[0 if args[0] else 1], [], values)
    if kind == "prim::Loop":
        count, goes_on, *carried = args
        for index in range(count):
            if not goes_on:
                break
            goes_on, *carried = _run_block(next(node.blocks()), [index, *carried], values)
        return carried
    result = _run_op(node, args)
    return result if node.outputsSize() > 1 else [result]


def _run_op(node: Any, args: list[Any]) -> Any:
    kind = node.kind()
    if kind in _PYTHON_OPS:
        return _PYTHON_OPS[kind](*args)
    if kind in _WITHOUT_TENSORS and not any(isinstance(argument, Tensor) for argument in args):
        return _WITHOUT_TENSORS[kind](*args)
    if not (op := read_op(node)):
        raise LowerkitError(
            f"a scripted or traced part of it uses {kind}, which lowerkit cannot follow. {ADVICE_FOR_TORCHSCRIPT}"
        )
    pairs = zip(schema(op).arguments, args, strict=True)
    return call(op, *(_as_tensor(x) if str(parameter.type) == "Tensor" else x for parameter, x in pairs))


def _as_tensor(x: Any) -> Any:
    if not isinstance(x, _NUMBERS):
        return x
    return torch.scalar_tensor(x, dtype=torch.float64 if isinstance(x, float | torch.SymFloat) else torch.int64)
