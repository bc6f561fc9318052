"""Reads a .pte, whoever wrote it. Loading a program needs this, so it imports nothing of any compiler."""

import hashlib
import json
import mmap
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lowerkit.errors import LowerkitError
from lowerkit.runtime import checksums
from lowerkit.runtime.signature.signature import Signature, Slot, dtype_name
from lowerkit.upstream import file_outline, runtime
from lowerkit.upstream.file_outline import DTYPES, EXTERNAL, INLINE, STATE_MEMORY, Pte, is_a, size_in_bytes

# The signatures are named data that no other runtime asks for.
METADATA_KEY = "lowerkit.signatures"
FORMAT_VERSION = 1
# This counts the faults of earlier releases that a file is free of. See `Contents.faults`.
REVISION = 1


@dataclass(frozen=True)
class Contents:
    """A .pte, with what it offers and needs."""

    data: Pte = field(repr=False)
    # This is what to call the file in a message.
    name: str
    signatures: Mapping[str, Signature]
    # For each delegate id, this names the plugin behind it, if the file says.
    delegates: Mapping[str, str | None]
    kernels: frozenset[str]
    # These are the keys of the weights that are in a .ptd, as far as the file says.
    external: frozenset[str]
    # This is the `REVISION` of the lowerkit that wrote it, or None if another tool did.
    revision: int | None
    # If the weights went to a .ptd, this is the `digest` of the file that held them, where that was recorded.
    split_from: str | None
    # For each method that can refuse a call, this says why, by the number of the instruction that then fails.
    checks: Mapping[str, Mapping[int, str]]
    has_checksum: bool
    # These methods are written around the others, which they call. None needs another to be loaded beside it.
    routines: Collection[str] = ()
    # These methods share state, so they must be loaded into the same memory.
    sharers: Collection[str] = ()

    @property
    def main_method(self) -> str:
        """The method that is called if none is named: the only one, or else `forward`."""
        return next(iter(self.signatures)) if len(self.signatures) == 1 else "forward"

    @property
    def sha256(self) -> str:
        """The digest by which its report names it, even if its weights have since gone to a .ptd."""
        return self.split_from or digest(self.data)

    @property
    def faults(self) -> list[str]:
        """A message for each reason to lower the file again.

        Revision 0 was verified only from bytes in memory, which hides it if a delegate reads what the runtime frees.
        """
        if self.revision != 0 or not self.delegates:
            return []
        return [
            f"{self.name} must be lowered again before it ships: an earlier lowerkit wrote it, which did not load it "
            "as Android and Apple builds do. It runs here, but may crash or give wrong results on a phone"
        ]

    def find_failed_check(self, method: str, log: str) -> str | None:
        """Return why the method refused a call, if the runtime's log shows that one of its checks failed."""
        place = runtime.find_failed_instruction(log)
        return None if place is None else self.checks.get(method, {}).get(place)

    def signature(self, method: str) -> Signature:
        if method not in self.signatures:
            methods = list(self.signatures)
            raise LowerkitError(f"the program has no method {method!r}. Call one as runner[name](...): {methods}")
        return self.signatures[method]


def is_ours(key: str) -> bool:
    """Return whether an entry of named data describes the program, and is no weight of a delegate."""
    return key.startswith("lowerkit.")


def digest(data: Pte) -> str:
    """Return the SHA-256 by which a report names its program."""
    return hashlib.sha256(data).hexdigest()


def read(data: Pte, name: str, parsed: tuple[Any, memoryview] | None = None) -> Contents:
    """Return what a .pte offers and needs. `name` is what to call the file in a message.

    `parsed` is the result of `parse`, if the caller has that already.
    """
    try:
        return _read_contents(data, name, *(parsed or parse(data, name)))
    except (ValueError, TypeError, LookupError) as error:
        raise LowerkitError(f"{name} is a damaged or truncated .pte") from error


def read_intact(data: Pte, name: str) -> Contents:
    """Do the same, and refuse a file that has changed since lowerkit wrote it, if it has a checksum to tell that."""
    contents = read(data, name)
    if contents.has_checksum:
        checksums.require_intact(data, file_outline.read_pte_layout(data).file_end, name)
    return contents


def parse(data: Pte, name: str = "the program") -> tuple[Any, memoryview]:
    """Return the flatbuffer in outline, and the bytes behind it."""
    if data[4:6] != b"ET":
        fault = "not an ExecuTorch program (.pte)" if data else "empty, so it is no .pte"
        raise LowerkitError(f"{name} is {fault}")
    try:
        _, start, whole = file_outline.read_pte_layout(data)
        if len(data) < whole:
            raise LowerkitError(f"{name} is truncated: it has {len(data):,} of its {whole:,} bytes")
        runtime.open_program(data)  # It checks the flatbuffer, which the Python reader trusts.
        return file_outline.read_outline(data), memoryview(data)[start:]
    except (RuntimeError, ValueError, TypeError, LookupError) as error:
        raise LowerkitError(f"{name} is a damaged or truncated .pte") from error


def segment_of(program: Any, index: int, behind: memoryview) -> memoryview:
    segment = program.segments[index]
    return behind[segment.offset : segment.offset + segment.size]


def payload_of(program: Any, delegate: Any, behind: memoryview) -> bytes | memoryview:
    if delegate.processed.location == INLINE:
        return bytes(program.backend_delegate_data[delegate.processed.index].data)
    return segment_of(program, delegate.processed.index, behind)


def tensors(program: Any) -> list[Any]:
    return [x.val for plan in program.execution_plan for x in plan.values if is_a(x.val, "Tensor")]


def unwrap_scalar(value: Any) -> Any:
    """Return the content of a value that is no tensor. Each such class of the schema has one field, or none."""
    return next(iter(vars(value).values()), None)


def _read_contents(data: Pte, name: str, program: Any, segments: memoryview) -> Contents:
    plans = program.execution_plan
    signatures = {plan.name: _infer_signature(plan) for plan in plans}
    plugins, revision, split_from, checks, routines = {}, None, None, {}, ()
    extras = filter(None, (tensor.extra_tensor_info for tensor in tensors(program)))
    external = [extra.fully_qualified_name for extra in extras if extra.location == EXTERNAL]
    for entry in program.named_data or ():
        if entry.key == METADATA_KEY:
            stored = json.loads(bytes(segment_of(program, entry.segment_index, segments)))
            if stored["version"] > FORMAT_VERSION:
                raise LowerkitError(f"{name} was written by a newer lowerkit (format {stored['version']}): upgrade")
            signatures = {method: Signature.from_json(one) for method, one in stored["methods"].items()}
            plugins, revision = stored.get("plugins", {}), stored.get("revision", 0)
            external += stored.get("external", [])
            split_from, routines = stored.get("split_from"), stored.get("routines", ())
            for method, messages in stored.get("checks", {}).items():
                checks[method] = {int(place): message for place, message in messages.items()}
    delegates = {delegate.id: plugins.get(delegate.id) for plan in plans for delegate in plan.delegates}
    kernels = frozenset(f"{op.name}.{op.overload}".rstrip(".") for plan in plans for op in plan.operators)
    has_checksum = any(entry.key == checksums.PROGRAM_KEY for entry in program.named_data or ())
    keys, sharers = frozenset(external), _find_sharers([plan for plan in plans if plan.name not in routines])
    return Contents(
        data, name, signatures, delegates, kernels, keys, revision, split_from, checks, has_checksum, routines, sharers
    )


def _find_sharers(plans: Sequence[Any]) -> Collection[str]:
    """Return the methods that keep a tensor at the same place in the memory for state as another method does."""
    places = {plan.name: set(_list_places_of_state(plan)) for plan in plans}
    users = Counter(place for own in places.values() for place in own)
    return {name for name, own in places.items() if any(users[place] > 1 for place in own)}


def _list_places_of_state(plan: Any) -> Iterator[int]:
    for tensor in (value.val for value in plan.values if is_a(value.val, "Tensor")):
        if (place := tensor.allocation_info) and place.memory_id == STATE_MEMORY and size_in_bytes(tensor):
            yield place.memory_offset_low


def _infer_signature(plan: Any) -> Signature:
    """Make a flat signature for a method that lowerkit did not write, which says only what the runtime needs."""
    slots = []
    bounds: dict[str, tuple[int, int]] = {}
    for index, number in enumerate(plan.inputs):
        name, tensor = f"input{index}", plan.values[number].val
        if not is_a(tensor, "Tensor"):
            slots.append(Slot(name, value=unwrap_scalar(tensor), unchecked=True))
            continue
        limits = {f"{name}_dim{axis}": (0, size) for axis, size in enumerate(tensor.sizes) if tensor.shape_dynamism}
        dtype = dtype_name(DTYPES[tensor.scalar_type])
        shape = list(limits) if limits else tensor.sizes
        slots.append(Slot(name, dtype, shape, channels_last=list(tensor.dim_order) == [0, 2, 3, 1]))
        bounds |= limits
    outputs = None if len(plan.outputs) == 1 else {"kind": "tuple", "children": [None] * len(plan.outputs)}
    names = [slot.name for slot in slots]
    return Signature(dict.fromkeys(names), names, slots, outputs, bounds, stateful=True)


def check_weights(path: Path, keys: Collection[str]) -> None:
    """Refuse a file that is not a whole, intact .ptd with these keys. The runtime would fail with only a number."""
    try:
        with path.open("rb") as file:
            start = file.read(file_outline.HEADER_BYTES)
            if not (layout := file_outline.read_ptd_layout(start)):
                raise LowerkitError(f"{path} is not a file of weights (.ptd)")
            if path.stat().st_size < layout.file_end:
                raise LowerkitError(f"{path} is truncated")
            table = start + file.read(layout.flatbuffer_end)
            if checksums.WEIGHTS_KEY.encode() in table:
                with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
                    checksums.require_intact(mapped, layout.file_end, str(path))
    except OSError as error:
        raise LowerkitError(f"cannot read {path}: {error.strerror}") from error
    if any(key.encode() not in table for key in keys):
        raise LowerkitError(f"{path} holds the weights of another program")
