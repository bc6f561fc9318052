"""Asks one backend which ops of a graph it takes."""

from collections.abc import Collection, Mapping, Sequence

from torch.fx import Graph, Node

from lowerkit import ir
from lowerkit.backends.backend import Backend
from lowerkit.backends.hookspecs import Claim, Decline
from lowerkit.ir.types import Formats
from lowerkit.placement.restrictions import Restrictions

# A delegate would round what is checked, and could not make the check until all of its partition had run.
_PART_OF_A_CHECK = Decline("it serves only a check of the call, which the runtime makes itself", kind="no_gain")


class ClaimCollector:
    """Placement asks about a changing graph many times, so this asks again only where an op's context has changed."""

    def __init__(self, backend: Backend, restrictions: Restrictions) -> None:
        self.backend, self._restrictions = backend, restrictions
        self._answers: dict[tuple[object, ...], Claim | Decline] = {}

    def collect(self, graph: Graph, taken: set[Node]) -> tuple[Formats, dict[Node, Claim | Decline]]:
        """Return the backend's formats, and its answer for each op that no earlier backend has `taken`."""
        nodes = [node for node in ir.ops(graph) if node not in taken]
        withheld = {node: decline for node in nodes if (decline := self._why_withheld(node))}
        withheld |= dict.fromkeys(ir.find_checking_ops(graph), _PART_OF_A_CHECK)
        unavailable = taken | set(withheld)
        elsewhere = set(unavailable)
        formats = self.backend.formats(graph, elsewhere)
        while True:
            answers = self._ask_about_each(nodes, formats, withheld, unavailable)
            # A format must not leak through an op that turned out to run elsewhere.
            elsewhere |= {node for node, answer in answers.items() if isinstance(answer, Decline)}
            before, formats = formats, self.backend.formats(graph, elsewhere)
            if formats == before:
                return formats, answers

    def _why_withheld(self, node: Node) -> Decline | None:
        """Return why the op is not offered to the backend at all."""
        return self._restrictions.why_kept_off(self.backend.name, ir.identity(node)) or self.backend.why_not_asked(node)

    def _ask_about_each(
        self, nodes: Sequence[Node], formats: Formats, withheld: Mapping[Node, Decline], unavailable: Collection[Node]
    ) -> dict[Node, Claim | Decline]:
        answers: dict[Node, Claim | Decline] = {}
        for node in nodes:
            if node in answers:  # It was claimed together with an earlier op.
                continue
            answer = withheld.get(node) or self._ask(node, formats)
            if isinstance(answer, Decline):
                answers[node] = answer
            elif any(other in unavailable or isinstance(answers.get(other), Claim) for other in answer.nodes):
                answers[node] = Decline("it can only run together with an op that runs elsewhere", kind="neighbour")
            else:
                answers.update(dict.fromkeys(answer.nodes, answer))
        return answers

    def _ask(self, node: Node, formats: Formats) -> Claim | Decline:
        neighbours = (node, *node.all_input_nodes)
        context = (*neighbours, *map(formats.get, neighbours), *ir.getitems(node))
        answer = self._answers.get(context)
        # A claim of several ops depends on more than this context, so it is never reused.
        if answer is None or (isinstance(answer, Claim) and len(answer.nodes) > 1):
            answer = self._answers[context] = self.backend.op_support(node, formats)
        return answer
