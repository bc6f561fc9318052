"""Python's bytecode changes with each version, so what is read from it is tried here on each form of statement."""

import sys
from contextlib import nullcontext, suppress
from textwrap import indent

import pytest

from lowerkit.frontend.bytecode import Branch, has_raised, may_catch


def ask(body, read):
    """Run the lines as a function of `x`, and return what `read` tells of its frame when it first tests `x`."""
    answers = []

    class Condition:
        def __bool__(self):
            answers.append(read(sys._getframe(1)))
            return True

    names = {"nullcontext": nullcontext, "suppress": suppress}
    exec(f"def function(x, y=0):\n{indent(body, ' ')}\n return y", names)
    with suppress(ValueError, AssertionError):
        names["function"](Condition())
    return answers[0]


@pytest.mark.parametrize(
    ("body", "raises_if"),
    [
        ("assert x", [False]),
        ("assert not x, f'bad {y}'", [True]),
        ("if x: raise ValueError", [True]),
        ("if not x:\n message = 'bad'\n raise ValueError(message)", [False]),
        ("if x or y: raise ValueError", [True]),
        ("if x: y = 1\nelse: raise ValueError", [False]),
        ("for _ in 'ab':\n if x: raise ValueError", [True]),
        ("if x:\n" + " y += 1\n" * 200 + " raise ValueError", [True]),
        ("if x: y = 1", []),
        ("if x: return 1", []),
        ("y = 1 if x else 2", []),
        ("if x and y: raise ValueError", []),
        ("if x:\n if y: return 1\n raise ValueError", []),
        ("for _ in 'ab':\n if x: continue\n y = 1", []),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_the_side_of_a_branch_that_only_raises_is_found(body, raises_if):
    branch = ask(body, Branch.at)
    assert [answer for answer in (False, True) if branch.always_raises(answer)] == raises_if


@pytest.mark.parametrize(
    ("body", "wanted"),
    [
        ("if x and y: raise ValueError", True),
        ("if x:\n if y: raise ValueError\ny = 2", True),
        ("if x and y: y = 1", False),
        ("if x:\n y = 1\n if y: raise ValueError\ny = 2", False),
    ],
)
def test_a_side_that_raises_or_does_nothing_is_found(body, wanted):
    assert ask(body, Branch.at).raises_or_rejoins(True) == wanted


@pytest.mark.parametrize("body", ["y = not x", "y = bool(x)", "y = any([x])"])
def test_a_conversion_to_bool_is_no_branch(body):
    assert ask(body, Branch.at) is None


def test_the_message_has_dots_for_what_is_computed():
    assert ask("assert x, f'it has {y} rows'", Branch.at).read_message(False) == "it has ... rows"


@pytest.mark.parametrize(
    ("body", "wanted"),
    [
        ("assert x", False),
        ("try: assert x\nexcept AssertionError: pass", True),
        ("try: assert x\nexcept (ValueError, AssertionError): pass", True),
        ("try: assert x\nexcept: pass", True),
        ("try: assert x\nfinally: y = 1", False),
        ("with nullcontext(): assert x", False),
        ("with suppress(AssertionError): assert x", True),
        ("try:\n with nullcontext(): assert x\nexcept AssertionError: pass", True),
    ],
)
def test_a_handler_that_may_catch_the_error_is_found(body, wanted):
    assert ask(body, may_catch) == wanted


@pytest.mark.parametrize(("body", "wanted"), [("if x: raise ValueError", True), ("if x: int('a')", False)])
def test_a_frames_own_raise_is_told_from_an_error_that_passes_through_it(body, wanted):
    assert has_raised(ask(body, lambda frame: frame)) == wanted
