"""Estimates the memory, disk and time that lowering a large model takes, and refuses one that cannot fit.

The estimates come from the numbers of weights and of buffers alone, so they are ready before the model is exported.
"""

import math
import shutil
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import nn

from lowerkit.errors import LowerkitError
from lowerkit.files import scratch
from lowerkit.ir.weights import memory
from lowerkit.logs import announce
from lowerkit.protocols import Lowerable, Scripted
from lowerkit.settings import AUTO, BEST, FP16, INT4, INT8, INT8_DYNAMIC, W8A16, Method, Quantize, read_quantize
from lowerkit.upstream.pytorch import multiply_by_transpose

# A model with fewer bytes of weights and buffers than this, in float32, fits any machine that can import torch.
_SMALLEST_BYTES = 10**9
# A weight takes about this number of bytes in the program. With 4 bits, its scales and the tables add to the half byte.
_BYTES_IN_PROGRAM = {INT4: 0.62, AUTO: 0.62, INT8: 1.0, W8A16: 1.0, INT8_DYNAMIC: 1.0, FP16: 2.0}
# The compiler's own objects, the worker process and the activations of a call take this number of bytes.
_BYTES_BESIDE = 0.8e9
# GPTQ's Hessians and their factors take this number of bytes.
_BYTES_FOR_GPTQ = 2.0e9
# Verifying holds this number of further copies of the state: in PyTorch, and in each method that has its own.
_COPIES_OF_STATE = 3
# A language model reads each token of its script this number of times: in the model, its graphs and the program.
_PASSES_TO_VERIFY = 8
# Calibrating it takes as long as reading this number of tokens.
_TOKENS_TO_CALIBRATE = 60_000
# Its calls with single tokens, which only read the weights, take as long as reading this number.
_TOKENS_BESIDE = 20_000
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True)
class Needs:
    """What a lowering takes, beyond what the model holds already."""

    memory_bytes: float = 0
    disk_bytes: float = 0
    # This is the arithmetic of a language model. That of other models is not known before they are exported.
    flops: float = 0


def require_resources(given: Method, *, is_verifying: bool) -> None:
    """Tell the user what a lowering will take if that is much, and refuse it if the machine lacks that.

    `given` holds `lower`'s own arguments, with the model as its module.
    """
    if not (needs := estimate_needs(_list_methods(given), is_verifying=is_verifying)):
        return
    folder = scratch.locate()
    if needs.disk_bytes > (free := shutil.disk_usage(folder).free):
        raise LowerkitError(
            f"lowering this model takes about {_in_gb(needs.disk_bytes)} of disk in {folder}, where {_in_gb(free)} are "
            "free. Make room there, or quantize it to fewer bits"
        )
    if needs.memory_bytes > (room := _measure_memory() - _measure_own_memory()):
        raise LowerkitError(
            f"lowering this model takes about {_in_gb(needs.memory_bytes)} more memory, and this machine has at most "
            f"{_in_gb(room)}. Quantize it to fewer bits, or give a language model a smaller max_length"
        )
    message = f"Lowering takes about {_in_gb(needs.memory_bytes)} more memory and {_in_gb(needs.disk_bytes)} of disk"
    if needs.flops:
        message += f", and roughly {math.ceil(needs.flops / _measure_flops() / 60)} min"
    if needs.memory_bytes > (available := psutil.virtual_memory().available):
        message += f". Only {_in_gb(available)} of memory are free, so close other programs or the machine will swap"
    announce(f"{message}.")


def estimate_needs(methods: Sequence[Method], *, is_verifying: bool) -> Needs | None:
    """Return the estimate, or None for a small model. A tensor that several methods share counts once."""
    program_bytes = integer_bytes = state_bytes = float_bytes = flops = 0.0
    uses_gptq = False
    seen: set[object] = set()

    def list_new(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        new = {memory(x): x for x in tensors if _has_memory(x) and memory(x) not in seen}
        seen.update(new)
        return list(new.values())

    for method in methods:
        if not isinstance(model := method.module, nn.Module):
            continue
        weights, settings = list_new(list(model.parameters())), read_quantize(method.quantize)
        count = sum(weight.numel() for weight in weights)
        float_bytes += 4 * count
        state_bytes += sum(buffer.nbytes for buffer in list_new(list(model.buffers())))
        program_bytes += sum(weight.numel() * _count_bytes(weight, settings) for weight in weights)
        integer_bytes += count if settings and settings.mode != FP16 else 0
        calibrates = bool(settings and settings.rounding == BEST and settings.mode != FP16)
        uses_gptq |= calibrates
        if isinstance(model, Scripted) and model.tokens_in_script:
            tokens = _PASSES_TO_VERIFY * model.tokens_in_script + _TOKENS_BESIDE if is_verifying else 0
            flops += 2 * count * (tokens + (_TOKENS_TO_CALIBRATE if calibrates else 0))
    if float_bytes + state_bytes < _SMALLEST_BYTES:
        return None
    # The runtime makes its own copy of the weights, in the layout of its kernels.
    to_verify = program_bytes + _COPIES_OF_STATE * state_bytes if is_verifying else 0
    to_calibrate = _BYTES_FOR_GPTQ + state_bytes if uses_gptq else 0
    return Needs(_BYTES_BESIDE + max(to_verify, to_calibrate), program_bytes + integer_bytes + state_bytes, flops)


def _list_methods(given: Method) -> list[Method]:
    model: Any = given.module
    if isinstance(model, Lowerable):
        methods = model.list_methods()
    elif isinstance(model, Mapping):
        methods = [one if isinstance(one, Method) else Method(one) for one in model.values()]
    else:
        methods = [given]
    return [replace(method, quantize=given.quantize) if method.quantize is None else method for method in methods]


def _has_memory(tensor: torch.Tensor) -> bool:
    """Export explains why it takes no other tensor."""
    return not nn.parameter.is_lazy(tensor) and tensor.layout == torch.strided and tensor.is_cpu


def _count_bytes(weight: torch.Tensor, settings: Quantize | None) -> float:
    """Return the bytes that each of the weight's elements takes in the program."""
    unquantized = 4 if weight.dtype == torch.bfloat16 else weight.element_size()
    return min(_BYTES_IN_PROGRAM.get(settings.mode, unquantized), unquantized) if settings else unquantized


def _measure_memory() -> int:
    """Return the machine's memory, or the container's limit if that is less."""
    limits = [int(psutil.virtual_memory().total)]
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):  # Without a limit, the file is absent or says "max".
            limits.append(int(Path(path).read_text(encoding="ascii")))
    return min(limits)


def _measure_own_memory() -> int:
    """Return what this process holds, apart from the pages of files where the system tells those apart."""
    held = psutil.Process().memory_info()
    return int(held.rss - held.shared) if psutil.LINUX else 0


def _measure_flops() -> float:
    """Return the arithmetic that this machine does in a second, in the best of a few matrix products."""
    x, weight, seconds = torch.ones(256, 2048), torch.ones(2048, 2048), []
    for _ in range(4):
        start = time.perf_counter()
        multiply_by_transpose(x, weight)
        seconds.append(time.perf_counter() - start)
    return 2 * len(x) * weight.numel() / min(seconds)


def _in_gb(size: float) -> str:
    return f"{max(size, 0) / 1e9:.1f} GB"
