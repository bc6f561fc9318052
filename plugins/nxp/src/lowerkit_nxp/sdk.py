"""Calls the converter in NXP's eIQ Neutron SDK, in a process of its own: on some models it exits or hangs.

The calls are those that ExecuTorch 1.5 makes. They have been tested only against a stand-in.
"""

import importlib.util
import os
import subprocess
import sys
import tempfile
from functools import lru_cache
from pathlib import Path

MISSING = "NXP's SDK is not installed (eiq-neutron-sdk, from NXP's own package index)"


class NotConverted(Exception):
    """The message says why."""


def is_installed() -> bool:
    return importlib.util.find_spec("eiq_neutron_sdk") is not None


@lru_cache(maxsize=16)  # A lowering may compile the same partition several times.
def convert(model: bytes, target: str, seconds: float) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder, "model.tflite"), Path(folder, "converted.tflite")
        source.write_bytes(model)
        paths = os.pathsep.join(str(Path(entry).resolve()) for entry in sys.path if entry)
        try:
            done = subprocess.run(
                [sys.executable, "-P", __file__, source, result, target],
                capture_output=True,
                text=True,
                errors="replace",
                timeout=seconds,
                cwd=folder,
                env={**os.environ, "PYTHONPATH": paths},
            )
        except subprocess.TimeoutExpired:
            raise NotConverted(f"it ran for over {seconds:g} s (the option sdk_seconds)") from None
        if done.returncode or not result.exists():
            last_words = " ".join((done.stderr or done.stdout).split())[-300:]
            raise NotConverted(f"it ended with status {done.returncode}: {last_words}")
        return result.read_bytes()


def _main(source: str, result: str, target: str) -> None:
    from eiq_neutron_sdk import neutron_converter

    context = neutron_converter.CompilationContext()
    context.targetOpts = neutron_converter.getNeutronTarget(target)
    context.compilationOpts.minNumOpsPerGraph = 1
    context.compilationOpts.excludeGraphPasses = "HoistSliceAboveTranspose,MergeTranspose"
    Path(result).write_bytes(bytes(neutron_converter.convertModel(list(Path(source).read_bytes()), context)))


if __name__ == "__main__":
    _main(*sys.argv[1:])
