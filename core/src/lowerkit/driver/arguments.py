"""Reads the arguments of `lower` into one plain form: a `Request` for each method."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.export import ExportedProgram

from lowerkit import files
from lowerkit.backends.backend import Backend, resolve
from lowerkit.devices.device import Device
from lowerkit.driver.stock_partitioner import as_plugin
from lowerkit.errors import LowerkitError, blamed_on, read_items
from lowerkit.frontend.quantized_tensors import ConvertedGraph
from lowerkit.frontend.torchscript import ScriptedModel
from lowerkit.protocols import Lowerable, Plan
from lowerkit.runtime.signature.mappings import with_plain_dicts, with_stand_ins
from lowerkit.runtime.signature.signature import as_tensor
from lowerkit.settings import Method, Request, Verify, as_call, read_quantize
from lowerkit.targets.releases import Release
from lowerkit.upstream.pytorch import as_overloads, pytree

_ULTRALYTICS_MODEL = ("ultralytics.engine.model", "Model")


class _Constant(nn.Module):
    """A method that returns a number, or a list of them."""

    def __init__(self, numbers: Any) -> None:
        super().__init__()
        self.numbers = numbers

    def forward(self) -> Any:
        return self.numbers


def make_plan(given: Method, verify: Any, device: Device, runtime: Release) -> Plan:
    """Return what is to be done. `given` holds `lower`'s own arguments, with the model as its module."""
    if isinstance(verify, Verify) and verify.reproducers:
        # The path is made absolute before any of the user's code runs, since that may change folder.
        verify = replace(verify, reproducers=files.make_absolute(verify.reproducers))
    model: Any = given.module
    if not isinstance(model, Lowerable):
        return Plan(given, verify)
    backends = resolve(given.backends, as_plugin, device, runtime)
    if not all(backend.info.takes_sizes_from_data for backend in backends):
        model = model.without_sizes_from_data()
    enumerated = {names: rows for backend in backends for names, rows in backend.enumerated_sizes().items()}
    if enumerated or any(backend.info.has_fixed_shapes for backend in backends):
        model = model.with_fixed_shapes(enumerated)
    if backends and backends[0].needs_int8:
        model = model.without_float()
    return model.plan(given, verify)


def read_requests(defaults: Method, device: Device, runtime: Release) -> list[Request]:
    """Return a request for each method of `Plan.arguments`."""
    model: Any = defaults.module
    if isinstance(model, Mapping) and (not model or not all(isinstance(name, str) and name for name in model)):
        raise LowerkitError("give methods as {name: lowerkit.Method(module, inputs)}, with at least one")
    if isinstance(model, Mapping) and all(map(_is_numbers, model.values())):
        raise LowerkitError(
            "every method is given as a number, but a program needs at least one lowerkit.Method(module, inputs)"
        )
    methods = model if isinstance(model, Mapping) else {"forward": model}
    if isinstance(defaults.calibration, Iterator) and len(methods) > 1:  # Each method must be able to read it.
        defaults = replace(defaults, calibration=list(read_items(defaults.calibration, "the calibration data")))
    # These are loaded only if some method needs them, and then once for all such methods.
    default_backends = cache(lambda: resolve(defaults.backends, as_plugin, device, runtime))

    requests = []
    for name, given in methods.items():
        if isinstance(model, Mapping) and _is_numbers(given):
            requests.append(Request(name, _Constant(given).eval(), (), {}))
            continue
        method = given if isinstance(given, Method) else Method(given)
        backends = (
            default_backends() if method.backends is None else resolve(method.backends, as_plugin, device, runtime)
        )
        overrides = {key: value for key, value in vars(method).items() if value is not None or key == "module"}
        requests.append(_read_method(name, replace(defaults, **overrides), backends))
    return [replace(request, runtime=runtime) for request in requests]


def add_decompositions(requests: Sequence[Request], given: Any) -> list[Request]:
    """Return the requests with the user's `decompositions`, by overload."""
    if not isinstance(given, Mapping | None):
        raise LowerkitError(f"decompositions must be a mapping from ops to functions, not {type(given).__name__}")
    by_overload: dict[Any, Any] = {}
    for op, function in (given or {}).items():
        if not (overloads := as_overloads(op)):
            raise LowerkitError(f"decompositions has the key {op!r}, which is not an op such as torch.ops.aten.digamma")
        if not callable(function):
            raise LowerkitError(f"decompositions has {function!r} for {op}, which is not a function")
        by_overload.update(dict.fromkeys(overloads, function))
    return [replace(request, decompositions=by_overload) for request in requests]


def read_verify(verify: Any, methods: Sequence[str]) -> tuple[Verify | None, dict[str, list[Any]]]:
    """Return the settings, which are None for verify=False, and the user's further calls by method."""
    if isinstance(verify, bool):
        return (Verify() if verify else None), {}
    if not isinstance(verify, Verify):
        raise LowerkitError(f"verify must be True, False or a lowerkit.Verify, not {verify!r}")
    if isinstance(verify.inputs, Mapping) and set(verify.inputs) <= set(methods):
        return verify, {name: list(read_items(calls, "Verify.inputs")) for name, calls in verify.inputs.items()}
    if not isinstance(verify.inputs, Mapping | torch.Tensor):
        calls = list(read_items(verify.inputs, "Verify.inputs"))
        if not calls or len(methods) == 1:
            return verify, {methods[0]: calls}
    raise LowerkitError(
        f"Verify(inputs=...) takes a list of calls, or a mapping from method names ({', '.join(methods)}) to lists"
    )


def _is_numbers(given: Any) -> bool:
    leaves = pytree.tree_leaves(given)
    return bool(leaves) and all(isinstance(leaf, int | float) for leaf in leaves)


def _read_method(name: str, method: Method, backends: tuple[Backend, ...]) -> Request:
    model, inputs, shapes = method.module, method.inputs, method.dynamic_shapes
    quantize = read_quantize(method.quantize)
    if isinstance(model, ExportedProgram):
        if shapes is not None:
            raise LowerkitError("an ExportedProgram has its shapes already: give dynamic_shapes to torch.export.export")
        args, kwargs = model.example_inputs if inputs is None and model.example_inputs else as_call(inputs)
    elif isinstance(model, nn.Module):
        _require_no_trainer(model)
        model = ScriptedModel(model) if isinstance(model, torch.jit.ScriptModule) else ConvertedGraph.around(model)
        args, kwargs = as_call(inputs)
        _check_fits(model, args, kwargs)
        if hasattr(shapes, "dynamic_shapes"):  # A ShapesCollection knows the tensors by identity, so it is read now.
            with blamed_on("dynamic_shapes"):
                shapes = shapes.dynamic_shapes(model, *with_plain_dicts((args, kwargs)))
    else:
        raise LowerkitError(f"the model must be a torch.nn.Module or an ExportedProgram, not {type(model).__name__}")
    args, kwargs = _copy_inputs((args, kwargs))
    return Request(name, model, args, kwargs, backends, shapes, quantize, method.calibration)


def _require_no_trainer(model: nn.Module) -> None:
    """Refuse an ultralytics `YOLO` or its like. It is a module, but a call reads images, and `train` trains."""
    for name, module in model.named_modules():
        if any((kind.__module__, kind.__name__) == _ULTRALYTICS_MODEL for kind in type(module).__mro__):
            raise LowerkitError(
                f"{name or 'the model'} is ultralytics' {type(module).__name__}, which trains, predicts and draws in "
                "Python. For a program from a photo to its results, pass lowerkit.as_task(yolo). For only the network, "
                "pass yolo.model, as in lower(yolo.model, torch.rand(1, 3, 640, 640))."
            )


def _check_fits(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    try:
        inspect.signature(model.forward).bind(*args, **kwargs)
    except TypeError as error:
        raise LowerkitError(
            f"the example inputs do not fit {type(model).__name__}.forward: {error}. Each item of a tuple "
            "or list is one argument, so a model that takes one list needs inputs=([...],)"
        ) from error
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.device.type != "cpu":
            raise LowerkitError(f"{name} is on the {tensor.device.type} device: lower a model that is on the CPU")


def _copy_inputs(inputs: Any) -> Any:
    """Return tensors that nothing else refers to, in a layout that the runtime takes, in containers of pytree's."""

    def copy(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor | np.ndarray):
            return leaf
        tensor = as_tensor(leaf, "an example input")
        nhwc = tensor.is_contiguous(memory_format=torch.channels_last) and not tensor.is_contiguous()
        return tensor.clone(memory_format=torch.channels_last if nhwc else torch.contiguous_format)

    return pytree.tree_map(copy, with_stand_ins(inputs))
