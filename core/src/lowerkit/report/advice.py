"""Says what can be done about an op that fell back, from the kinds of its declines. docs/fallbacks.md says more."""

from collections.abc import Mapping
from typing import Any

from lowerkit.report.reading import PORTABLE

_DEFAULT_KIND = "limit"
# Where several backends declined an op, the advice is for the kind that comes first here.
_ADVICE = {
    "demoted": 'Send the authors of {backend} the file that Verify(reproducers="folder") saves',
    "bug": "Report it to the authors of {backend}, with the traceback that the logger lowerkit has",
    "skipped": "You asked for this. Narrow the skip pattern if it takes in too much",
    "option": "Set the option of {backend} that the reason names",
    "size_from_data": "Use a mask of fixed size with torch.where, and select rows at the very end",
    "not_quantized": "Let int8 cover this op{or_elsewhere}",
    "dynamic_size": "Make that dim fixed, or lower one method for each size",
    "dtype": "Compute this step in a dtype that {backend} has, such as float32, if its values allow",
    "not_constant": "Make that operand a weight that no input changes{or_elsewhere}",
    "quantization": "Quantize this op in another way, or calibrate it on more typical data{or_elsewhere}",
    "partition": "Cut the partition in two, by keeping an op in its middle off {backend} with skip",
    _DEFAULT_KIND: "Change what the reason names, if the model allows{or_elsewhere}",
    "missing_op": "Write {op} with ops that {backend} has{or_elsewhere}",
    "conversion": (
        "It converts between float and int8. Act on the op beside it that runs in float, or at an input or output "
        "leave the conversion to the caller with Quantize(int8_inputs=True, int8_outputs=True)"
    ),
    "neighbour": "Act on the op beside it that {backend} does not run",
    "no_gain": "Nothing can be gained here",
}
# These kinds matter however cheap the op is.
_FAULTS = ("demoted", "bug")


def advise(op: Mapping[str, Any], name: str) -> str:
    """Return the next step for an op of the report, which is or is part of the user's op `name`."""
    if not (kinds := _read_kinds(op)):
        return 'Give lower a backend, such as backends=["xnnpack"].'
    # Of backends with the same kind, the last is likely to be the most general one.
    backend = min(reversed(kinds), key=lambda backend: list(_ADVICE).index(kinds[backend]))
    or_elsewhere = ", or list another backend that takes it" if op["backend"] == PORTABLE else ""
    return _ADVICE[kinds[backend]].format(op=name, backend=backend, or_elsewhere=or_elsewhere) + "."


def is_backends_fault(op: Mapping[str, Any]) -> bool:
    return any(kind in _FAULTS for kind in _read_kinds(op).values())


def _read_kinds(op: Mapping[str, Any]) -> dict[str, str]:
    """Return the kind of each backend's decline. One that is not known counts as the default."""
    kinds = op["kinds"]
    return {backend: kinds[backend] if kinds.get(backend) in _ADVICE else _DEFAULT_KIND for backend in op["reasons"]}
