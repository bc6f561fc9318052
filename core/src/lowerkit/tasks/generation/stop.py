"""The option `stop`, whose strings end a text and are no part of it."""

from collections.abc import Generator, Iterable, Sequence


def cut_at_stop(pieces: Iterable[str], stops: Sequence[str]) -> Generator[str, None, bool]:
    """Yield the text before the first of the strings, and return whether there was one.

    What may be the start of such a string is held back until the next pieces show that it is not.
    """
    held = ""
    for piece in pieces:
        held += piece
        found = [held.index(stop) for stop in stops if stop in held]
        open_ends = (place for place in range(len(held)) if any(stop.startswith(held[place:]) for stop in stops))
        if settled := min(found) if found else next(open_ends, len(held)):
            yield held[:settled]
        if found:
            return True
        held = held[settled:]
    if held:
        yield held
    return False
