"""Tests for a backend, to subclass in its own pytest suite. They need the extra `lowerkit[testing]`."""

from lowerkit.testing.agreement import assert_agrees
from lowerkit.testing.cases import CASES as _CASES
from lowerkit.testing.conformance import Conformance, RandomGraphs

# The names that `Conformance.delegated` may hold.
CASE_NAMES = frozenset(_CASES)

__all__ = ["CASE_NAMES", "Conformance", "RandomGraphs", "assert_agrees"]
