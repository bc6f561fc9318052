"""Steps on all elements of a sequence at once. A kernel takes some nanoseconds for each, and a loop a microsecond."""

from lowerkit.assembly.arrays import Array, arange, array, cat, full
from lowerkit.assembly.control import loop, variable
from lowerkit.assembly.numbers import Number


def shift(x: Array, by: int, fill: float) -> Array:
    """Return `x[i + by]` for each `i`, with `fill` beyond the ends."""
    if not by:
        return x
    edge = array([fill] * abs(by), x.dtype)
    return cat(x, edge).narrow(by, None, x.room) if by > 0 else cat(edge, x).narrow(None, by, x.room)


def sum_up(x: Array) -> Number:
    """Return the sum of the elements. That of a mask is the number of places at which it is true."""
    return cat(full(1, 0, x.dtype), x).cumsum()[-1]


def nearest_before(mask: Array) -> Array:
    """Return for each place the last one up to it at which the mask is true, or -1."""
    return cat(array([-1]), mask.positions())[mask.cumsum()]


def nearest_after(mask: Array) -> Array:
    """Return for each place the first one after it at which the mask is true, or the mask's size."""
    return cat(mask.positions(), array([mask.size]))[mask.cumsum()]


def find_runs(is_start: Array) -> tuple[Array, Array]:
    """Return for each place where its run starts, and where the next one does."""
    return nearest_before(is_start), nearest_after(is_start)


def follow(steps: Array) -> Array:
    """Return the places that a walk from 0 visits, if it goes on by `steps[i]` from place `i`. No step may be 0.

    This is pointer doubling: each round doubles both the known path and the stride, so 4,096 steps take 12 rounds.
    """
    end = steps.size
    jump = variable(cat((arange(end, steps.room) + steps).clamp(most=end), array([end])))
    path = variable(array([0]), 2 * jump.room)
    with loop() as rounds:
        rounds.leave_unless(path[-1] < end)
        path.set(cat(path, jump[path], room=path.room))
        jump.set(jump[jump])
    return path.narrow(0, sum_up(path < end), steps.room)
