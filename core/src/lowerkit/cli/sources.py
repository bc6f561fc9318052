"""Loads the model from a SOURCE of `lowerkit lower` that is a file."""

import pickle
import re
import sys
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from lowerkit import files
from lowerkit.cli import pickled_models
from lowerkit.cli.examples import sort_keywords
from lowerkit.errors import LowerkitError, summary
from lowerkit.ir import provenance
from lowerkit.settings import Method
from lowerkit.upstream.archives import load_without_pickled_code

# A name with such a suffix is a file that is missing, and is not looked for on the hub.
_MODEL_FILES = (".pt", ".pth", ".pte", ".bin", ".onnx", ".safetensors", ".npz")
_FUNCTION = re.compile(r"(.+\.py)(?::(\w*))?", re.IGNORECASE)


@dataclass(frozen=True)
class Source:
    """A model with its example inputs and dynamic shapes, in the forms that `lower` takes."""

    model: Any
    inputs: Any = None
    dynamic_shapes: Any = None


def load_for_task(source: str, *, allows_pickle: bool) -> Any:
    """Return the model that a function builds or a pickle holds, or None for a Hugging Face name or folder."""
    path = files.make_absolute(source)
    if path.suffix.lower() in pickled_models.SUFFIXES and not path.is_dir():
        return pickled_models.load_pickled_model(path, allows_pickle=allows_pickle)
    if path.suffix.lower() == ".pt2":
        raise LowerkitError(f"--task takes a Hugging Face name or folder, a .pt or FILE.py:FUNCTION, and not {source}")
    match = _FUNCTION.fullmatch(source)
    return _call_function(files.make_absolute(match[1]), match[2]).model if match else None


def load_file(source: str, *, allows_pickle: bool = False) -> Source | None:
    """Return None if the source names no file, and may be a Hugging Face name or folder."""
    if match := _FUNCTION.fullmatch(source):
        return _call_function(files.make_absolute(match[1]), match[2])
    path = files.make_absolute(source)
    if path.suffix.lower() == ".pt2":
        return _load_archive(path, allows_pickle=allows_pickle)
    if path.is_file() and path.suffix.lower() in pickled_models.SUFFIXES:
        raise LowerkitError(
            f"{path} is not a source without --task. For a model of ultralytics that you trust, add --task auto "
            "--allow-pickle. Build any other in FILE.py:FUNCTION"
        )
    if path.is_file():
        raise LowerkitError(f"{path} is not a source. Give a .pt2, FILE.py:FUNCTION, or a Hugging Face name or folder")
    is_hub_name = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source) and path.suffix.lower() not in _MODEL_FILES
    if not path.is_dir() and not is_hub_name:
        raise LowerkitError(f"cannot read {path}: No such file or directory")
    return None


def _load_archive(path: Path, *, allows_pickle: bool) -> Source:
    if not zipfile.is_zipfile(path):
        fault = "truncated, or not from torch.export.save" if files.read(path) else "empty"
        raise LowerkitError(f"{path} is {fault}")
    try:
        with path.open("rb") as file:
            return Source(torch.export.load(file) if allows_pickle else load_without_pickled_code(file))
    except pickle.UnpicklingError as error:
        if allows_pickle:
            raise LowerkitError(f"{path} holds a damaged pickle: {summary(error)}") from error
        raise LowerkitError(
            f"{path} holds pickled objects other than tensors, and loading them can run any code. If you trust the "
            "file, pass --allow-pickle"
        ) from error
    except Exception as error:
        raise LowerkitError(f"{path} is not a program that this version of torch.export can load") from error


def _call_function(path: Path, name: str | None) -> Source:
    code = files.read(path)
    if not name:
        raise LowerkitError(f"name the function that builds the model, as in {path}:build")
    sys.path.insert(0, str(path.parent))  # `python FILE` would do the same.
    module = ModuleType(path.stem)
    module.__file__ = str(path)
    sys.modules.setdefault(path.stem, module)
    try:
        exec(compile(code, path, "exec"), vars(module))
        function = getattr(module, name, None)
        returned: Any = function() if callable(function) else None
    except (Exception, SystemExit) as error:
        line = provenance.users_line(error)
        where = line if line.startswith(str(path)) else path
        raise LowerkitError(f"{where} raised {summary(error)}") from error
    if not callable(function):
        raise LowerkitError(f"{path} has no function {name!r}")
    has_inputs = isinstance(returned, tuple | list) and len(returned) in (2, 3)
    return _sort_inputs(Source(*returned) if has_inputs else Source(returned))


def _sort_inputs(source: Source) -> Source:
    """Put keyword inputs in the order of each method's signature, since the function may have read them from a file."""
    if isinstance(source.model, nn.Module) and isinstance(source.inputs, Mapping):
        return replace(source, inputs=sort_keywords(source.model, source.inputs, source.dynamic_shapes))
    if isinstance(source.model, Mapping):
        return replace(source, model={name: _sort_method(method, source) for name, method in source.model.items()})
    return source


def _sort_method(given: Any, defaults: Source) -> Any:
    method = given if isinstance(given, Method) else Method(given)
    inputs = defaults.inputs if method.inputs is None else method.inputs
    if not isinstance(method.module, nn.Module) or not isinstance(inputs, Mapping):
        return given
    shapes = method.dynamic_shapes or defaults.dynamic_shapes
    return replace(method, inputs=sort_keywords(method.module, inputs, shapes))
