"""Finds the paths along which float16 would lose what a later op depends on.

Each path runs from a source, such as a square, through ops that carry its values on, such as a sum, to a sink, such as
a logarithm. Every op on it is kept in float32, and no op beside it.
"""

from collections.abc import Callable, Collection, Iterable, Iterator

import torch
from torch.fx import Node

from lowerkit import ir
from lowerkit.float16.operands import (
    ADDITIONS,
    CLAMPS,
    LAYERS,
    PRODUCTS,
    SUMS,
    Operands,
    count_terms,
    get_exponent,
    has_dtype,
    is_float32,
    is_wide_integer,
    list_variables,
    selects,
)
from lowerkit.ir.op_info import family

Test = Callable[[Node], bool]
# This has each node that the values of some sources reach, with whether they come through its operands.
Reach = dict[Node, bool]

# Below this, float16 has fewer digits than usual, and some devices take a number for zero.
_SMALLEST_NORMAL = torch.finfo(torch.float16).smallest_normal
# float16 holds a norm's epsilon to about 1% down to here, which is as far as the usual ones go.
_SMALLEST_EPSILON_OF_A_NORM = 1e-6
# At this many radians float16 is off by up to 0.01.
_LARGE_ANGLE = 32.0
# A product of at most this number of terms makes angles from positions or coordinates, and is no real layer.
_MOST_COORDINATES = 4

_LOGARITHMS = frozenset({"log", "log2", "log10", "log1p"})
_STEEP_NEAR_ONE = frozenset({"acos", "asin", "atanh"})
_EXPONENTIALS = frozenset({"exp", "exp2", "expm1", "cosh", "sinh"})
# The results of these come closer to zero, or grow larger, than float16 can follow.
_WIDE_RANGED = frozenset({"_softmax", "_safe_softmax", "sigmoid", "softplus", "prod", "cumprod", "var"})
_SOFTMAXES = frozenset({"_softmax", "_safe_softmax", "_log_softmax"})
_NORMS = frozenset({"native_layer_norm", "native_group_norm", "rms_norm", "_native_batch_norm_legit"})


class PathFinder:
    """Searches one graph. Each `find` method yields ops, each with its reason."""

    def __init__(self, operands: Operands) -> None:
        self._operands = operands
        self._variables = {node: list_variables(given) for node, given in operands.items()}
        self._inputs = {x for read in self._variables.values() for x in read if x.op == "placeholder" and is_float32(x)}

    def find_logarithms_and_divisions(self) -> Iterator[tuple[Node, str]]:
        """Find the way from an epsilon, a square or an exponential to an op that is steep near zero."""
        sinks = {node: operand for node in self._operands if (operand := self._find_steep_operand(node))}
        spread = self._spread(lambda node: self._has_epsilon(node) or self._widens_range(node), self._carries_range)
        for sink, operand in sinks.items():
            path = self._trace([operand], spread)
            if not path:
                continue
            if any(map(self._has_epsilon, path)):
                reason = "float16 would lose the epsilon before a logarithm, a root or a division"
            else:
                reason = (
                    "a square or an exponential leaves the range of float16 before a logarithm, a root or a division"
                )
            yield from ((node, reason) for node in (*path, sink, *self._list_readers_of_inverse(sink)))

        # A dividend that is made in the same way, as in a cosine or a softmax, has the same range as its divisor.
        dividends = [node.args[0] for node, divisor in sinks.items() if family(node) == "div" and divisor in spread]
        products = self._spread(self._widens_range, lambda node: selects(node) or family(node) in (*SUMS, "mul"))
        for node in self._trace(dividends, products):
            yield node, "it makes a dividend that may leave the range of float16"

        # An epsilon or a logarithm shows that tiny values matter, and an input brings them in float32.
        guards = [node for node in self._trace(sinks.values(), spread) if self._has_epsilon(node)]
        logarithms = [node for node in sinks if family(node) in _LOGARITHMS]
        from_inputs = self._spread(lambda _: False, self._carries_range, self._inputs)
        for node in self._trace_to([*guards, *logarithms], from_inputs):
            yield node, "float16 would lose tiny inputs before a logarithm or an epsilon"

    def find_sums_of_squares(self) -> Iterator[tuple[Node, str]]:
        """Find the way from a square or an exponential to its sum, and from either to a result of the graph."""

        def carries(node: Node) -> bool:
            is_masking = family(node) == "mul" and not _grows_fast(node)
            return selects(node) or family(node) in SUMS or is_masking

        spread = self._spread(_grows_fast, carries)
        ends = [node for node in spread if family(node) in SUMS or any(user.op == "output" for user in node.users)]
        for node in self._trace(ends, spread):
            yield node, "a square or an exponential, or a sum of them, may overflow float16"

    def find_angles(self) -> Iterator[tuple[Node, str]]:
        """Find the way from positions, times and phases to their sine and cosine."""

        def is_source(node: Node) -> bool:
            is_large = any((x.magnitude or 0) >= _LARGE_ANGLE for x in self._operands[node])
            return self._counts(node) or (is_large and carries(node))

        def carries(node: Node) -> bool:
            if family(node) in PRODUCTS:
                return count_terms(node) <= _MOST_COORDINATES
            return _is_arithmetic(node) or torch.Tag.pointwise in getattr(node.target, "tags", ())

        sinks = [node for node in self._operands if family(node) in ("sin", "cos", "tan")]
        for node in self._trace_to(sinks, self._spread(is_source, carries, self._inputs)):
            yield node, "float16 is too coarse for a position on the way to its sine or cosine"

    def find_biases_of_scores(self) -> Iterator[tuple[Node, str]]:
        """Find the way to a softmax from what is added to its scores, if that is an input or is made of positions."""

        def carries(node: Node) -> bool:
            return selects(node) or family(node) in ("mul", "div", *ADDITIONS)

        def is_bias(node: Node) -> bool:
            return node in biases

        def adds_bias(node: Node) -> bool:
            variables = self._variables[node]
            return family(node) in ADDITIONS and len(variables) == 2 and any(map(is_bias, variables))

        # A bias is made of inputs and positions alone. What has been through a layer is none.
        biases = set(self._inputs)
        for node, variables in self._variables.items():
            if self._counts(node) or (carries(node) and variables and all(map(is_bias, variables))):
                biases.add(node)
        sinks = [node for node in self._operands if family(node) in _SOFTMAXES]
        path = self._trace_to(sinks, self._spread(adds_bias, carries))
        masks = [ir.arguments(node).get("attn_mask") for node in self._operands if "attention" in family(node)]
        added = [x for node in path if adds_bias(node) for x in self._variables[node]]
        for node in (*path, *self._trace([*added, *masks], dict.fromkeys(biases, True))):
            yield node, "an input or a position that is added to scores may be too large for float16"

    def find_interpolations(self) -> Iterator[tuple[Node, str]]:
        """Find the way from places to a matrix that weighs pixels by them, its product, and the rounding of that."""

        def is_source(node: Node) -> bool:
            is_narrowed = any(has_dtype(x, torch.float64) for x in self._variables[node])
            return is_narrowed or family(node) in ("arange", "linspace")

        # Such a matrix is made of sizes and ranges alone. What has been through a layer, or holds pixels, is none.
        made: set[Node] = set()
        for node, variables in self._variables.items():
            is_exact = all(
                x in made or is_wide_integer(x) or has_dtype(x, torch.float64, torch.bool) for x in variables
            )
            if is_exact and family(node) not in LAYERS:
                made.add(node)
        weights = self._spread(lambda node: node in made and is_source(node), lambda node: node in made)
        products = [node for node in self._operands if family(node) in PRODUCTS and len(self._variables[node]) > 1]
        path = self._trace_to(products, weights)
        sums = self._spread(
            lambda node: node in path and family(node) in PRODUCTS, lambda node: selects(node) or family(node) == "add"
        )
        roundings = [node for node in self._operands if family(node) in ("floor", "ceil", "round")]
        for node in (*path, *self._trace_to(roundings, sums)):
            yield node, "float16 is too coarse for the places by which it interpolates"

    def find_arithmetic_on_integers(self) -> Iterator[tuple[Node, str]]:
        """Find the ops that compute with nothing but integers that were made floats, which float16 counts to 2,048."""
        exact: set[Node] = set()
        for node, variables in self._variables.items():
            if variables and all(x in exact or is_wide_integer(x) for x in variables) and family(node) not in PRODUCTS:
                if is_float32(node) and _is_arithmetic(node):
                    exact.add(node)
                if node in exact or not exact.isdisjoint(variables):
                    yield node, "it computes with integers, which float16 holds only up to 2048"

    def find_norms_with_a_tiny_epsilon(self) -> Iterator[tuple[Node, str]]:
        for node in self._operands:
            if family(node) in _NORMS and 0 < (ir.arguments(node)["eps"] or 0) < _SMALLEST_EPSILON_OF_A_NORM:
                yield node, "float16 cannot hold the norm's epsilon"

    def _spread(self, is_source: Test, carries: Test, starts: Collection[Node] = ()) -> Reach:
        """Follow the values of the sources, and of `starts`, as far as ops carry them."""
        reached = dict.fromkeys(starts, False)
        for node, variables in self._variables.items():
            if is_float32(node):
                carries_on = any(x in reached for x in variables) and carries(node)
                if carries_on or is_source(node):
                    reached[node] = carries_on
        return reached

    def _trace(self, ends: Iterable[object], reached: Reach) -> list[Node]:
        """List the ops through which the sources' values come to these ends, with the ends that they reach."""
        path: dict[Node, None] = {}
        pending = list(ends)
        while pending:
            node = pending.pop()
            if isinstance(node, Node) and node in reached and node in self._operands and node not in path:
                path[node] = None
                if reached[node]:
                    pending += self._variables[node]
        return list(path)

    def _trace_to(self, sinks: Iterable[Node], reached: Reach) -> list[Node]:
        """List the sinks that read a reached value, and the ops through which it comes."""
        sinks = [sink for sink in sinks if any(x in reached for x in self._variables[sink])]
        return [*sinks, *self._trace([x for sink in sinks for x in self._variables[sink]], reached)]

    def _find_steep_operand(self, node: Node) -> Node | None:
        """Return the operand whose least change near zero, or near one, changes the op's result a great deal."""
        exponent = get_exponent(node)
        if family(node) == "div":
            operand = node.args[1]
        elif family(node) in _LOGARITHMS | _STEEP_NEAR_ONE or (exponent is not None and exponent < 1):
            operand = node.args[0]
        else:
            return None
        return operand if isinstance(operand, Node) else None

    def _list_readers_of_inverse(self, sink: Node) -> list[Node]:
        """List the ops after `1 / x` and its like, up to those that multiply it into the data that it normalizes."""
        is_inverse = (get_exponent(sink) or 0) < 0 or (family(sink) == "div" and len(self._variables[sink]) == 1)
        readers: list[Node] = []
        pending = [sink] if is_inverse else []
        while pending:
            for user in pending.pop().users:
                if user in self._operands and user not in readers:
                    readers.append(user)
                    if len(self._variables[user]) == 1 and _is_arithmetic(user):
                        pending.append(user)
        return readers

    def _has_epsilon(self, node: Node) -> bool:
        """Return whether the op keeps its result a tiny way off zero or one."""
        if not (selects(node) or family(node) in ADDITIONS | CLAMPS):
            return False
        magnitudes = [x.magnitude for x in self._operands[node] if x.magnitude]
        return any(size < _SMALLEST_NORMAL or 0 < abs(1 - size) < 2**-9 for size in magnitudes)

    def _widens_range(self, node: Node) -> bool:
        multiplies_variables = family(node) == "mul" and len(self._variables[node]) == 2
        return _grows_fast(node) or family(node) in _WIDE_RANGED or multiplies_variables

    def _carries_range(self, node: Node) -> bool:
        if family(node) in PRODUCTS:  # A filter bank adds up powers. A layer's weights of both signs make a new signal.
            weights = [ir.constant(x.node) for x in self._operands[node] if x.is_constant and x.node]
            return bool(weights) and all(data is not None and bool(data.amin() >= 0) for data in weights)
        return not _grows_fast(node) and (_is_arithmetic(node) or get_exponent(node) is not None)

    def _counts(self, node: Node) -> bool:
        """Return whether the op makes floats that count: from integers, as a range, or as a running sum."""
        converts = _is_arithmetic(node) and any(map(is_wide_integer, self._variables[node]))
        return is_float32(node) and (converts or family(node) in ("arange", "linspace", "cumsum"))


def _is_arithmetic(node: Node) -> bool:
    return selects(node) or family(node) in ADDITIONS | SUMS | CLAMPS | {"mul", "div"}


def _grows_fast(node: Node) -> bool:
    return family(node) in _EXPONENTIALS or (get_exponent(node) or 0) >= 2
