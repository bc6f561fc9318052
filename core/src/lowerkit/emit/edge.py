"""Has ExecuTorch emit the skeletons, and corrects what it emits."""

from collections.abc import Mapping

from lowerkit.emit.container import Emitted
from lowerkit.emit.entry_checks import check_sizes, check_state_is_shared
from lowerkit.emit.skeleton import Skeleton
from lowerkit.errors import LowerkitError, summary
from lowerkit.ir.conditions import answer_as_for_any_size
from lowerkit.runtime.signature.signature import Signature
from lowerkit.upstream import emitter
from lowerkit.upstream.plans import correct_plan
from lowerkit.upstream.refusals import Prologue, finish_refusals
from lowerkit.upstream.symbols import undecided_conditions_go_to


def emit_skeletons(
    skeletons: Mapping[str, Skeleton], signatures: Mapping[str, Signature] = {}, *, will_be_linked: bool = False
) -> Emitted:
    """Return a program with a method for each skeleton. One that has a signature checks its calls against that."""
    try:
        with undecided_conditions_go_to(answer_as_for_any_size):
            output = emitter.emit(
                {name: skeleton.program for name, skeleton in skeletons.items()}, will_be_linked=will_be_linked
            )
    except Exception as error:
        raise LowerkitError(f"ExecuTorch cannot emit the ops outside the delegates: {summary(error, 3)}") from error
    plans = output.program.execution_plan
    for plan in plans:
        correct_plan(plan, skeletons[plan.name].nhwc_inputs, skeletons[plan.name].nhwc_outputs)

    prologues = {plan.name: Prologue(plan) for plan in plans}
    check_state_is_shared(prologues, plans, _find_partners(skeletons), output.state)
    for plan in plans:
        if plan.name in signatures:
            check_sizes(prologues[plan.name], plan, signatures[plan.name])
    shifts = {name: prologue.insert() for name, prologue in prologues.items()}
    checks = {plan.name: messages for plan in plans if (messages := finish_refusals(plan))}

    instructions = {
        skeletons[name].sources[handle]: place + shifts[name]
        for name, places in output.instructions.items()
        for handle, place in places.items()
    }
    lasting_payloads = {payload for skeleton in skeletons.values() for payload in skeleton.lasting_payloads}
    return Emitted(output.program, output.state, instructions, lasting_payloads, checks)


def _find_partners(skeletons: Mapping[str, Skeleton]) -> dict[str, list[str]]:
    """Return for each method the others with which it shares state."""
    state = {name: set(skeleton.program.graph_signature.buffers) for name, skeleton in skeletons.items()}
    return {name: [other for other in state if other != name and state[name] & state[other]] for name in state}
