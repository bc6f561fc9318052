"""Finds the op for which a program fails, and restricts placement so that the next build does not."""

import bisect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from torch.fx import Node

from lowerkit import ir
from lowerkit.backends.backend import PORTABLE
from lowerkit.devices.device import Device
from lowerkit.driver.building import ProgramBuilder
from lowerkit.driver.debugging import Debugger
from lowerkit.driver.method import Prepared
from lowerkit.driver.prepare import prepare
from lowerkit.driver.repair_budget import Budget, BudgetSpent
from lowerkit.emit.build import Build
from lowerkit.emit.compile import BackendFailed
from lowerkit.errors import DeviceError, LowerkitError
from lowerkit.ir.quantized import DEQUANTIZE, QUANTIZE
from lowerkit.passes.decompositions.matrix_factors import gives_vectors_of_either_sign
from lowerkit.placement.place import Placement
from lowerkit.placement.restrictions import Restrictions
from lowerkit.settings import Request, Verify
from lowerkit.targets.releases import Release
from lowerkit.verify.calls import Kind, Probe
from lowerkit.verify.one_op import OneOp, isolate_ops
from lowerkit.verify.verifier import VerificationFailed, Verifier
from lowerkit.wording import counted

# After this number of wrong ops of one kind, a backend is not trusted with the others of that kind.
_FAULTS_OF_A_KIND = 3
# A message names at most this number of ops.
_OPS_NAMED = 5


@dataclass(frozen=True)
class Demotion:
    """An op that was taken off its backend, or for the portable kernels taken apart."""

    node: Node
    backend: str
    reason: str
    reproducer: Path | None


@dataclass(frozen=True)
class Failure:
    """A placement of the methods that did not give a correct program."""

    placements: Sequence[Placement]
    reason: str
    # There is no build if a backend failed to compile, and no call if the program failed before its first.
    build: Build | None = None
    call: Probe | None = None

    @classmethod
    def from_error(cls, error: BackendFailed | VerificationFailed, placements: Sequence[Placement]) -> "Failure":
        if isinstance(error, VerificationFailed):
            return cls(placements, str(error), error.build, error.call)
        return cls(placements, str(error))


class _Incurable(Exception):
    """No placement gives a program that passes the call."""

    def __init__(self, finding: str, reason: str, advice: str) -> None:
        super().__init__(f"{finding}: {reason}. {advice}")
        self.finding = finding


class Repairer:
    """Repairs the failures of one lowering, and remembers what it did for the report.

    Attributes:
        widened: The ops that are kept in float32 on a backend that computes in less, and why.
        warnings: These tell of the ops that were taken off a backend, or lost a form, without a trial of their own.
    """

    def __init__(self, methods: Sequence[Prepared], verifier: Verifier, settings: Verify) -> None:
        self._methods, self._verifier, self._reproducers = methods, verifier, settings.reproducers
        self.demoted: list[Demotion] = []
        self.widened: dict[Node, str] = {}
        self.warnings: list[str] = []
        self._budget = Budget()
        # This says how far the present search has come.
        self._lead = ""

    def repair(self, failure: Failure, restrictions: Restrictions) -> None:
        """Add the restrictions that remove one fault, or raise a LowerkitError if none can."""
        self._lead = ""
        try:
            self._budget.spend("looking at a failure")
            self._cure(failure, restrictions)
        except BudgetSpent as spent:
            if not (failure.call and failure.call.kind is Kind.EXTREME):
                raise LowerkitError(self._sum_up(failure, str(spent))) from None
            self._verifier.give_up_on(failure.call, f"repair has stopped after {spent}: {failure.reason}")
        finally:
            self._budget.hide_progress()

    def _sum_up(self, failure: Failure, spent: str) -> str:
        """Return what repair has learned, for when it cannot go on."""
        sentences = [f"repair has stopped after {spent}, and the program is still wrong: {failure.reason}."]
        if self.demoted:
            ops = [f"{ir.describe(one.node)} on {one.backend}" for one in self.demoted[:_OPS_NAMED]]
            more = f", and {len(self.demoted) - _OPS_NAMED} more" if len(self.demoted) > _OPS_NAMED else ""
            sentences.append(f"It had found {counted(len(self.demoted), 'op')} at fault: {'; '.join(ops)}{more}.")
        if self.widened:
            sentences.append(f"It had kept {counted(len(self.widened), 'op')} in float32.")
        advice = "Keep the ops at fault off their backend with backend(name, skip=[...]), or try another backend."
        return " ".join(filter(None, [*sentences, self._lead, advice]))

    def _cure(self, failure: Failure, restrictions: Restrictions) -> None:
        if self._use_usual_forms(failure, restrictions) or self._widen(failure, restrictions):
            return
        try:
            self._demote(failure, restrictions)
        except DeviceError:
            raise
        except (_Incurable, LowerkitError) as error:  # The second comes from a trial program that cannot be built.
            if not (failure.call and failure.call.kind.is_derived):
                raise LowerkitError(str(error)) from error.__cause__
            finding = error.finding if isinstance(error, _Incurable) else "the op at fault was not found"
            self._verifier.give_up_on(failure.call, f"{finding}: {failure.reason}")

    def _use_usual_forms(self, failure: Failure, restrictions: Restrictions) -> bool:
        """Give each op its usual form if that cures the failure, and return whether it does."""
        if not (failure.build and any(compiled.has_unusual_forms for compiled in failure.build.compiled.values())):
            return False
        if self._attempt(_with_usual_forms(restrictions), failure.call, "giving each op its usual form"):
            return False
        restrictions.usual_forms_only = True
        self.warnings.append(f"each op keeps its usual form, since with faster ones {failure.reason}")
        return True

    def _widen(self, failure: Failure, restrictions: Restrictions) -> bool:
        """Keep ops in float32 if that cures the failure, and return whether it does."""
        if not (failure.build and failure.call):
            return False

        def passes_with(nodes: Sequence[Node]) -> bool:
            return self._attempt(_with_float32(restrictions, nodes), failure.call, "keeping ops in float32") is None

        reasons = self._verifier.find_ops_to_widen(failure.build, failure.call, passes_with)
        for node in reasons:
            restrictions.keep_float32(ir.identity(node))
        self.widened |= reasons
        return bool(reasons)

    def _demote(self, failure: Failure, restrictions: Restrictions) -> None:
        # What float32 does not cure is looked for in float32, where rounding cannot be taken for it. The same
        # goes for the usual forms.
        every_op = [node for placement in failure.placements for node in placement.method.ops()]
        backend, node = self._find_culprit(failure, _with_usual_forms(_with_float32(restrictions, every_op)))
        if any(
            (earlier.backend, ir.identity(earlier.node)) == (backend, ir.identity(node)) for earlier in self.demoted
        ):
            raise _Incurable(
                f"ExecuTorch's kernel for {ir.describe(node)} cannot compute it, and nothing else can",
                failure.reason,
                "Write that step with other ops or dtypes.",
            )
        if backend == PORTABLE:
            restrictions.force_decomposition(ir.identity(node))
        else:
            restrictions.keep_off(backend, ir.identity(node), f"demoted by verification: {failure.reason}", "demoted")
        self.demoted.append(Demotion(node, backend, failure.reason, self._save_reproducer(node, failure)))
        self._distrust_its_kind(backend, node, failure, restrictions)

    def _distrust_its_kind(self, backend: str, culprit: Node, failure: Failure, restrictions: Restrictions) -> None:
        """A wrong rule is wrong in each layer, and a search for each would take as long as the model is deep."""
        faults = sum((one.backend, one.node.target) == (backend, culprit.target) for one in self.demoted)
        others = [
            node
            for name, node in _list_suspects(failure.placements)
            if (name, node.target) == (backend, culprit.target) and ir.identity(node) != ir.identity(culprit)
        ]
        if faults < _FAULTS_OF_A_KIND or not others:
            return
        reason = f"verification demoted {faults} ops of this kind"
        for node in others:
            restrictions.keep_off(backend, ir.identity(node), reason, "demoted")
        self.warnings.append(
            f"every other {ir.op_name(culprit)} ({len(others)}) was taken off {backend} too, since {reason}"
        )

    def _find_culprit(self, failure: Failure, restrictions: Restrictions) -> tuple[str, Node]:
        """Return the first op whose delegation turns a passing program into a failing one, with its backend."""
        suspects = _list_suspects(failure.placements)
        backends = {backend.name for method in self._methods for backend in method.backends}
        without_delegates = failure
        first, last = 0, len(suspects)

        def fails_with(count: int) -> bool:
            """Return whether the program fails if only the first `count` suspects are delegated."""
            nonlocal without_delegates, first, last
            trial = restrictions.copy()
            for _, node in suspects[count:]:
                for backend in backends:
                    trial.keep_off(backend, ir.identity(node), "held back")
            outcome = self._attempt(trial, failure.call, f"{counted(last - first, 'op')} under suspicion")
            first, last = (first, count) if outcome else (count, last)
            if first < last:
                ends = " to ".join(ir.describe(suspects[place][1]) for place in dict.fromkeys([first, last - 1]))
                self._lead = f"The search for the next had narrowed to {counted(last - first, 'delegated op')}: {ends}."
            if outcome and count == 0:
                without_delegates = outcome
            return outcome is not None

        count = bisect.bisect_left(range(len(suspects)), True, key=fails_with)
        if count == 0:
            return PORTABLE, self._find_faulty_kernel(without_delegates)
        return suspects[count - 1]

    def _find_faulty_kernel(self, failure: Failure) -> Node:
        """For a program that fails with no delegate, return the first op that also fails by itself."""
        self._lead = "It fails with no op delegated too."
        graphs = [placement.method for placement in failure.placements]
        if difference := self._verifier.compare_graphs(graphs, failure.call):
            if ops := sorted({str(op) for method in self._methods for op in method.context.decompositions}):
                finding = f"the function that decompositions= gives for {' or '.join(ops)} changes the result"
                raise _Incurable(finding, difference, "Compare it with the op in PyTorch.")
            if node := next(filter(gives_vectors_of_either_sign, self._list_exported_ops()), None):
                finding = f"{ir.describe(node)} may give a vector the other sign than PyTorch does, which is as right"
                raise _Incurable(finding, difference, "Fix each sign in the model, as by that of its largest element.")
            raise _Incurable(
                "the passes have changed what the model computes",
                difference,
                "That is a bug in lowerkit or in a backend's pass. LOWERKIT_DUMP=folder shows the graph after each.",
            )
        first_of_each_form: dict[str, Node] = {}

        def is_worth_trying(node: Node) -> bool:
            """Of the ops with the same types and arguments, one stands for all."""
            form = repr([node.target, *(ir.value(x) if isinstance(x, Node) else x for x in ir.leaves(node))])
            return not ir.is_random(node) and first_of_each_form.setdefault(form, node) is node

        for node, one_op in isolate_ops(graphs, self._verifier.calls_until(failure.call), is_worth_trying).items():
            self._budget.spend(f"{ir.op_name(node)} by itself", is_whole_program=False)
            if one_op.inputs and _fails_alone(one_op, self._verifier.device, self._methods[0].request.runtime):
                return node
        raise _Incurable(
            "verification failed with no op delegated, and no single op is at fault",
            failure.reason,
            "If that error is acceptable, pass verify=lowerkit.Verify(tolerance=...).",
        )

    def _list_exported_ops(self) -> list[Node]:
        return [node for method in self._methods for node in method.context.exported.ops()]

    def _save_reproducer(self, node: Node, failure: Failure) -> Path | None:
        if not self._reproducers:
            return None
        graphs = [placement.method for placement in failure.placements]
        isolated = isolate_ops(
            graphs, self._verifier.calls_until(failure.call), lambda other: ir.identity(other) == ir.identity(node)
        )
        if not isolated:  # The op is in a branch that no call took.
            return None
        path = Path(self._reproducers, ".".join(ir.identity(node)).replace("/", "_") + ".pt2")
        next(iter(isolated.values())).save(path)
        return path

    def _attempt(self, restrictions: Restrictions, call: Probe | None, activity: str) -> Failure | None:
        self._budget.spend(activity)
        return _attempt(self._methods, self._verifier, restrictions, call)


def _attempt(
    methods: Sequence[Prepared], verifier: Verifier, restrictions: Restrictions, call: Probe | None = None
) -> Failure | None:
    """Build a program only to learn whether it fails, on this call or on any. One that cannot run here passes."""
    builder = ProgramBuilder(methods, restrictions)
    try:
        verifier.verify(builder.build(), call)
    except (BackendFailed, VerificationFailed) as error:
        return Failure.from_error(error, builder.placements)
    return None


def _with_float32(restrictions: Restrictions, nodes: Iterable[Node]) -> Restrictions:
    restrictions = restrictions.copy()
    for node in nodes:
        restrictions.keep_float32(ir.identity(node))
    return restrictions


def _with_usual_forms(restrictions: Restrictions) -> Restrictions:
    restrictions = restrictions.copy()
    restrictions.usual_forms_only = True
    return restrictions


def _list_suspects(placements: Sequence[Placement]) -> list[tuple[str, Node]]:
    """List the delegated ops in the order in which they run, each with its backend."""
    suspects = []
    for placement in placements:
        for step in placement.partitions():
            for node in step.nodes:
                # A conversion that was claimed with another op is no more than the type of that op's tensor.
                is_a_type = node in placement.followers and node.target in (QUANTIZE, DEQUANTIZE)
                if not ir.is_getitem(node) and not is_a_type:
                    suspects.append((str(step.backend), node))
    return suspects


def _fails_alone(one_op: OneOp, device: Device, runtime: Release) -> bool:
    """Return whether a program of just this op fails on the portable kernels."""
    [method], state = prepare([Request("forward", one_op, one_op.inputs, {}, runtime=runtime)], Debugger(), device)
    verifier = Verifier([method.reference], state, device, derives_inputs=False)
    return _attempt([method], verifier, Restrictions()) is not None
