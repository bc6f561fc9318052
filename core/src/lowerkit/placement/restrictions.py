"""What placement may not do. It grows as backends decline partitions, and as verification finds faults."""

from dataclasses import dataclass, field

from lowerkit.backends.hookspecs import Decline, DeclineKind
from lowerkit.ir import OpId


@dataclass
class Restrictions:
    """Ops are known by their ids, so a restriction holds for every copy of a graph."""

    _declines: dict[tuple[str, OpId], Decline] = field(default_factory=dict)
    _decomposed: set[OpId] = field(default_factory=set)
    _in_float32: set[OpId] = field(default_factory=set)
    # No backend may give an op a faster form that rounds in another way than its usual one.
    usual_forms_only: bool = False

    def copy(self) -> "Restrictions":
        return Restrictions(dict(self._declines), set(self._decomposed), set(self._in_float32), self.usual_forms_only)

    def keep_off(self, backend: str, op: OpId, reason: str, kind: DeclineKind = "limit") -> None:
        """Do not offer the op to that backend, nor any piece of it. The first reason is the one that is reported."""
        self._declines.setdefault((backend, op), Decline(reason, kind=kind))

    def why_kept_off(self, backend: str, op: OpId) -> Decline | None:
        """Return why the backend may not have the op, or the nearest op that it is a piece of."""
        # The first part of an id is the method's name, which is no op.
        for length in range(len(op), 1, -1):
            if decline := self._declines.get((backend, op[:length])):
                return decline
        return None

    def force_decomposition(self, op: OpId) -> None:
        """If no backend takes the op, take it apart even though the runtime has a kernel for it."""
        self._decomposed.add(op)

    def must_decompose(self, op: OpId) -> bool:
        return op in self._decomposed

    def keep_float32(self, op: OpId) -> None:
        """Let the op, or its pieces, run on any backend, but not in less than float32."""
        self._in_float32.add(op)

    def needs_float32(self, op: OpId) -> bool:
        return any(op[:length] in self._in_float32 for length in range(2, len(op) + 1))
