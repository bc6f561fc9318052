"""Makes the calls of a verification on the user's own model, and keeps its answers."""

import itertools
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.export import ExportedProgram

from lowerkit.errors import LowerkitError, summary
from lowerkit.ir import MethodGraph, provenance
from lowerkit.ir.evaluate import Observer, Watcher, run
from lowerkit.model_state.restore import RestorePoint, restored_after_calls
from lowerkit.protocols import Scripted
from lowerkit.upstream.pytorch import QUANTIZE, pytree
from lowerkit.verify import calls, control_flow
from lowerkit.verify.attributes import find_drifting_attributes
from lowerkit.verify.calls import Kind, Probe
from lowerkit.verify.control_flow import Branch, Selection, loops_for_long
from lowerkit.verify.derived import Deriver, Variation
from lowerkit.verify.reference import Reference

# A model that keeps something in an attribute is called this number of times more.
_MANY_CALLS = 256
# Those calls end after this number of seconds.
_SECONDS_FOR_MANY_CALLS = 20


class Answers:
    """Calls the user's models, and keeps each call that they take."""

    def __init__(self, methods: Sequence[Reference], state: Mapping[str, torch.Tensor]) -> None:
        self._state = state
        # These are in the order in which the calls must be made.
        self.probes: list[Probe] = []
        # These sentences say what was not tried, and why.
        self.notes: list[str] = []
        # The calls changed these attributes of the model, which are not state.
        self.changed_attributes: Sequence[str] = ()
        # These of them change again with each call.
        self.drifting_attributes: list[str] = []
        self.models = {
            method.name: method.model.module() if isinstance(method.model, ExportedProgram) else method.model
            for method in methods
        }

    def make(self, call: Probe) -> None:
        if objection := self._try(call):
            self.notes.append(f"Not verified on {call.label}, on which the model {objection}")

    def note_drifting_attributes(self, method: Reference, restore_point: RestorePoint) -> bool:
        """Return whether the model has any. This starts the model afresh, so it comes after all other calls."""
        restore_point.reset()
        ask = partial(self._ask, Probe(method, "the example inputs", method.example, Kind.CHOSEN))
        found = []
        with suppress(Exception):  # A method may take its example only after a call to another.
            ask()
            found = find_drifting_attributes(self.models[method.name], restore_point, ask)
        self.drifting_attributes += found
        return bool(found)

    def call_many_times(self, method: Reference) -> None:
        """Keep the answers after many calls, since a model may read its history only once that is full."""
        probes = [probe for probe in self.probes if probe.method is method and probe.kind is not Kind.EXTREME]
        repeated = [Probe(method, f"{probe.label}, after many calls", probe.inputs, Kind.IMPLIED) for probe in probes]
        deadline = time.monotonic() + _SECONDS_FOR_MANY_CALLS
        with suppress(Exception):  # If the model fails, it does so on the call that is kept too.
            for call in itertools.islice(itertools.cycle(repeated), _MANY_CALLS):
                if time.monotonic() < deadline:
                    self._ask(call)
        self.make(repeated[0])

    def try_variation(self, method: Reference, variation: Variation) -> None:
        """Keep the first candidate that is new, and that the model takes."""
        tried = [probe.inputs for probe in self.probes if probe.method is method]
        kind = Kind.TYPICAL if variation.is_typical else Kind.EXTREME
        objections: list[str] = []
        for inputs in variation.candidates:
            if any(_are_equal(inputs, other) for other in tried):
                if not objections:  # An earlier call has covered it.
                    return
                continue
            if not (objection := self._try(Probe(method, variation.label, inputs, kind))):
                return
            objections.append(objection)
            tried.append(inputs)
        self.notes.append(f"Not verified on {variation.label}, on which the model {objections[0]}")

    def reach_branches(self, method: Reference, deriver: Deriver) -> None:
        """Add calls that take the branches which no call has taken yet, and note those for which none is found."""
        if not (names := control_flow.list_branches(method.exported)):
            return
        # For each branch that a call has taken, this says whether it got anything but zeros.
        reached: dict[Branch, bool] = {}
        state: dict[str, torch.Tensor] = {}

        def list_gains(trace: Mapping[Branch, bool]) -> list[Branch]:
            return [one for one in names if one in trace and not reached.get(one) and trace[one] != reached.get(one)]

        for probe in self.probes:
            trace = control_flow.trace_branches(probe.method.exported, probe.inputs, state)
            reached.update({branch: trace[branch] for branch in list_gains(trace)})
        affordable = control_flow.count_affordable_calls(method.exported)
        for count, inputs in enumerate(control_flow.list_candidates(method.exported, deriver)):
            if all(reached.get(one) or (count >= affordable and _is_empty_selection(one)) for one in names):
                break
            if loops_for_long(method.exported, inputs):
                continue
            later_state = dict(state)
            trace = control_flow.trace_branches(method.exported, inputs, later_state)
            gains = list_gains(trace)
            if gains and not self._try(Probe(method, f"inputs for {names[gains[-1]]}", inputs, Kind.EXTREME)):
                reached.update({branch: trace[branch] for branch in gains})
                state = later_state
        for branch, name in names.items():
            # Many a selection cannot be empty, and no note could say what to do about that.
            if not reached.get(branch) and not _is_empty_selection(branch):
                how = " with anything but zeros" if branch in reached else ""
                self.notes.append(f"No call reached {name}{how}. Verify(inputs=...) can add one that does.")

    def follow_script(self, method: Reference, model: Scripted) -> None:
        start = time.perf_counter()
        script = model.write_script(lambda args: method.signature.takes(pytree.tree_leaves(args)))
        seconds = time.perf_counter() - start
        for call in script.calls:
            inputs = method.signature.checked(pytree.tree_leaves(call.args))
            expected = pytree.tree_leaves(call.outputs)
            probe = Probe(method, call.label, inputs, Kind.IMPLIED, expected, seconds, explanation=script.explanation)
            self.probes.append(probe)
        self.notes += script.notes

    def _try(self, call: Probe) -> str:
        """Make the call and keep it. If it is of no use, undo it, and return what the model does on it."""
        is_the_users = call.kind is Kind.CHOSEN or call.inputs is call.method.example
        if not is_the_users and loops_for_long(call.method.exported, call.inputs):
            return "loops for too long."
        state_before = [tensor.clone() for tensor in self._state.values()]
        try:
            probe = self._ask(call)
        except Exception as error:
            line = provenance.users_line(error)
            cause = f" at {line}: {summary(error)}" if line else f": {summary(error)}"
            if call.kind is Kind.CHOSEN:
                raise LowerkitError(f"the model fails in PyTorch on {call.label}{cause}") from error
            objection = f"fails in PyTorch{cause}"
        else:
            if not call.kind.is_derived or self._is_finite(probe, state_before):
                self.probes.append(probe)
                return ""
            objection = "gives NaN or infinity in PyTorch."
        for tensor, value in zip(self._state.values(), state_before, strict=True):
            tensor.copy_(value)
        return objection

    def _ask(self, call: Probe) -> Probe:
        given = pytree.tree_map_only(torch.Tensor, torch.clone, list(call.inputs))  # The model may write to them.
        args, kwargs = pytree.tree_unflatten(given, call.method.input_spec)
        start = time.perf_counter()
        outputs = pytree.tree_leaves(self.models[call.method.name](*args, **kwargs))
        seconds = time.perf_counter() - start
        written_inputs = [given[index] for index in call.method.signature.written]
        # An output may be a view of state, which the next call will change.
        expected = pytree.tree_map_only(torch.Tensor, torch.clone, [*written_inputs, *outputs])
        return replace(call, expected=expected, seconds=seconds)

    def _is_finite(self, probe: Probe, state_before: Sequence[torch.Tensor]) -> bool:
        """Return whether the results and the state are finite, but for the -inf with which a model may hide values."""
        example = next(other for other in self.probes if other.method is probe.method)
        pairs = zip([*probe.expected, *self._state.values()], [*example.expected, *state_before], strict=False)
        for new, old in pairs:
            if not isinstance(new, torch.Tensor | float):
                continue
            values = torch.as_tensor(new)
            if values.isnan().any() or (values.isinf().any() and not torch.as_tensor(old).isinf().any()):
                return False
        return True


def ask_the_model(
    methods: Sequence[Reference],
    more_calls: Mapping[str, Sequence[Any]],
    state: Mapping[str, torch.Tensor],
    *,
    derives_inputs: bool,
) -> Answers:
    """Make all the calls, and leave the models as they were. `state` is their own tensors that they write to."""
    answers = Answers(methods, state)
    unscripted = [method for method in methods if not isinstance(method.model, Scripted)]
    with restored_after_calls(answers.models.values(), state.values()) as restore_point:
        for method in methods:
            for call in calls.list_chosen_calls(method, more_calls.get(method.name, ())):
                answers.make(call)
            for call in () if isinstance(method.model, Scripted) else calls.list_resized_calls(method):
                answers.make(call)
            for call in calls.list_hardest_calls(method):
                answers.make(call)
        # Two more rounds show whether state persists, and whether one method spoils another's.
        for call in calls.list_repeated_calls(unscripted, rounds=2 if state else 0):
            answers.make(call)
        for method in unscripted if derives_inputs else ():
            deriver = Deriver(method)
            for variation in deriver.list_variations():
                answers.try_variation(method, variation)
            answers.reach_branches(method, deriver)
        # Without state the answers must be as at first, unless the calls since have left something in an attribute.
        for call in calls.list_repeated_calls(unscripted, rounds=0 if state else 1):
            answers.make(call)
        # A script's answers come from no call to the model, whose state would then lag behind the program's.
        for method in methods:
            if isinstance(method.model, Scripted):
                answers.follow_script(method, method.model)
        answers.changed_attributes = restore_point.changed_attributes()
        for method in unscripted if answers.changed_attributes else ():
            if answers.note_drifting_attributes(method, restore_point) and not state:
                answers.call_many_times(method)
    return answers


def ask_the_quantized_graphs(probes: Sequence[Probe]) -> list[Probe]:
    """Return the same calls with the graphs' answers. Float methods are run too, as they may share the state."""
    state: dict[str, torch.Tensor] = {}
    answered = []
    for probe in probes:
        inputs, unquantized = list(probe.inputs), probe.unquantized
        if quantization := probe.method.quantization:
            unquantized = probe.expected
            for index, qparams in quantization.inputs.items():
                inputs[index] = QUANTIZE(inputs[index], *qparams.arguments)
        expected = run(probe.method.graph, inputs, state)
        answered.append(replace(probe, inputs=inputs, expected=expected, unquantized=unquantized))
    return answered


def replay(
    probes: Sequence[Probe],
    watcher: Watcher | None = None,
    observe: Observer | None = None,
    graphs: Sequence[MethodGraph] = (),
) -> list[list[Any]]:
    """Make the calls in order, on their own graphs or on these of their methods, and return the results of each."""
    state: dict[str, torch.Tensor] = {}
    by_name = {graph.name: graph for graph in graphs}
    return [run(by_name.get(probe.method.name, probe.graph), probe.inputs, state, watcher, observe) for probe in probes]


def _is_empty_selection(branch: Branch) -> bool:
    return isinstance(branch, Selection) and branch.is_empty


def _are_equal(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return all(torch.equal(a, b) for a, b in zip(first, second, strict=True) if isinstance(a, torch.Tensor))
