"""`lower`: the way from a model to a verified program."""

import gc
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, cast

from torch import nn
from torch.export import ExportedProgram

from lowerkit.devices.registry import open_device
from lowerkit.driver.arguments import add_decompositions, make_plan, read_requests, read_verify
from lowerkit.driver.auto import require_size
from lowerkit.driver.building import ProgramBuilder, describe_finished
from lowerkit.driver.crashes import crashes_explained
from lowerkit.driver.debugging import Debugger
from lowerkit.driver.heap import release_free_memory
from lowerkit.driver.prepare import prepare
from lowerkit.driver.repair import Failure, Repairer
from lowerkit.driver.report_data.gather import gather_facts, list_warnings
from lowerkit.driver.resources import require_resources
from lowerkit.driver.validation import add_validation, evaluate_finished
from lowerkit.emit.compile import BackendFailed, check_placement
from lowerkit.errors import LowerkitWarning
from lowerkit.model_state.isolation import isolated
from lowerkit.program import Program
from lowerkit.protocols import Lowerable
from lowerkit.report import Report
from lowerkit.settings import Method, Quantize, Verify
from lowerkit.targets.oldest_runtime import require_runtime
from lowerkit.targets.releases import read_runtime
from lowerkit.verify.verification import Verification
from lowerkit.verify.verifier import VerificationFailed, Verifier


def lower(
    model: nn.Module | ExportedProgram | Mapping[str, Method | float | Sequence[float]] | Lowerable,
    inputs: Any = None,
    backends: Any = ("xnnpack",),
    dynamic_shapes: Any = None,
    quantize: str | Quantize | None = None,
    calibration: Iterable[Any] | None = None,
    verify: bool | Verify = True,
    *,
    decompositions: Mapping[Any, Callable[..., Any]] | None = None,
    device: str | None = None,
    runtime: str | None = None,
) -> Program:
    """Turn a model into an ExecuTorch program that has been run and compared with PyTorch.

    Args:
        model: A module, an ExportedProgram, what `pretrained` returns, or a mapping from names to `Method`s. In
            the place of a `Method`, a number or a list of them makes a method that returns it.
        inputs: Example arguments: a tuple or list, one tensor, or a mapping of keyword arguments.
        backends: Names or `backend(...)`s, in order of preference. What none of them takes runs
            on ExecuTorch's portable kernels.
        dynamic_shapes: As `torch.export.export` takes them. Each dynamic dim needs a largest size.
        quantize: "int8", "w8a16", "int8-dynamic", "int4", "fp16", "auto", or a `Quantize`.
        calibration: Typical inputs, each in the form of `inputs`, or a DataLoader or a Dataset of `(input, label)` of
            any batch size. It is read once. "int8" and "w8a16" need it, and other modes gain. For a task
            the inputs are texts, images or clips.
        verify: False, or a `Verify` with further inputs or another tolerance.
        decompositions: For an op that nothing can run, a function that computes it with other ops, from the
            same arguments. The key is an op such as `torch.ops.aten.digamma`, or a custom op.
        device: Where verification, repair, tuning and "auto" run: "emulated:cortex-a76" and its like,
            "ssh:[USER@]HOST[:PORT]", or "adb:[SERIAL]". By default it is this host.
        runtime: The oldest release of ExecuTorch that must load the file, such as "1.3". By default it is 1.4. If
            you name a release that is older than the installed one, this host verifies the file on that release's
            own wheel, which it downloads once.

    Raises:
        LowerkitError: If no correct program can be made. The model and inputs are never changed.
    """
    release, wheel = read_runtime(runtime)
    with (
        crashes_explained(),
        isolated(),
        _older_objects_frozen(),
        open_device(device, wheel if verify else None) as target,
    ):
        debugger = Debugger.from_environment()
        given = Method(cast(Any, model), inputs, backends, dynamic_shapes, quantize, calibration)
        require_resources(given, is_verifying=verify is not False)
        plan = make_plan(given, verify, target, release)
        requests = add_decompositions(read_requests(plan.arguments, target, release), decompositions)
        requests, validation = add_validation(requests, plan)
        settings, more_calls = read_verify(plan.verify, [request.name for request in requests])
        if settings:
            target.prepare()

        methods, state = prepare(requests, debugger, target)  # This exports, runs the passes, and quantizes.
        # Placement refuses what is too large, so it comes before the verifier runs the model at its largest sizes.
        builder = ProgramBuilder(methods, debugger=debugger)
        verifier = repairer = None
        if settings:
            references = [method.reference for method in methods]
            verifier = Verifier(references, state, target, more_calls, settings.tolerance)
            repairer = Repairer(methods, verifier, settings)

        while True:
            try:
                build = builder.build(plan.attachments, plan.link, plan.callers)  # This compiles and emits.
                release_free_memory()
                verification = verifier.verify(build) if verifier else Verification(skipped="verify=False")
                break
            except (BackendFailed, VerificationFailed) as error:
                if not repairer:
                    raise
                repairer.repair(Failure.from_error(error, builder.placements), builder.restrictions)
            builder.place()

        check_placement(build.compilation)
        require_size(methods, build)
        oldest_runtime = require_runtime(build.pte, release)
        release_free_memory()
        finished = describe_finished(methods, build, verification, target)
        checked, evaluated = plan.check(finished), evaluate_finished(validation, finished)
        facts = {
            **gather_facts(methods, build, verification, repairer, oldest_runtime),
            **checked.facts,
            **evaluated.facts,
        }
        messages = [
            *list_warnings(methods, facts, is_verifying=settings is not None),
            *checked.warnings,
            *evaluated.warnings,
        ]
        program = Program(build.pte, Report(facts)._amend(), build.artifacts, build.simulators)

    for message in messages:
        warnings.warn(message, LowerkitWarning, stacklevel=2)
    return program


@contextmanager
def _older_objects_frozen() -> Iterator[None]:
    """Keep full garbage collections from walking the million objects that importing torch made."""
    if gc.get_freeze_count():  # The user has frozen them, and would not want them thawed.
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
