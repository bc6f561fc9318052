"""Makes one graph of the traces of a model's paths, with a `cond` at each fork. See `forks`.

What the paths compute alike before a fork is computed once, and the rest of each path goes into a body. Each trace has
symbols of its own, whose bounds hold only on its side. So a body gets the sizes from outside as numbers, and reads them
into new symbols with those bounds.
"""

import itertools
import operator
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from lowerkit import ir
from lowerkit.errors import LowerkitError
from lowerkit.frontend.forks import MARKER, Fork
from lowerkit.ir import MethodGraph
from lowerkit.ir.conditions import find_sizes, list_assumptions
from lowerkit.ir.provenance import Origin
from lowerkit.upstream import symbols
from lowerkit.upstream.pytorch import FakeTensorMode, pytree

aten = torch.ops.aten


@dataclass(eq=False)
class Path:
    """One trace, and what stands for its nodes and its symbols in the graph that is being written."""

    method: MethodGraph
    forks: Sequence[Fork]
    copies: dict[Node, Node] = field(default_factory=dict)
    sizes: dict[sympy.Symbol, Any] = field(default_factory=dict)

    @property
    def env(self) -> Any:
        return self.method.fake_mode.shape_env

    def list_unwritten(self) -> list[Node]:
        return [node for node in self.method.graph.nodes if node not in self.copies and node.op != "output"]

    def find_marker(self, depth: int) -> Node | None:
        """Return the check at this fork. It is gone if the trace has learnt from it what the size is."""
        checks = filter(ir.is_check, self.method.graph.nodes)
        return next((node for node in checks if ir.message_of(node).startswith(f"{MARKER} {depth} ")), None)


def merge_paths(paths: Sequence[Path]) -> MethodGraph:
    """Return the method. It has the inputs and the dims of the first path, which must have fixed none of them."""
    first, graph = paths[0], Graph()
    method = MethodGraph(
        first.method.name,
        graph,
        tuple(dict.fromkeys(name for path in paths for name in path.method.written)),
        first.method.fake_mode,
    )
    for path in paths:  # A path has only the state that it uses.
        for old in ir.placeholders(path.method.graph):
            same = [node for node in ir.placeholders(graph) if node.name == old.name]
            path.copies[old] = same[0] if same else _add_input(graph, old, path is first, method.fake_mode)
            _match_sizes(ir.value(old), ir.value(path.copies[old]), path.sizes)
    graph.output(tuple(_Writer(method, graph, (method.name,)).write(paths, 0)))
    ir.drop_unused(graph)
    first.forks[0].before.restore(first.env)
    return method


def _add_input(graph: Graph, old: Node, is_first: bool, fake_mode: FakeTensorMode) -> Node:
    new = graph.node_copy(old)
    ir.set_value(new, ir.value(old) if is_first else ir.make_fake(ir.value(old), fake_mode))
    return new


class _Writer:
    """Writes the method's own graph, or the body of one side of a fork."""

    def __init__(self, method: MethodGraph, graph: Graph, outer_id: ir.OpId) -> None:
        self._method, self._graph, self._outer_id = method, graph, outer_id
        self._env: Any = method.fake_mode.shape_env
        self._numbers = itertools.count()

    def write(self, paths: Sequence[Path], depth: int) -> list[Any]:
        """Write what is left of the paths, which have taken the same sides of this number of forks."""
        if len(paths) == 1:
            return self._write_to_the_end(paths[0])
        leader, marker = next(((path, node) for path in paths if (node := path.find_marker(depth))), (paths[0], None))
        fork = leader.forks[depth]
        if marker is None:
            raise _refuse(fork, "both sides fix that size")
        self._write_common_start(leader, [path for path in paths if path is not leader], marker, fork)
        sides = [
            [path for path in paths if (path.forks[depth].answer == fork.answer) == holds] for holds in (True, False)
        ]
        return self._write_cond(leader.copies[marker.all_input_nodes[0]], sides, depth, ir.origin(marker))

    def _write_common_start(self, leader: Path, others: Sequence[Path], marker: Node, fork: Fork) -> None:
        needed = _list_needed(marker.all_input_nodes[0], leader)
        candidates = {path: _group_by_form(path) for path in others}
        for old in itertools.takewhile(lambda node: node is not marker, leader.list_unwritten()):
            if _is_marker(old) or not _is_ready(old, leader):
                continue
            twins = {path: _find_twin(old, leader, path, candidates[path].get(_form(old), ())) for path in others}
            if old in needed or (all(twins.values()) and ir.tensors(ir.value(old))):
                new = self._copy(old, leader, fork.before)
                for path, twin in twins.items():
                    if twin:
                        path.copies[twin] = new
                        _match_sizes(ir.value(twin), ir.value(new), path.sizes)

    def _write_cond(self, holds: Node, sides: Sequence[Sequence[Path]], depth: int, origin: Origin) -> list[Any]:
        paths = [path for side in sides for path in side]
        tensors = list(dict.fromkeys(path.copies[old] for path in paths for old in self._list_inputs_of_rest(path)))
        sizes = list(dict.fromkeys(size for path in paths for size in path.sizes.values()))
        numbers = [
            self._add(
                aten.scalar_tensor.default,
                (self._number(size),),
                self._tensor([], torch.int64),
                origin,
                dtype=torch.int64,
            )
            for size in sizes
        ]
        holders, results = [], []
        for index, side in enumerate(sides):
            body = Graph()
            writer = _Writer(self._method, body, (*self._outer_id, "fork", str(index)))
            writer._enter(side, dict(zip(sizes, numbers, strict=True)), tensors, depth + 1, origin)
            results.append([writer._name_sizes(x, origin) for x in writer.write(side, depth + 1)])
            body.output(tuple(x for x in results[-1] if isinstance(x, Node)))
            ir.drop_unused(body)
            holders.append(self._graph.get_attr("body"))
            ir.set_body(holders[-1], body)

        merged = [self._merge_result(a, b, paths[0].forks[depth]) for a, b in zip(*results, strict=True)]
        args = (holds, *holders, [*tensors, *numbers])
        cond = self._add(torch.ops.higher_order.cond, args, tuple(ir.tensors(merged)), origin)
        ir.mark_if_it_finds_a_size(cond)
        places = itertools.count()
        return [
            self._add(operator.getitem, (cond, next(places)), x, origin) if isinstance(x, torch.Tensor) else x
            for x in merged
        ]

    def _list_inputs_of_rest(self, path: Path) -> Iterator[Node]:
        """Yield the tensors that have been written and are still to be read. A constant is written again."""
        read = [x for node in path.list_unwritten() if not _is_marker(node) for x in node.all_input_nodes]
        for old in (*read, *self._list_results(path)):
            if isinstance(old, Node) and old in path.copies and old.op != "get_attr" and ir.tensors(ir.value(old)):
                yield old

    def _enter(
        self, paths: Sequence[Path], numbers: dict[Any, Node], tensors: Sequence[Node], depth: int, origin: Origin
    ) -> None:
        """Start a body. Each tensor from outside gets its shape in the body's own symbols, by way of a copy."""
        given = {x: ir.add_placeholder(self._graph, x.name, ir.value(x)) for x in (*tensors, *numbers.values())}
        for x, placeholder in given.items():
            ir.set_identity(placeholder, (*self._outer_id, x.name))
        inner: dict[Any, Any] = {}
        for path in paths:
            known = path.forks[depth].before if len(paths) > 1 else symbols.Knowledge.of(path.env)
            for symbol, outer in path.sizes.items():
                if outer not in inner:
                    size = self._new_size(symbol, known)
                    item = self._add(aten._local_scalar_dense.default, (given[numbers[outer]],), size, origin)
                    ir.add_mark(item, ir.Mark.FINDS_A_SIZE)
                    inner[outer] = size.node.expr
            path.sizes = {symbol: inner[outer] for symbol, outer in path.sizes.items()}

        retyped: dict[Node, Node] = {}
        for path in paths:
            for old in dict.fromkeys(self._list_inputs_of_rest(path)):
                if (x := path.copies[old]) not in retyped:
                    # A path may have fixed a size at a later fork, so its own shape holds only once it is alone.
                    shape, names = (
                        (_shape(ir.value(old)), path.sizes) if len(paths) == 1 else (_shape(ir.value(x)), inner)
                    )
                    retyped[x] = self._retype(given[x], [size.xreplace(names) for size in shape], origin)
                path.copies[old] = retyped[x]
            path.copies = {old: new for old, new in path.copies.items() if old.op != "get_attr"}

    def _retype(self, x: Node, shape: Sequence[Any], origin: Origin) -> Node:
        if tuple(shape) == _shape(ir.value(x)):
            return x
        value = self._tensor([self._number(size) for size in shape], ir.value(x).dtype)
        copy = self._add(aten.clone.default, (x,), value, origin)
        ir.add_mark(copy, ir.Mark.FINDS_A_SIZE)
        return copy

    def _name_sizes(self, result: Any, origin: Origin) -> Any:
        """Give each size of a body's result a symbol, since torch finds no bounds for a formula there."""
        if not (isinstance(result, Node) and isinstance(ir.value(result), torch.Tensor)):
            return result

        def name(size: Any) -> Any:
            return (
                size
                if size.is_Atom
                else symbols.new_size_from_data(self._env, *symbols.find_bounds(size, self._env)).node.expr
            )

        return self._retype(result, [name(size) for size in _shape(ir.value(result))], origin)

    def _write_to_the_end(self, path: Path) -> list[Any]:
        """Write the rest of one path, behind a check of each guard that its trace has made, such as an even size."""
        known = symbols.Knowledge.of(path.env)
        for condition in list_assumptions(path.env):
            bounds = {symbol: known.find_bounds(symbol) for symbol in condition.free_symbols}
            is_open = condition not in [fork.condition for fork in path.forks] and set(bounds) <= set(path.sizes)
            if is_open and find_sizes([sympy.Not(condition)], bounds, {}) is not None:
                holds = symbols.as_sym_bool(condition.xreplace(path.sizes), self._env)
                flag = self._add(
                    aten.scalar_tensor.default, (holds,), self._tensor([], torch.bool), Origin(), dtype=torch.bool
                )
                self._add(
                    ir.CHECK, (flag, f"the branch at {path.forks[-1].line} was traced for other sizes"), (), Origin()
                )
        for old in path.list_unwritten():
            if not _is_marker(old):
                self._copy(old, path, known)
        return [path.copies[x] if isinstance(x, Node) else x for x in self._list_results(path)]

    def _list_results(self, path: Path) -> list[Any]:
        """Return the new value of each placeholder that any path writes to, and then the path's results."""
        by_name = {node.name: node for node in ir.placeholders(path.method.graph)}
        if missing := [name for name in self._method.written if name not in by_name]:
            raise _refuse(path.forks[0], f"only one side has {missing[0]}")
        writes = path.method.writes
        return [*(writes.get(by_name[name], by_name[name]) for name in self._method.written), *path.method.results]

    def _merge_result(self, a: Any, b: Any, fork: Fork) -> Any:
        """Return the value of a result of the `cond`. A size on which the sides do not agree depends on data."""
        if not isinstance(a, Node) and not isinstance(a, ir.SYMBOLIC) and type(a) is type(b) and a == b:
            return a
        x, y = (ir.value(one) if isinstance(one, Node) else one for one in (a, b))
        if not (
            isinstance(x, torch.Tensor) and isinstance(y, torch.Tensor) and (x.dtype, x.dim()) == (y.dtype, y.dim())
        ):
            raise _refuse(fork, f"one side returns {_describe(x)} where the other returns {_describe(y)}")
        shape = []
        for pair in zip(_shape(x), _shape(y), strict=True):
            lows, highs = zip(*(symbols.find_bounds(size, self._env) for size in pair), strict=True)
            shape.append(
                lows[0] if min(lows) == max(highs) else symbols.new_size_from_data(self._env, min(lows), max(highs))
            )
        return self._tensor(shape, x.dtype)

    def _copy(self, old: Node, path: Path, known: symbols.Knowledge) -> Node:
        """Copy a node of the path. Each symbol that it is the first to have gets the bounds that are `known`."""
        new = path.copies[old] = self._graph.node_copy(old, path.copies.__getitem__)
        if (body := ir.body(old)) is not None:
            writer = _Writer(self._method, Graph(), self._outer_id)
            inside = replace(path, copies={})
            for node in body.nodes:
                writer._copy(node, inside, known)
            ir.set_body(new, writer._graph)
        new.args, new.kwargs = map_aggregate((new.args, new.kwargs), lambda x: self._convert(x, path, known))
        ir.set_value(new, pytree.tree_map(lambda x: self._convert(x, path, known), ir.value(old)))
        if old.op == "call_function" or (old.op == "placeholder" and len(ir.identity(old)) > 1):
            ir.set_identity(new, (*self._outer_id, *ir.identity(old)[1:]))
        return new

    def _convert(self, leaf: Any, path: Path, known: symbols.Knowledge) -> Any:
        if isinstance(leaf, torch.Tensor):
            return self._tensor([self._convert(size, path, known) for size in leaf.shape], leaf.dtype)
        if not isinstance(leaf, ir.SYMBOLIC):
            return leaf
        expr = leaf.node.expr
        for symbol in sorted(expr.free_symbols - set(path.sizes), key=str):
            path.sizes[symbol] = self._new_size(symbol, known).node.expr
        return symbols.as_number(expr.xreplace(path.sizes), leaf.node.pytype, self._env)

    def _new_size(self, symbol: sympy.Symbol, known: symbols.Knowledge) -> Any:
        if not symbol.is_integer:
            return self._env.create_unbacked_symfloat()
        low, high = known.find_bounds(symbol)
        # Export reports "from 2" for what it means to hold from 1.
        return symbols.new_size_from_data(
            self._env, 1 if low == 2 and not symbols.depends_on_data(symbol) else low, high
        )

    def _number(self, expr: sympy.Basic) -> Any:
        return symbols.as_number(expr, int, self._env)

    def _tensor(self, shape: Sequence[Any], dtype: torch.dtype) -> torch.Tensor:
        with self._method.fake_mode:
            return torch.empty(shape, dtype=dtype)

    def _add(self, op: Any, args: tuple[Any, ...], result: Any, origin: Origin, **kwargs: Any) -> Node:
        node = self._graph.call_function(op, args, kwargs)
        ir.set_value(node, result)
        ir.set_source(node, (*self._outer_id, f"fork{next(self._numbers)}"), origin)
        return node


def _is_marker(node: Node) -> bool:
    return ir.is_check(node) and ir.message_of(node).startswith(MARKER)


def _is_ready(node: Node, path: Path) -> bool:
    """Return whether the node's operands have been written, and the sizes that it does not find itself."""
    has_operands = all(x in path.copies for x in node.all_input_nodes)
    return has_operands and (ir.is_getitem(node) or ir.symbols(node) - ir.found_sizes(node) <= set(path.sizes))


def _list_needed(last: Node, path: Path) -> set[Node]:
    """Return the node, and those that give its operands and its sizes, and so on."""
    finders, needed = ir.find_size_sources(path.method.graph), {last}
    for node in reversed(path.method.graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes, (finders[size] for size in ir.symbols(node) if size in finders))
            needed.update(ir.getitems(node))
    return needed


def _form(node: Node) -> Hashable:
    """Return what two nodes must have in common to be the same step of two traces."""
    if (data := ir.constant(node)) is not None:
        return data.shape, data.dtype
    return node.target, ir.origin(node).source if ir.has_origin(node) else None


def _group_by_form(path: Path) -> dict[Hashable, list[Node]]:
    groups: dict[Hashable, list[Node]] = {}
    for node in path.list_unwritten():
        groups.setdefault(_form(node), []).append(node)
    return groups


def _find_twin(node: Node, leader: Path, path: Path, candidates: Sequence[Node]) -> Node | None:
    """Return the first node of the path that computes what the leader's does."""
    for other in candidates:
        if other in path.copies or ir.body(other) is not None or not _is_ready(other, path):
            continue
        if (data := ir.constant(node)) is not None:
            if torch.equal(data, ir.constant_data(other)):
                return other
        elif _translate(node, leader) == _translate(other, path):
            return other
    return None


def _translate(node: Node, path: Path) -> str:
    """Describe an op's arguments and shapes in the terms of the new graph. A size that it finds has no name."""
    names = dict.fromkeys(ir.found_sizes(node), sympy.Symbol("found")) | path.sizes

    def translate(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return [translate(size) for size in leaf.shape]
        if isinstance(leaf, ir.SYMBOLIC):
            return leaf.node.expr.xreplace(names)
        return id(path.copies[leaf]) if isinstance(leaf, Node) else leaf

    return repr(pytree.tree_map(translate, (node.args, node.kwargs, ir.value(node))))


def _match_sizes(old: Any, new: Any, sizes: dict[sympy.Symbol, Any]) -> None:
    """Take note of what stands for each symbol in a path's value."""
    pairs = zip(_list_numbers(old), _list_numbers(new), strict=True)
    for theirs, ours in pairs:
        if len(theirs.free_symbols) == len(ours.free_symbols) == 1:
            [symbol], [standing] = theirs.free_symbols, ours.free_symbols
            if theirs.xreplace({symbol: standing}) == ours:
                sizes.setdefault(symbol, standing)


def _list_numbers(value: Any) -> list[Any]:
    leaves = [x for x in pytree.tree_leaves(value) if isinstance(x, (torch.Tensor, int, *ir.SYMBOLIC))]
    return [size for x in leaves for size in (_shape(x) if isinstance(x, torch.Tensor) else [ir.expression_of(x)])]


def _shape(x: torch.Tensor) -> tuple[Any, ...]:
    return tuple(map(ir.expression_of, x.shape))


def _describe(result: Any) -> str:
    return f"a {result.dtype} tensor of {result.dim()} dims" if isinstance(result, torch.Tensor) else repr(result)


def _refuse(fork: Fork, reason: str) -> LowerkitError:
    return LowerkitError(
        f"the model branches on a size at {fork.line}, and a program cannot have both sides: {reason}. Have them "
        "return tensors of the same dtypes and numbers of dims."
    )
