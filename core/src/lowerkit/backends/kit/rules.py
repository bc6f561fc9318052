"""One function for each op, which both decides and emits.

"Is it supported?" is answered by running the op's rule on a builder that is then thrown away, with
the operands in the formats that they will really have. So a claim and its emitter cannot disagree.
"""

import inspect
import operator
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, NoReturn, Protocol, TypeVar

import torch
from torch.fx import Graph, Node

from lowerkit import ir
from lowerkit.backends.hookspecs import Claim, Decline, DeclineKind, Int8, Partition
from lowerkit.backends.kit import layouts
from lowerkit.backends.kit.layouts import CONTIGUOUS, Layout
from lowerkit.ir.quantized import QParams, QuantizedWeight
from lowerkit.ir.types import Formats, Order, Size, Symbolic, TensorType, contiguous, example, size_of, type_of
from lowerkit.upstream.pytorch import Op, pytree, schema

V = TypeVar("V", bound=TensorType)
F = TypeVar("F", bound=Callable[..., Any])

_DIM_ARGUMENTS = frozenset({"dim", "dims", "dim0", "dim1"})


class Unsupported(Exception):
    """This ends a rule. Its message is the reason in the report."""

    def __init__(self, decline: Decline) -> None:
        super().__init__(decline.reason)
        self.decline = decline


def refuse(reason: str, *, kind: DeclineKind = "limit") -> NoReturn:
    """End the rule, and decline its op for this reason."""
    raise Unsupported(Decline(reason, kind=kind))


def require(condition: object, reason: str, *, kind: DeclineKind = "limit") -> None:
    """Decline the op for this reason, unless the condition holds."""
    if not condition:
        refuse(reason, kind=kind)


def static(size: Size, reason: str) -> int:
    """Return the size as an int. A dynamic one declines the op."""
    return size if isinstance(size, int) else refuse(reason, kind="dynamic_size")


class Builder(Protocol[V]):
    """A backend's graph builder subclasses this. Its values are frozen `TensorType` dataclasses."""

    def input(self, tensor: TensorType) -> V:
        """Return the next argument of the delegate call."""

    def constant(self, data: torch.Tensor, *, shared: bool = False) -> V:
        """Return a tensor that is known at lowering time. See `Partition.shared`."""

    def quantized_constant(self, data: torch.Tensor, weight: QuantizedWeight, *, shared: bool = False) -> V:  # noqa: ARG002
        """Return a constant of the floats `data`. A builder that stores the integers behind them overrides this."""
        return self.constant(data, shared=shared)

    def arrange(self, x: V, order: Order) -> V:
        """Return the same tensor with its dims in this order in memory."""

    def resolve(self, size: Symbolic) -> Size:
        """Return a dynamic size as the rules see it. A builder of a graph for one enumerated size returns a number."""
        return size


@dataclass(frozen=True)
class _Rule:
    function: Callable[..., Any]
    layout: Layout
    symbolic: Collection[str]
    preserve: bool
    int8: Int8 | QParams | None
    # This is the number of the op's arguments that the function takes.
    arity: int
    wants_graph: bool
    wants_out: bool


class Rules(Generic[V]):
    """A backend's rules, from which its hooks take their answers."""

    def __init__(self, builder: Callable[[], Builder[V]]) -> None:
        self._builder = builder
        self._rules: dict[Any, _Rule] = {}

    def __call__(
        self,
        *ops: Op,
        layout: Layout = CONTIGUOUS,
        symbolic: Collection[str] = (),
        preserve: bool = False,
        int8: Int8 | QParams | None = None,
    ) -> Callable[[F], F]:
        """Register a function as the rule for `ops`.

        It takes the op's arguments in the order of the schema, with defaults filled in, short lists
        repeated and negative dims counted from the front. An argument past its last parameter must
        have its default, or the op is declined. A first parameter named `graph` gets the builder,
        and a keyword `out` the type of the result.
        For an op with several results it returns a sequence, with None for those it cannot give.

        Args:
            layout: In which order the result is held.
            symbolic: The arguments, by their names in the schema, that may hold a `Symbolic` size.
            preserve: Whether to ask the core to keep these ops whole.
            int8: How the backend runs them quantized, if it does.
        """

        def register(function: F) -> F:
            parameters = inspect.signature(function).parameters
            wants_graph = next(iter(parameters)) == "graph"
            positional = [name for name, p in parameters.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
            arity = len(positional) - 1 if wants_graph else len(positional)
            for op in ops:
                if op in self._rules:
                    raise ValueError(f"{op} has two rules")
                self._rules[op] = _Rule(
                    function, layout, symbolic, preserve, int8, arity, wants_graph, "out" in parameters
                )
            return function

        return register

    @property
    def ops(self) -> list[Op]:
        return list(self._rules)

    @property
    def functions(self) -> dict[Op, Callable[..., Any]]:
        return {op: rule.function for op, rule in self._rules.items()}

    @property
    def ops_to_preserve(self) -> list[Op]:
        return [op for op, rule in self._rules.items() if rule.preserve]

    def int8_role(self, node: Node) -> Int8 | QParams | None:
        """Return how the op runs in int8, as its rule says. This is the `role` of a `Quantizer`."""
        return self._rules[node.target].int8 if node.target in self._rules else None

    def infer_formats(self, graph: Graph, formats: Formats, elsewhere: Collection[Node]) -> None:
        """Fill in the formats from the rules' layouts. This is a `FormatPass`."""
        layouts.infer(graph, {op: rule.layout for op, rule in self._rules.items()}, formats, elsewhere)

    def support(self, node: Node, formats: Formats, builder: Callable[[], Builder[V]] | None = None) -> Claim | Decline:
        """Answer `lowerkit_op_support` by a dry run of the op's rule.

        `builder` stands in for the usual one, where the backend's options change what it takes.
        """
        nodes = (node, *ir.getitems(node))
        inputs = tuple(operand for operand in node.all_input_nodes if ir.constant(operand) is None)
        return self._dry_run(Partition(nodes, inputs, (), formats), builder) or Claim((node,))

    def emit(self, partition: Partition, builder: Builder[V]) -> list[V]:
        """Run the rules of a partition, and return its outputs."""
        values: dict[Node, Any] = {}
        inside = set(partition.nodes)
        for node in partition.inputs:
            order = layouts.type_in_format(node, partition.formats).order
            values[node] = builder.arrange(
                builder.input(_resolve(self._result_type(node, None, inside), builder)), order
            )
        for node in partition.nodes:
            for operand in node.all_input_nodes:
                if operand not in values and (data := ir.constant(operand)) is not None:
                    values[operand] = _add_constant(builder, operand, data, shared=operand in partition.shared)
            if node.target is operator.getitem:
                results, index = ir.map_arguments(node, lambda x: values.get(x, x))[0]
                result: Any = results[index]
                require(result is not None, f"its result {index} is used, which this backend does not compute")
            else:
                run = partial(self._apply, node, builder, values, partition.formats, inside)
                result = self.around_rule(node, builder, run)
            if isinstance(ir.value(node), torch.Tensor):
                result = _conform(result, _resolve(layouts.type_in_format(node, partition.formats), builder), builder)
            values[node] = result
        return [builder.arrange(values[node], contiguous(values[node].rank)) for node in partition.outputs]

    def around_rule(self, node: Node, builder: Builder[V], run: Callable[[], Any]) -> Any:  # noqa: ARG002
        """Call `run`, which runs the node's rule. A subclass may do something before or after it."""
        return run()

    def _dry_run(self, partition: Partition, builder: Callable[[], Builder[V]] | None) -> Decline | None:
        """Run the partition's rules on a new builder, and return why they decline it, if they do."""
        for node in partition.nodes:
            if node.target not in self._rules and node.target is not operator.getitem:
                return Decline(f"no rule for {ir.op_name(node)}", kind="missing_op")
        try:
            self.emit(partition, (builder or self._builder)())
        except Unsupported as refusal:
            return refusal.decline
        return None

    def _result_type(self, node: Node, order: Order | None, _inside: Collection[Node]) -> TensorType:
        """Return the type of the node's first result."""
        return type_of(ir.tensors(ir.value(node))[0], order)

    def _apply(
        self, node: Node, builder: Builder[V], values: Mapping[Node, Any], formats: Formats, inside: Collection[Node]
    ) -> Any:
        rule = self._rules[node.target]
        named = {
            name: _map_items(given, lambda x: builder.resolve(x) if isinstance(x, Symbolic) else x)
            for name, given in _normalize_arguments(node).items()
        }
        defaults = {parameter.name: parameter.default_value for parameter in schema(node.target).arguments}
        for name, given in list(named.items())[rule.arity :]:
            is_harmless = name in ir.PLACEMENT_ARGUMENTS or given == defaults[name]
            require(is_harmless, f"{name}={'a tensor' if isinstance(given, Node) else given} is not supported")
        for name, given in named.items():
            dynamic = any(isinstance(leaf, (Symbolic, *ir.SYMBOLIC)) for leaf in pytree.tree_leaves(given))
            require(not dynamic or name in rule.symbolic, f"{name} depends on a dynamic size", kind="dynamic_size")
        arguments = [_map_items(given, lambda x: values[x] if isinstance(x, Node) else x) for given in named.values()]
        keywords = (
            {"out": _resolve(self._result_type(node, formats.get(node), inside), builder)} if rule.wants_out else {}
        )
        if rule.wants_graph:
            return rule.function(builder, *arguments[: rule.arity], **keywords)
        return rule.function(*arguments[: rule.arity], **keywords)


def _resolve(tensor: TensorType, builder: Builder[V]) -> TensorType:
    if tensor.is_static():
        return tensor
    return replace(
        tensor, shape=tuple(size if isinstance(size, int) else builder.resolve(size) for size in tensor.shape)
    )


def _add_constant(builder: Builder[V], node: Node, data: torch.Tensor, *, shared: bool) -> V:
    if weight := ir.quantized_weight(node):
        return builder.quantized_constant(data, weight, shared=shared)
    return builder.constant(data, shared=shared)


def _normalize_arguments(node: Node) -> dict[str, Any]:
    """Return the op's arguments by name, in the form that `Rules.__call__` promises to a rule."""
    named = {name: _map_items(given, size_of) for name, given in ir.arguments(node).items()}
    # `unsqueeze` and `stack` count their dim in the result, reductions in the operand.
    rank = max(1, *(x.dim() for x in ir.tensors([ir.value(node), *map(ir.value, node.all_input_nodes[:1])])))
    for parameter in schema(node.target).arguments:
        given = named[parameter.name]
        if parameter.N and isinstance(given, int):
            given = [given]
        if parameter.name in _DIM_ARGUMENTS:
            given = _map_items(given, lambda dim: dim % rank if isinstance(dim, int) else dim)
        elif parameter.N and isinstance(given, list) and len(given) == 1:
            given = given * parameter.N
        named[parameter.name] = given
    return named


def _map_items(given: Any, function: Callable[[Any], Any]) -> Any:
    """Apply the function to an argument, or to each of its items if it is a list."""
    return [function(item) for item in given] if isinstance(given, list | tuple) else function(given)


def _conform(result: V, wanted: TensorType, builder: Builder[V]) -> V:
    """Check a rule's result against PyTorch's, and hold it in the inferred order."""

    def agrees(got: Size, want: Size) -> bool:
        # One symbolic size can be written in many ways, so those are compared on the example.
        return example(got) == example(want) and (isinstance(got, Symbolic) or isinstance(want, int))

    fits = result.rank == wanted.rank and all(map(agrees, result.shape, wanted.shape))
    require(fits, f"its result would have shape {list(result.shape)}, where PyTorch's has {list(wanted.shape)}")
    require(
        result.dtype == wanted.dtype,
        f"its result would be {result.dtype}, where PyTorch's is {wanted.dtype}",
        kind="dtype",
    )
    return builder.arrange(replace(result, shape=wanted.shape), wanted.order)
