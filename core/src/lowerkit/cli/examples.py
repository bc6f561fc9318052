"""Makes the example inputs, dynamic shapes and calibration data of `lowerkit lower` from its files and flags.

On a device a program takes its inputs by position. So they are put in the order of `forward`'s signature, and never
in that of a file, which may differ each time that it is read.
"""

import inspect
import re
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from inspect import Parameter
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.export import Dim, ExportedProgram, ShapesCollection

from lowerkit.cli import arrays
from lowerkit.errors import LowerkitError
from lowerkit.settings import as_call


def make_example(model: Any, given: Mapping[str, torch.Tensor], path: Path) -> Any:
    """Return the arrays of an --inputs file as the model's arguments."""
    if isinstance(model, ExportedProgram) and model.example_inputs:
        stored = name_inputs(model, None)
        tensors = arrays.match(given, list(stored), path)
        return {name: arrays.as_dtype(x, stored[name].dtype) for name, x in zip(stored, tensors, strict=True)}
    dtype = _find_float_dtype(model)
    given = {name: arrays.as_dtype(x, dtype) for name, x in given.items()}
    parameters = _list_parameters(model)
    spelled = {name: arrays.find_name(name, parameters) for name in given}
    if all(spelled.values()) or _takes_further_keywords(model, given):
        keywords = {spelled[name] or name: x for name, x in given.items()}
        if len(keywords) < len(given):
            raise LowerkitError(f"{path} holds two arrays for one input: {', '.join(given)}")
        if not _has_parameter(model, Parameter.POSITIONAL_ONLY):
            return sort_keywords(model, keywords)
    return arrays.match(given, parameters[: len(given)] or list(given), path)


def sort_keywords(model: Any, keywords: Mapping[str, Any], dynamic_shapes: Any = None) -> dict[str, Any]:
    """Put keyword inputs in the order of the model's signature. Those that go to `**kwargs` follow, by name."""
    in_signature = [name for name in _list_parameters(model) if name in keywords]
    others = [name for name in keywords if name not in in_signature]
    if not isinstance(dynamic_shapes, tuple | list):  # Shapes that go by position rely on the order that was given.
        others = arrays.sort_names(others)
    return {name: keywords[name] for name in (*in_signature, *others)}


def name_inputs(model: Any, inputs: Any) -> dict[str, Any]:
    """Return each example input under the name of its parameter."""
    if isinstance(model, ExportedProgram) and inputs is None and model.example_inputs:
        args, kwargs = model.example_inputs
    else:
        args, kwargs = as_call(inputs)
    return dict(zip(_list_parameters(model), args, strict=False)) | kwargs


def read_dynamic_shapes(named: Mapping[str, Any], flags: Sequence[str]) -> ShapesCollection:
    """Read the --dynamic flags. Each makes one dim, which the inputs that it names share."""
    dims_by_input: dict[str, dict[int, Any]] = {}
    for flag in flags:
        match = re.fullmatch(r"(.+):(-?\d+)=(?:(\d+)\.\.)?(\d+)", flag.replace(" ", ""))
        if not match:
            raise LowerkitError(f"--dynamic takes INPUTS:AXIS=[MIN..]MAX, such as 'x:0=8', not {flag!r}")
        patterns, axis, low, high = match[1].lower().split(","), int(match[2]), int(match[3] or 1), int(match[4])
        names = [name for name in named if any(fnmatchcase(name.lower(), pattern) for pattern in patterns)]
        ranks = [named[name].dim() if isinstance(named[name], torch.Tensor) else 0 for name in names]
        if not names or not -min(ranks) <= axis < min(ranks):
            raise LowerkitError(f"--dynamic {flag} names no axis of the inputs, which are {', '.join(named)}")
        if not 1 <= low < high:
            raise LowerkitError(f"--dynamic {flag} needs 1 <= MIN < MAX")
        dim = Dim(f"{names[0]}_dim{axis % ranks[0]}", min=low, max=high)
        for name, rank in zip(names, ranks, strict=True):
            dims_by_input.setdefault(name, {})[axis % rank] = dim
    shapes = ShapesCollection()
    for name, dims in dims_by_input.items():
        shapes[named[name]] = dims
    return shapes


def split_batches(named: Mapping[str, Any], samples: Mapping[str, torch.Tensor], path: Path) -> list[dict[str, Any]]:
    """Cut the arrays of a --calibration file into calls like the example."""
    names = [name for name, example in named.items() if isinstance(example, torch.Tensor)]
    matched = arrays.match(samples, names, path)
    columns = [_split_array(array, named[name]) for name, array in zip(names, matched, strict=True)]
    counts = [len(column) for column in columns]
    if len(set(counts)) > 1:
        raise LowerkitError(f"the arrays in {path} hold different numbers of batches: {counts}")
    return [{**named, **dict(zip(names, row, strict=True))} for row in zip(*columns, strict=True)]


def _split_array(array: torch.Tensor, example: torch.Tensor) -> Sequence[torch.Tensor]:
    """Split an array that has one more dim than the example, or that holds several batches end to end."""
    array = arrays.as_dtype(torch.atleast_1d(array), example.dtype)
    if array.dim() > example.dim():
        return array.unbind()
    # The last batch overlaps the one before it, so that no row at the end is left out.
    return [*array.split(len(example))[:-1], array[-len(example) :]]


def _takes_further_keywords(model: Any, given: Collection[str]) -> bool:
    """Return whether the arrays that name no parameter are meant for `**kwargs`, and are not misspelt or numbered."""
    names_every_parameter = all(arrays.find_name(name, given) for name in _list_parameters(model))
    return _has_parameter(model, Parameter.VAR_KEYWORD) and names_every_parameter and "arr_0" not in given


def _list_parameters(model: Any) -> list[str]:
    """Return the names of the model's parameters, without `*args` and `**kwargs`."""
    if isinstance(model, ExportedProgram):
        return [str(name) for name in model.graph_signature.user_inputs]
    starred = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
    return [parameter.name for parameter in _read_signature(model) if parameter.kind not in starred]


def _has_parameter(model: Any, kind: object) -> bool:
    return any(parameter.kind == kind for parameter in _read_signature(model))


def _read_signature(model: Any) -> list[Parameter]:
    return list(inspect.signature(model.forward).parameters.values()) if isinstance(model, nn.Module) else []


def _find_float_dtype(model: Any) -> torch.dtype:
    weights = model.parameters() if isinstance(model, nn.Module) else ()
    return next((weight.dtype for weight in weights if weight.is_floating_point()), torch.float32)
