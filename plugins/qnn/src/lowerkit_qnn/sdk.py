"""Finds and loads Qualcomm's libraries. They are proprietary, so they are never copied or downloaded."""

import ctypes
import os
import platform
from importlib.util import find_spec
from pathlib import Path

from lowerkit import LowerkitError

# The first is both the compiler and the emulator.
_LIBRARIES = ("libQnnHtp.so", "libQnnSystem.so")


def find_libraries() -> list[Path]:
    """Return those of the user's own SDK if QNN_SDK_ROOT names one, and otherwise those of Qualcomm's package."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise LowerkitError(
            f"Qualcomm's compiler and emulator need Linux on x86-64, which may be WSL, and this host is "
            f"{platform.system()} on {platform.machine()}"
        )
    if root := os.environ.get("QNN_SDK_ROOT"):
        folder, advice = Path(root, "lib/x86_64-linux-clang"), "Correct QNN_SDK_ROOT, or unset it"
    elif (package := find_spec("onnxruntime_qnn")) and package.origin:
        folder, advice = Path(package.origin).parent, "Install onnxruntime-qnn again"
    else:
        raise LowerkitError(
            "QNN needs Qualcomm's libraries, which have a proprietary licence. Install them with: pip install "
            '"lowerkit-qnn[sdk]", or set QNN_SDK_ROOT to the folder of your own SDK'
        )
    paths = [folder / name for name in _LIBRARIES]
    for path in paths:
        if not path.is_file():
            raise LowerkitError(f"QNN needs {path}, which does not exist. {advice}")
    return paths


def load_libraries() -> None:
    """Load them into this process, where ExecuTorch's delegate then finds them by their names."""
    for path in find_libraries():
        try:
            ctypes.CDLL(str(path))
        except OSError as error:
            raise LowerkitError(f"Qualcomm's library does not load: {error}") from error
