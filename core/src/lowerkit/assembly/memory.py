"""Plans the memory of a routine, in which two arrays share bytes if they are never needed at the same time."""

from collections.abc import Hashable, Iterable, Mapping, Sequence

from lowerkit.assembly.listing import Instruction, Jump, Label

# Vectorized kernels are quickest on tensors that start at a multiple of this.
_ALIGNMENT = 64


def find_lifetimes(
    steps: Sequence[Instruction], uses: Iterable[tuple[int, Hashable]]
) -> dict[Hashable, tuple[int, int]]:
    """Return the first and the last step at which each thing is needed, from the steps that use it, in order."""
    loops = _find_loops(steps)
    lifetimes: dict[Hashable, tuple[int, int]] = {}
    for place, thing in uses:
        lifetimes[thing] = lifetimes.get(thing, (place,))[0], place
    for thing, (first, last) in lifetimes.items():
        # What a loop reads from before it must last through all its rounds.
        lifetimes[thing] = first, max([last, *(end for start, end in loops if first < start <= last)])
    return lifetimes


def is_in_a_loop(steps: Sequence[Instruction], step: Instruction) -> bool:
    return any(start < steps.index(step) < end for start, end in _find_loops(steps))


def _find_loops(steps: Sequence[Instruction]) -> list[tuple[int, int]]:
    """Return the first and the last step of each loop."""
    labels = {step: place for place, step in enumerate(steps) if isinstance(step, Label)}
    jumps = [(labels[step.label], place) for place, step in enumerate(steps) if isinstance(step, Jump)]
    return [(start, end) for start, end in jumps if start < end]


def assign_offsets(
    sizes: Mapping[Hashable, int], lifetimes: Mapping[Hashable, tuple[int, int]]
) -> tuple[dict[Hashable, int], int]:
    """Return the offset of each thing, which is the lowest that is free when it is first needed, and the total size."""
    offsets, total = {}, 0
    # For each thing that is still needed, this has its first byte, the byte after it, and its last step.
    taken: list[tuple[int, int, int]] = []
    for thing in sorted(sizes, key=lambda thing: lifetimes[thing][0]):
        (first, last), size = lifetimes[thing], sizes[thing] + -sizes[thing] % _ALIGNMENT
        taken, offset = sorted(other for other in taken if other[2] >= first), 0
        for start, end, _ in taken:
            if offset + size <= start:
                break
            offset = end
        taken.append((offset, offset + size, last))
        offsets[thing], total = offset, max(total, offset + size)
    return offsets, total
