"""Turns the assertions of an exported graph into checks (see `ir.checks`)."""

from collections.abc import Mapping
from functools import reduce
from typing import Any

import sympy
import torch
from torch import nn
from torch.fx import Graph, Node

from lowerkit import ir
from lowerkit.frontend.export import Exported
from lowerkit.ir.checks import write_message
from lowerkit.ir.conditions import answer_for_sizes_from
from lowerkit.ir.provenance import Origin
from lowerkit.upstream import symbols
from lowerkit.upstream.pytorch import FakeTensorMode, Op

aten = torch.ops.aten
_ON_VALUES = (aten._assert_async, aten._assert_scalar)
# A graph has one dtype for each tensor, and export repeats each of these ranges in an `_assert_scalar`.
_NEEDLESS = (aten._assert_tensor_metadata, aten.sym_constrain_range, aten.sym_constrain_range_for_size)
# This starts the message of an assertion that export has written, from a `torch._check` or from what it has inferred.
_BY_EXPORT = "Runtime assertion failed"
_CONNECTIVES = {sympy.And: aten.logical_and.default, sympy.Or: aten.logical_or.default}


def is_assertion(op: object) -> bool:
    return isinstance(op, Op) and op.overloadpacket in (*_ON_VALUES, *_NEEDLESS)


class CheckWriter:
    """Adds the checks to one graph while it is captured."""

    def __init__(self, exported: Exported, graph: Graph, fake_mode: FakeTensorMode) -> None:
        self._graph, self._fake_mode = graph, fake_mode
        self._env: Any = fake_mode.shape_env
        # The record of lowerkit's own trace tells the conditions of `torch._check` from those that export has inferred.
        is_own = isinstance(exported.request.model, nn.Module)
        self._asked = symbols.list_checked_relations(self._env) if is_own else None
        # A model with a branch of its own for an empty tensor never gives one to the ops that would refuse it.
        self._refuses_empty_tensors = not exported.shortcuts
        # For each number or truth value that has been read from a tensor, this is the tensor.
        self._read_from: dict[sympy.Basic, Node] = {}
        self._found: set[sympy.Symbol] = set()
        # These are the id and the origin of the op that is being read, and how many ops have been added for it.
        self._source: tuple[ir.OpId, Origin] = (), Origin()
        self._added = 0

    def read_assertion(self, op: Op, named: Mapping[str, Any], op_id: ir.OpId, origin: Origin) -> None:
        """Add the check for an op that `is_assertion`, with these arguments, unless it cannot fail."""
        if op.overloadpacket in _NEEDLESS:
            return
        self._source, condition, message = (op_id, origin), named["self"], named.get("assert_msg", "")
        if isinstance(condition, Node) and condition.target is aten.scalar_tensor.default:
            condition = condition.args[0] if isinstance(condition.args[0], torch.SymBool) else condition
        if isinstance(condition, Node):
            self._check(self._as_bool(condition), message)
        elif (expr := self._simplify(ir.expression_of(condition))) == sympy.true:
            return
        elif not message.startswith(_BY_EXPORT):
            self._check(self._compute(expr), message)
        elif self._is_worth_checking(expr):
            is_plain = expr in self._read_from or sympy.Not(expr) in self._read_from
            self._check(self._compute(expr), "" if is_plain else f"a number from the data breaks the condition {expr}")

    def require_elements(self, tensor: Node, op_id: ir.OpId, origin: Origin) -> None:
        """Add the check of a `max` or a `min` over all elements, which export leaves out."""
        count = ir.expression_of(ir.value(tensor).numel())
        if self._refuses_empty_tensors and any(map(symbols.depends_on_data, count.free_symbols)):
            self._source = op_id, origin
            self._check(self._compute(sympy.Gt(count, 0)), "an empty tensor has no largest or smallest element")

    def read_number(self, tensor: Node, number: Any, op_id: ir.OpId, origin: Origin) -> None:
        """Take note that the model reads this number from the tensor.

        Once a `torch._check` has equated it with another number, the trace has only that other one. The tensor must
        then have that value.
        """
        expr = ir.expression_of(number)
        if not self._is_known(expr):
            # Python's `bool` compares even a bool tensor with 0.
            is_a_copy = tensor.target is aten.ne.Scalar and tensor.args[1] == 0
            source = tensor.all_input_nodes[0] if is_a_copy else tensor
            self._read_from[expr] = source if ir.value(source).dtype == ir.value(tensor).dtype else tensor
        elif self._read_from.get(expr) is not tensor and not isinstance(number, float | torch.SymFloat):
            self._source = op_id, origin
            wanted = bool(expr) if expr in (sympy.true, sympy.false) else number
            self._check(self._add(aten.eq.Scalar, tensor, wanted, like=tensor), "")

    def note_sizes(self, node: Node) -> None:
        """Take note of the sizes and numbers that a new op finds in the data."""
        self._found |= ir.found_sizes(node)

    def _simplify(self, condition: Any) -> Any:
        """Write a condition on truth values from tensors, which export turns into the numbers 0 and 1, in logic."""
        for number in condition.free_symbols:
            if (is_true := sympy.Eq(number, 1)) in self._read_from:
                if_true, if_false = (condition.xreplace({number: sympy.Integer(value)}) for value in (1, 0))
                condition = if_true if if_true == if_false else (is_true & if_true) | (~is_true & if_false)
        return condition

    def _is_worth_checking(self, expr: Any) -> bool:
        """Return whether a call that breaks an assertion which export has written is one that the model refuses."""
        # A bound that export infers adds nothing, or takes no size to be 1 and would refuse a good call.
        is_a_bound = isinstance(expr, sympy.Ge | sympy.Le) and all(side.is_Atom for side in expr.args)
        if is_a_bound and self._asked is not None and expr.canonical not in self._asked:
            return False
        if not self._is_known(expr):  # It speaks of a stride or an offset.
            return False
        return self._refuses_empty_tensors or not answer_for_sizes_from(1, symbols.as_sym_bool(expr, self._env))

    def _is_known(self, expr: Any) -> bool:
        """Return whether the graph's inputs and its ops so far tell the value of each symbol from data."""
        unknown = set(filter(symbols.depends_on_data, expr.free_symbols)) - self._found
        return not unknown or unknown <= ir.symbols_in([ir.value(node) for node in ir.placeholders(self._graph)])

    def _compute(self, expr: Any) -> Node:
        """Return a bool tensor with the truth of a condition on numbers."""
        if expr in self._read_from:
            return self._read_from[expr]
        if sympy.Not(expr) in self._read_from or isinstance(expr, sympy.Not):
            tensor = self._compute(sympy.Not(expr))
            return self._add(aten.logical_not.default, tensor, like=tensor)
        if connective := _CONNECTIVES.get(type(expr)):  # The runtime has these only for tensors.
            parts = [self._add(aten.view.default, self._compute(part), []) for part in expr.args]
            return reduce(lambda a, b: self._add(connective, a, b), parts)
        return self._add(aten.scalar_tensor.default, symbols.as_sym_bool(expr, self._env), dtype=torch.bool)

    def _as_bool(self, tensor: Node) -> Node:
        return tensor if ir.value(tensor).dtype == torch.bool else self._add(aten.ne.Scalar, tensor, 0, like=tensor)

    def _check(self, holds: Node, message: str) -> None:
        ir.set_value(self._add(ir.CHECK, holds, write_message(message, self._source[1].source)), ())

    def _add(self, op: Op, *args: Any, like: Node | None = None, **kwargs: Any) -> Node:
        """Add an op whose result is a bool tensor with the shape of `like`, or else with no dims."""
        (op_id, origin), self._added = self._source, self._added + 1
        node = self._graph.call_function(op, args, kwargs)
        ir.set_value(node, ir.make_fake(ir.value(like) if like else torch.empty(()), self._fake_mode, torch.bool))
        ir.set_source(node, (*op_id, f"check{self._added}"), origin)
        return node
