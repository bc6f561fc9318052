"""`lowerkit run` and `lowerkit bench`."""

import json
import math
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from lowerkit import files
from lowerkit.cli import arrays
from lowerkit.errors import LowerkitError, LowerkitWarning
from lowerkit.report import Report
from lowerkit.report.reading import count_flops
from lowerkit.runtime import reading
from lowerkit.runtime.runner import load
from lowerkit.runtime.signature import formulas, structure
from lowerkit.runtime.signature.signature import Signature, Slot, dtype_name
from lowerkit.tasks.stored import read_task

if TYPE_CHECKING:
    from lowerkit.devices.profile import Profile
    from lowerkit.program import Program

_VALUES_SHOWN = 6


class MethodCall:
    """This holds a loaded program, one of its methods, and the flat inputs for that."""

    def __init__(
        self,
        program: Path,
        method: str | None,
        inputs: Path | None,
        sizes: Sequence[str],
        weights: Path | None,
        threads: int | None,
    ) -> None:
        self._program, self._threads = program, threads
        self._runner = load(program, threads, weights=weights)
        methods = self._runner.methods
        self._method = method or ("forward" if "forward" in methods else methods[0])
        self._signature = self._runner.contents.signature(self._method)
        self._is_made_up = inputs is None
        self._leaves = _read_inputs(self._signature, inputs) if inputs else _make_up_inputs(self._signature, sizes)

    def run(self, output: Path | None) -> tuple[dict[str, Any], str]:
        """Make the call, and return what it gave as JSON and as text."""
        results = self._runner.call_flat(self._method, self._leaves)[len(self._signature.written) :]
        names = structure.leaf_names(self._signature.outputs, "output")
        tensors = {
            name: torch.as_tensor(x) for name, x in zip(names, results, strict=True) if not isinstance(x, str | None)
        }
        if output:
            arrays.write(output, tensors)
        rows = [
            {"name": name, "dtype": dtype_name(x.dtype), "shape": list(x.shape), "first": _list_first_values(x)}
            for name, x in tensors.items()
        ]
        simulated = bool(self._runner.loadable.simulators or self._runner.loadable.emulated)
        headline = f"Ran {self._method}"
        if self._is_made_up:
            headline += " on made-up inputs"
        if simulated:
            headline += ", with a simulated delegate"
        facts = {"method": self._method, "simulated": simulated, "outputs": rows}
        return facts, "\n".join([headline, *map(_format_output, rows)])

    def profile(self, report: Path | None, device: str | None, html: Path | None) -> "Profile":
        from lowerkit.devices.profile import take_profile  # `run` does without the devices.

        facts = self._read_report(report) if report else None
        profile = take_profile(self._runner, self._method, self._leaves, facts, device, self._threads)
        if facts and html:
            Report({**facts, "file": self._program.name}).with_profile(profile).to_html(html)
        return profile

    def _read_report(self, path: Path) -> dict[str, Any]:
        data = files.read(path)
        try:
            report = Report(json.loads(data))
            str(report)  # Printing reads nearly every field.
            facts = report.to_dict()
            is_ours = _is_report_of(facts, self._runner.contents)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise LowerkitError(f"{path} is not a report of lowerkit in JSON") from error
        except LowerkitError as error:
            raise LowerkitError(f"{path}: {error}") from error
        if not is_ours:
            raise LowerkitError(f"{path} is not the report of {self._program}, but of another program")
        return facts


def add_profiles(program: "Program", device: str | None) -> Report:
    """Return the report with a profile of each method, on made-up inputs of the example's size."""
    from lowerkit.devices.profile import take_profile

    report, facts = program.report, program.report.to_dict()
    for method in count_flops(facts):
        try:
            runner = program._load()
            leaves = _make_up_inputs(runner.contents.signature(method), ())
            report = report.with_profile(take_profile(runner, method, leaves, facts, device))
        except LowerkitError as error:  # The program is worth saving all the same.
            warnings.warn(f"{method} was not profiled: {error}", LowerkitWarning, stacklevel=1)
    return report


def has_task(program: Path) -> bool:
    return read_task(files.read(program), str(program)) is not None


def _is_report_of(facts: Mapping[str, Any], contents: reading.Contents) -> bool:
    if facts["sha256"]:
        return facts["sha256"] == contents.sha256
    # The first release recorded no digest, so its reports are held to what else they say of the file.
    reported = {
        name: [(value["name"], value["shape"]) for value in method["inputs"]]
        for name, method in facts["methods"].items()
    }
    stored = {
        name: [(slot.name, list(slot.shape)) for slot in signature.inputs if slot.reaches_runtime]
        for name, signature in contents.signatures.items()
    }
    return reported == stored and (bool(contents.external) or facts["size_bytes"] == len(contents.data))


def _read_inputs(signature: Signature, path: Path) -> list[Any]:
    """Return the flat inputs. The file need not hold those whose value the program fixes."""
    names = [slot.name for slot in signature.inputs if slot.dtype or slot.unchecked]
    given = iter(arrays.match(arrays.read(path, names), names, path))
    leaves: list[Any] = []
    for slot in signature.inputs:
        if slot.dtype:
            leaves.append(arrays.as_dtype(next(given), getattr(torch, slot.dtype)))
        elif slot.unchecked:
            leaves.append(next(given).item())
        else:
            leaves.append(slot.value)
    return leaves


def _make_up_inputs(signature: Signature, size_flags: Sequence[str]) -> list[Any]:
    sizes = _read_sizes(signature, size_flags)
    return [_make_up_input(slot, sizes) for slot in signature.inputs]


def _read_sizes(signature: Signature, flags: Sequence[str]) -> dict[str, int]:
    """Return the size of each dynamic dim: that of its --size flag, or else the example's, or else its largest."""
    sizes = {name: signature.example.get(name, high) for name, (_, high) in signature.bounds.items()}
    for flag in flags:
        match = re.fullmatch(r"(\w+)\s*=\s*(\d+)", flag.strip())
        if not match or match[1] not in sizes:
            raise LowerkitError(f"--size takes DIM=N, not {flag!r}. The dynamic dims: {', '.join(sizes) or 'none'}")
        name, size = match[1], int(match[2])
        low, high = signature.bounds[name]
        if not low <= size <= high:
            raise LowerkitError(f"--size {flag}, but the program was lowered for {low} <= {name} <= {high}")
        sizes[name] = size
    return sizes


def _make_up_input(slot: Slot, sizes: Mapping[str, int]) -> Any:
    if slot.number:
        return formulas.evaluate(slot.number, sizes)
    if not slot.dtype:
        return slot.value
    shape = [formulas.evaluate(size, sizes) for size in slot.shape]
    dtype = getattr(torch, slot.dtype)
    if dtype.is_floating_point:
        # Values from 0 to 1 pass most of the checks that models make.
        return torch.rand(shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    if "position" in slot.name and shape:  # A cache refuses a call that skips a position.
        return torch.arange(shape[-1]).expand(shape).to(dtype)
    return torch.ones(shape, dtype=dtype)  # Ones are valid as token ids, masks and lengths.


def _list_first_values(x: torch.Tensor) -> list[Any]:
    """Return the values that are shown. JSON has no NaN, infinity or complex numbers, so those are text."""
    values = x.flatten()[:_VALUES_SHOWN].tolist()
    return [str(value) if isinstance(value, complex) or not math.isfinite(value) else value for value in values]


def _format_output(row: Mapping[str, Any]) -> str:
    values = [f"{x:.6g}" if isinstance(x, float) else str(x) for x in row["first"]]
    if math.prod(row["shape"]) > _VALUES_SHOWN:
        values.append("...")
    return f"{row['name']}: {row['dtype']}{row['shape']} {' '.join(values)}"
