"""Sees each torch function that the model calls while it is exported, and traces those that export alone could not."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from lowerkit.frontend.data_attribute import DataAttributeTracer
from lowerkit.frontend.experts import route_to_experts
from lowerkit.frontend.known_values import KnownValues
from lowerkit.frontend.quantized_tensors import QuantizedTracer
from lowerkit.frontend.recurrent import RecurrentTracer
from lowerkit.frontend.sparse import SparseTracer
from lowerkit.frontend.substitutes import list_substitutes
from lowerkit.upstream.exporting import function_modes_restored
from lowerkit.upstream.pytorch import DATA_ATTRIBUTE, Op, python_definition, schema


class TracingMode(TorchFunctionMode):
    """The mode of one trace. It is the innermost during the model's call, so it sees calls as the model makes them."""

    def __init__(self, state: Collection[Any], *, takes_layers_apart: bool) -> None:
        """`state` is as for `KnownValues`, and `takes_layers_apart` as for `RecurrentTracer`."""
        super().__init__()
        self.known, self.data_tracer = KnownValues(state), DataAttributeTracer()
        self._sparse_tracer, self._quantized_tracer = SparseTracer(), QuantizedTracer(self.known)
        recurrent_tracer = RecurrentTracer(takes_layers_apart=takes_layers_apart)
        self._substitutes = list_substitutes(self.known) | recurrent_tracer.list_substitutes()
        self._originals: Mapping[str, torch.Tensor] = {}
        self._depth = 0

    @contextmanager
    def attached_to(self, model: nn.Module, tensors: Mapping[str, torch.Tensor]) -> Iterator[None]:
        """Have the mode act inside calls to the model, which the caller restores. `tensors` are its real ones."""
        self._originals = _list_tensors(model)
        self.data_tracer.learn_names(tensors)
        model.register_forward_pre_hook(self._start_call, prepend=True)
        model.register_forward_hook(self._end_call)
        route_to_experts(model)
        for module in model.modules():
            if isinstance(module, nn.RNNBase):  # Its check of a packed sequence would fix the batch size.
                module.check_forward_args = lambda *_: None  # type: ignore[method-assign]
        with function_modes_restored():  # A call that fails never reaches the hook that leaves the mode.
            yield

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # Dynamo traces the bodies of `cond`, and would trace this too.
            return func(*args, **kwargs)
        if func == DATA_ATTRIBUTE.__set__:
            return self.data_tracer.assign(*args)
        args, kwargs = self.data_tracer.with_assigned_values((args, kwargs))
        if func == DATA_ATTRIBUTE.__get__:
            func = torch.Tensor.detach
        for tracer in (self._sparse_tracer, self._quantized_tracer):
            if (result := tracer.call(func, args, kwargs)) is not NotImplemented:
                return result
        if getattr(func, "__name__", "") in ("__get__", "__set__", "dim", "size"):
            return func(*args, **kwargs)
        substitute = self._substitutes.get(func)
        if substitute and (result := substitute(*args, **kwargs)) is not NotImplemented:
            return result
        # A custom op that writes to an operand would hide inside an op that no backend knows.
        if isinstance(func, Op) and schema(func).is_mutable and (body := python_definition(func)):
            return body(*args, **kwargs)
        return self.known.call(func, args, kwargs)

    def _start_call(self, model: nn.Module, _args: Any) -> None:
        self._depth += 1
        if self._depth == 1:
            # By now export has put fake tensors in the places of the parameters and buffers.
            self.known.learn_originals(_list_tensors(model), self._originals)
            self.data_tracer.learn_names(_list_tensors(model))
            self.__enter__()

    def _end_call(self, _model: nn.Module, _args: Any, outputs: Any) -> Any:
        self._depth -= 1
        if self._depth:
            return outputs
        self.__exit__(None, None, None)
        self._sparse_tracer.require_dense(outputs)
        self._quantized_tracer.require_floats(outputs)
        return self.data_tracer.write_back(outputs)


def _list_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    return dict([*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)])
