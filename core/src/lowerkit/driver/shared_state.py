"""Tells which state several methods of one lowering have, so that none of them changes its dtype alone."""

from collections import Counter
from weakref import WeakKeyDictionary

from lowerkit import ir
from lowerkit.driver.debugging import Debugger
from lowerkit.ir import MethodGraph

# A lowering is known by its debugger. For each, this counts the methods that have the state of each name.
_HOLDERS: WeakKeyDictionary[Debugger, Counter[str]] = WeakKeyDictionary()


def count_state(method: MethodGraph, lowering: Debugger) -> None:
    """Take note of a method that has just been captured. All are captured before the first is quantized."""
    states = filter(None, map(ir.state, ir.placeholders(method.graph)))
    _HOLDERS.setdefault(lowering, Counter()).update(state.name for state in states)


def list_shared_state(lowering: Debugger) -> set[str]:
    return {name for name, count in _HOLDERS[lowering].items() if count > 1}
