"""Takes each method from the user's model to a graph that is ready to be placed.

This is done once, however often verification has the program built again.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import torch
from torch import nn
from torch.export import Dim

from lowerkit import ir
from lowerkit.devices.device import Device
from lowerkit.driver.auto import choose_fastest
from lowerkit.driver.backend_options import check_backend_options
from lowerkit.driver.debugging import Debugger
from lowerkit.driver.method import Prepared
from lowerkit.driver.passes import Stage, run_passes
from lowerkit.driver.quantizing import quantize_in_mode
from lowerkit.frontend.capture import capture, find_state
from lowerkit.frontend.export import Exported, export
from lowerkit.frontend.read_signature import enumerate_sizes, flatten_example, read_signature
from lowerkit.ir import OpId
from lowerkit.ir.patterns import Patterns
from lowerkit.ir.weights import memory
from lowerkit.logs import progress
from lowerkit.model_state.restore import list_parts_in_training_mode
from lowerkit.passes import preserve
from lowerkit.passes.context import PassContext
from lowerkit.protocols import read_hints
from lowerkit.quantize.job import Job, find_ops_that_share_weights
from lowerkit.quantize.layers.precisions import bind_overrides, require_patterns_match
from lowerkit.runtime.signature import formulas, structure
from lowerkit.settings import AUTO, Request
from lowerkit.targets.limits import require_sizes_fit
from lowerkit.verify.empty_branches import takes_another_way_if_empty
from lowerkit.wording import describe_sizes


def prepare(
    requests: Sequence[Request], debugger: Debugger, device: Device
) -> tuple[list[Prepared], dict[str, torch.Tensor]]:
    """Return the methods, and by name the user's tensors that are their state."""
    progress.debug("Exporting")
    exports, state = _export_all(requests)
    _bind_skips(requests)

    progress.debug("Decomposing")
    methods = [_prepare_in_float(exported, state, debugger) for exported in exports]
    for index, method in enumerate(methods):
        if takes_another_way_if_empty(method.reference):
            changing = {memory(tensor) for tensor in state.values()}
            methods[index] = _prepare_in_float(
                export(method.request, changing, forks_on_emptiness=True), state, debugger
            )
    # Quantizing can take minutes, so mistakes in the options are looked for first.
    check_backend_options(methods)
    _check_quantize_patterns(methods)
    sharing = find_ops_that_share_weights([method.graph for method in methods if method.request.quantize])
    shared_state = _find_shared_state(methods)
    methods = [replace(method, shared_state=shared_state) for method in methods]
    return [_finish(method, sharing, debugger, device) for method in methods], state


def _finish(method: Prepared, sharing: Collection[OpId], debugger: Debugger, device: Device) -> Prepared:
    """Quantize the method if that is asked for, and make it ready for placement."""
    if not (settings := method.request.quantize):
        run_passes(Stage.BEFORE_PLACEMENT, method.graph, method.context, debugger)
        return method
    progress.debug("Quantizing")
    hints = read_hints(method.request.model, structure.leaf_names(method.signature.outputs, "output"))
    job = Job(method.graph, method.request, hints, method.signature, method.example, sharing)
    if settings.mode == AUTO:
        return choose_fastest(method, job, debugger, device)
    return quantize_in_mode(method, job, settings.mode, debugger)


def _find_shared_state(methods: Sequence[Prepared]) -> set[str]:
    placeholders = (node for method in methods for node in ir.placeholders(method.graph.graph))
    holders = Counter(state.name for state in map(ir.state, placeholders) if state)
    return {name for name, count in holders.items() if count > 1}


def _export_all(requests: Sequence[Request]) -> tuple[list[Exported], dict[str, torch.Tensor]]:
    """Export each method, and again if it has relied on the value of a tensor that turns out to be state."""
    exports = [export(request) for request in requests]
    while True:
        state = find_state([path.functional for exported in exports for path in exported.paths])
        changing = {memory(tensor) for tensor in state.values()}
        stale = [index for index, exported in enumerate(exports) if not changing.isdisjoint(exported.relied_on)]
        if not stale:
            return exports, state
        for index in stale:
            exports[index] = export(requests[index], changing)


def _bind_skips(requests: Sequence[Request]) -> None:
    """Tie each backend's `skip` to the modules of all the methods that it serves."""
    for backend in {backend for request in requests for backend in request.backends}:
        models = [request.model for request in requests if backend in request.backends]
        modules = [model for model in models if isinstance(model, nn.Module)]
        backend.skip.bind([named for module in modules for named in module.named_modules(remove_duplicate=False)])


def _check_quantize_patterns(methods: Sequence[Prepared]) -> None:
    """A pattern of `Quantize` need match in only one of the methods that it serves."""
    for settings in {id(method.request.quantize): method.request.quantize for method in methods}.values():
        served = [method for method in methods if method.request.quantize is settings]
        if settings:
            require_patterns_match(settings, [one.graph for one in served], [one.request.model for one in served])


def _prepare_in_float(exported: Exported, state: Mapping[str, torch.Tensor], debugger: Debugger) -> Prepared:
    request = exported.request
    captured = capture(exported, state)
    signature, dims = read_signature(exported, captured)
    example = flatten_example(exported, signature)
    signature = replace(signature, example=signature.sizes(example))
    enumerations = list(enumerate_sizes(signature, request.backends, request.name))
    debugger.observe_graph("capture", captured, dims)

    preservations = preserve.ask(request.backends, exported.program)
    preserved = preserve.granted(preservations)
    context = PassContext(captured, dims, request.backends, preserved, bool(request.quantize), request.runtime)
    context.example, context.decompositions = example, request.decompositions
    context.patterns = _list_patterns(request)
    context.notes += exported.notes
    if signature.conditions and any(isinstance(dim, Dim) for axes in exported.dims for dim in axes.values()):
        context.warnings.append(
            f"method {request.name!r} was traced for sizes with {' and '.join(signature.conditions)}. The "
            "program refuses a call with other sizes."
        )
    for condition in enumerations:
        listed = "; ".join(map(describe_sizes, formulas.read_choices(condition)))
        context.notes.append(f"Method {request.name} takes only these enumerated sizes: {listed}.")
    if isinstance(request.model, nn.Module) and (training := list_parts_in_training_mode(request.model)):
        context.notes.append(_describe_training_mode(training))

    run_passes(Stage.AFTER_CAPTURE, captured, context, debugger)
    graph = captured.copy()
    run_passes(Stage.IN_FLOAT, graph, context, debugger)
    require_sizes_fit(graph, dims)
    return Prepared(exported, signature, enumerations, example, preservations, context, graph)


def _list_patterns(request: Request) -> list[Patterns]:
    overrides = bind_overrides(request.quantize, [request.model]) if request.quantize else []
    return [*(backend.skip for backend in request.backends), *(patterns for patterns, _ in overrides)]


def _describe_training_mode(names: Sequence[str]) -> str:
    if len(names) == 1:
        what = f"The module {names[0]!r}" if names[0] else "The model"
        return f"{what} was in training mode, and was lowered as in eval mode."
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return (
        f"The modules {', '.join(map(repr, names[:5]))}{more} were in training mode, and were lowered as in eval mode."
    )
