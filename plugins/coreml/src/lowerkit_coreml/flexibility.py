"""Which shapes the inputs of a model with dynamic dims may have: a list of them, or a range for each size."""

from dataclasses import dataclass
from typing import Any

import coremltools as ct
from torch.fx import Node

from lowerkit import LowerkitError
from lowerkit.plugin import Partition, Size, example, largest_shape, list_partition_sizes, tensor_types
from lowerkit_coreml.options import CoreMLOptions

MOST_SHAPES = 128
# The version of iOS from which more than one input may have enumerated shapes.
SEVERAL_INPUTS = 18


@dataclass(frozen=True)
class Enumeration:
    """The shapes that a partition takes. Core ML ties the nth shape of each input to the nth of the others."""

    # The places of the dynamic inputs among the partition's inputs.
    inputs: tuple[int, ...]
    # Each row has a shape for each of those inputs. The first row is the default.
    rows: tuple[tuple[tuple[int, ...], ...], ...]


def enumerate_shapes(partition: Partition, options: CoreMLOptions) -> Enumeration | None:
    """List the partition's shapes. It has no list if it is static, or if the options leave one of its dims open."""
    combinations = list_partition_sizes(partition, options.enumerated_shapes)
    if not combinations or not _symbols(partition):
        return None
    if (count := len(combinations)) > MOST_SHAPES:
        used = {partition.dim_names[symbol] for symbol in combinations[0]}
        raise LowerkitError(
            f"enumerated_shapes gives {count} combinations of {', '.join(sorted(used))}, and Core ML takes at most "
            f"{MOST_SHAPES}. List fewer sizes, or tie dims together as in {{('height', 'width'): [(224, 224), ...]}}"
        )

    shapes = {index: tensor_types(node)[0].shape for index, node in enumerate(partition.inputs) if _is_dynamic(node)}
    listed = [
        tuple(tuple(_evaluate(size, sizes) for size in shape) for shape in shapes.values()) for sizes in combinations
    ]
    traced = tuple(tuple(map(example, shape)) for shape in shapes.values())
    return Enumeration(tuple(shapes), tuple(sorted(dict.fromkeys(listed), key=lambda row: row != traced)))


def needed_target(enumeration: Enumeration | None, options: CoreMLOptions) -> int:
    """Return the oldest version of iOS that takes these shapes, or 0 if any does."""
    if not enumeration or len(enumeration.inputs) == 1 or len(enumeration.rows) == 1:
        return 0
    if options.newest_target < SEVERAL_INPUTS:
        raise LowerkitError(
            f"with enumerated_shapes, {len(enumeration.inputs)} inputs of one Core ML partition are dynamic. "
            f"That needs minimum_deployment_target='iOS{SEVERAL_INPUTS}', and it is iOS{options.newest_target}"
        )
    return SEVERAL_INPUTS


def input_types(partition: Partition, enumeration: Enumeration | None) -> list[Any]:
    """Give each input its ranges. Those of an enumerated input hold only its default shape."""
    defaults = dict(zip(enumeration.inputs, enumeration.rows[0], strict=True)) if enumeration else {}
    types = []
    for index, node in enumerate(partition.inputs):
        shape = []
        for axis, (size, most) in enumerate(zip(tensor_types(node)[0].shape, largest_shape(node), strict=True)):
            if isinstance(size, int):
                shape.append(size)
            elif index in defaults:
                shape.append(ct.RangeDim(defaults[index][axis], defaults[index][axis]))
            else:
                shape.append(ct.RangeDim(1, most, default=example(size)))
        types.append(ct.TensorType(f"input{index}", shape or [1]))
    return types


def write_shapes(description: Any, enumeration: Enumeration | None) -> None:
    """Replace the ranges in a function's description by the enumerated shapes. A single shape stays a range.

    coremltools would move every copy of an input's default shape to the front of its list, and so tie it to the
    wrong shapes of the other inputs.
    """
    if not enumeration or len(enumeration.rows) == 1:
        return
    for row in enumeration.rows:
        for index, shape in zip(enumeration.inputs, row, strict=True):
            description.input[index].type.multiArrayType.enumeratedShapes.shapes.add(shape=shape)


def neural_engine_notes(partition: Partition, options: CoreMLOptions) -> list[str]:
    """Say which dynamic dims keep the partition off the Neural Engine, and what to do about them."""
    dims = _open_dims(partition, options)
    if not dims or options.compute_units not in ("all", "cpu_and_ne"):
        return []
    notes = []
    if None in dims:
        notes.append("A size that depends on the values in a tensor keeps a Core ML partition off the Neural Engine.")
    if names := sorted(filter(None, dims)):
        subject = f"dim {names[0]} keeps" if len(names) == 1 else f"dims {', '.join(names)} keep"
        option = ", ".join(f'"{name}": [...]' for name in names)
        precision = ' It also needs precision="fp16".' if options.precision == "float32" else ""
        notes.append(
            f"The dynamic {subject} Core ML off the Neural Engine, which takes no range of sizes. List the sizes "
            f'that you need: lowerkit.backend("coreml", enumerated_shapes={{{option}}}).{precision}'
        )
    return notes


def _is_dynamic(node: Node) -> bool:
    return not tensor_types(node)[0].is_static()


def _symbols(partition: Partition) -> set[Any]:
    sizes = [size for node in partition.inputs for size in tensor_types(node)[0].shape]
    return {symbol for size in sizes if not isinstance(size, int) for symbol in size.expr.free_symbols}


def _open_dims(partition: Partition, options: CoreMLOptions) -> set[str | None]:
    """Name the partition's dims whose sizes are not listed. None stands for a size that no argument decides."""
    listed = {name for names in options.enumerated_shapes for name in names}
    return {partition.dim_names.get(symbol) for symbol in _symbols(partition)} - listed


def _evaluate(size: Size, sizes: dict[Any, int]) -> int:
    return size if isinstance(size, int) else int(size.expr.subs(sizes))
