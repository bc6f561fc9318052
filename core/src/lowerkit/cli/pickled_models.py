"""Loads a whole model that `torch.save` has pickled, such as the best.pt of ultralytics, if the user allows that."""

import os
import shutil
import tempfile
import zipfile
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import nn

from lowerkit import files
from lowerkit.errors import LowerkitError, summary

SUFFIXES = (".pt", ".pth")
_OTHERWISE = "Build the model in FILE.py:FUNCTION, and return lowerkit.as_task(model, ...)"


def load_pickled_model(path: Path, *, allows_pickle: bool) -> nn.Module:
    packages = _list_packages(path)
    if not packages:
        raise LowerkitError(f"{path} holds only weights, and no model. {_OTHERWISE}")
    if not allows_pickle:
        raise LowerkitError(
            f"{path} holds pickled objects other than tensors, and loading them can run any code. If you trust the "
            "file, pass --allow-pickle"
        )
    if missing := sorted(package for package in packages if package != "__main__" and not find_spec(package)):
        raise LowerkitError(f"{path} needs code that is not installed: {', '.join(missing)}")
    try:
        model = _load_yolo(path) if "ultralytics" in packages else torch.load(path, "cpu", weights_only=False)
    except Exception as error:
        raise LowerkitError(f"cannot load {path}: {summary(error)}") from error
    if not isinstance(model, nn.Module):
        raise LowerkitError(f"{path} holds a {type(model).__name__}, and not a model. {_OTHERWISE}")
    return model


def _list_packages(path: Path) -> set[str]:
    """Return the packages whose code the pickle names, apart from that of tensors. This unpickles nothing."""
    if not zipfile.is_zipfile(path):
        raise LowerkitError(f"{path} is {'truncated, or not from torch.save' if files.read(path) else 'empty'}")
    try:
        return {name.partition(".")[0] for name in torch.serialization.get_unsafe_globals_in_checkpoint(path)}
    except Exception as error:
        raise LowerkitError(f"{path} is not a model from torch.save: {summary(error)}") from error


def _load_yolo(path: Path) -> nn.Module:
    # Otherwise ultralytics would reach for the network, and install what it lacks.
    os.environ.setdefault("YOLO_OFFLINE", "true")
    os.environ.setdefault("YOLO_AUTOINSTALL", "false")
    # It also reads a meaning into a file's name, and for some names downloads another file.
    with tempfile.TemporaryDirectory(prefix="lowerkit-") as folder:
        model = import_module("ultralytics").YOLO(shutil.copy(path, Path(folder, "model.pt")))
    model.model_name = path.name
    return model
