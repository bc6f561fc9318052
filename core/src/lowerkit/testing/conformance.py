"""The tests that every backend should pass."""

import copy
import statistics
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any, ClassVar

import pytest
import torch
from hypothesis import HealthCheck, assume, given, note, settings

from lowerkit.backends.backend import PORTABLE
from lowerkit.errors import DynamicSizeError, ExportError, LowerkitError, LowerkitWarning
from lowerkit.ir.quantized import DEQUANTIZE, QUANTIZE, ROUND_ROWS
from lowerkit.lowering import lower
from lowerkit.program import Program
from lowerkit.settings import Quantize
from lowerkit.testing.agreement import assert_agrees, assert_agrees_quantized, quantization_noise
from lowerkit.testing.apps import accepts, run_as_apps
from lowerkit.testing.cases import CASES, Example, build_case
from lowerkit.testing.random_graphs import examples, one_of_each_op

# This bounds `quantization_noise` on the inputs that the model was calibrated on. In int8 it is typically 0.01.
_MAX_NOISE = 0.1
# One random graph may magnify noise without limit, as `floor` does. So the median of at least this many is bounded.
_FEWEST_GRAPHS_FOR_A_MEDIAN = 5
_CONVERSIONS = {str(op) for op in (QUANTIZE, DEQUANTIZE, ROUND_ROWS)}


@dataclass(frozen=True)
class _Lowered:
    program: Program
    # This is the quantized PyTorch model, if the program is quantized.
    quantized: Callable[..., Any] | None

    @property
    def ops(self) -> list[Mapping[str, Any]]:
        return self.program.report.to_dict()["ops"]

    @property
    def is_delegated(self) -> bool:
        return any(op["backend"] != PORTABLE for op in self.ops)

    @property
    def is_declined(self) -> bool:
        return any(backend != PORTABLE for op in self.ops for backend in op["reasons"])


class _BackendTest:
    # This is given to `lower` as an item of `backends`.
    backend: ClassVar[Any]
    # With a mode here, programs are compared with the quantized PyTorch model.
    quantize: ClassVar[str | None] = None
    # Set this for a backend that computes in less than the model's precision.
    tolerance: ClassVar[float | None] = None
    # This is given to `lower`, and programs are loaded there as apps load them.
    device: ClassVar[str | None] = None

    def _lower(self, example: Example, *, verify: bool = False) -> _Lowered:
        """Lower an example. Verification is off by default, since it would hide a wrong rule by demoting its op."""
        quantized_models: list[Callable[..., Any]] = []

        def keep_model(model: Callable[..., Any]) -> float:
            quantized_models.append(model)
            return 0

        quantize = Quantize(self.quantize, metric=keep_model, min_metric=0) if self.quantize else None
        model, calls = example.model.eval(), example.calls
        with _fail_on_backend_exceptions():
            shapes = example.dynamic_shapes
            program = lower(model, calls[0], [self.backend], shapes, quantize, calls[:1], verify, device=self.device)

        lowered = _Lowered(program, quantized_models[0] if quantized_models else None)
        for op in lowered.ops:
            for reason in op["reasons"].values():
                assert reason.strip(), f"{op['op']} is declined with no reason"
        return lowered

    def _compare(self, example: Example, lowered: _Lowered, calls: Sequence[list[torch.Tensor]]) -> float:
        """Compare with PyTorch in this process, and then in each way that apps load a program.

        Return the noise of quantization in the first call, on which the model was calibrated.
        """
        results = [lowered.program(*copy.deepcopy(call)) for call in calls]
        reference = copy.deepcopy(example.model)
        with torch.no_grad():
            exact = [copy.deepcopy(reference(*copy.deepcopy(call))) for call in calls]
            rounded = [lowered.quantized(*copy.deepcopy(call)) for call in calls] if lowered.quantized else []

        for way, got in chain([("loaded from bytes", results)], run_as_apps(lowered.program, calls, self.device)):
            try:
                if lowered.quantized:
                    assert_agrees_quantized(got, rounded, exact)
                else:
                    assert_agrees(got, exact, self.tolerance)
            except AssertionError as error:
                error.add_note(f"The program was {way}.")
                raise
        return quantization_noise(rounded[0], exact[0]) if lowered.quantized else 0.0


class Conformance(_BackendTest):
    """Subclass it under a name that starts with "Test", and set `backend`. Falling back with a reason passes."""

    # In the cases named here no op may fall back, apart from the conversions to and from int8.
    delegated: ClassVar[Collection[str]] = ()

    @pytest.mark.parametrize("name", CASES)
    def test_case(self, name: str) -> None:
        example = build_case(name)
        lowered = self._lower(example)
        noise = self._compare(example, lowered, example.calls)
        _assert_little_noise(noise)
        if name in self.delegated:
            fallbacks = [op for op in lowered.ops if op["backend"] == PORTABLE]
            assert all(_is_conversion(op) for op in fallbacks), str(lowered.program.report)

    def test_delegated_names_cases(self) -> None:
        assert set(self.delegated) <= set(CASES), f"the cases: {', '.join(CASES)}"

    def test_a_program_is_verified_and_has_the_same_bytes_each_time(self) -> None:
        for name in (*self.delegated, *CASES):
            lowered = self._lower(build_case(name), verify=True)
            if lowered.is_delegated:
                verification = lowered.program.report.to_dict()["verification"]
                assert (verification["status"], verification["demoted"]) == ("passed", [])
                assert lowered.program.buffer == self._lower(build_case(name)).program.buffer
                return
        pytest.fail("the backend takes no op of any case")


class RandomGraphs(_BackendTest):
    """Subclass it as `Conformance`. Hypothesis's profile decides how many graphs are drawn, and from what seed."""

    # If this is set, some dims are dynamic.
    dynamic: ClassVar[bool] = False
    dtype: ClassVar[torch.dtype] = torch.float32

    def test_random_graphs(self) -> None:
        delegated: list[bool] = []
        declined: list[bool] = []
        noises: list[float] = []

        @settings(deadline=None, suppress_health_check=list(HealthCheck))
        @given(examples(dynamic=self.dynamic, dtype=self.dtype, layered=bool(self.quantize)))
        def check(example: Example) -> None:
            layouts = [[(list(x.shape), x.stride()) for x in call] for call in example.calls]
            note(f"{layouts}, {example.dynamic_shapes}\n{example.model}")
            try:
                lowered = self._lower(example)
            except (ExportError, DynamicSizeError):
                # Some ops cannot be exported or taken apart for a dynamic size, which is no fault of the backend's.
                assume(not example.dynamic_shapes)
                raise
            noise = self._compare(example, lowered, _drop_refused_calls(lowered.program, example.calls))
            delegated.append(lowered.is_delegated)
            declined.append(lowered.is_declined)
            if noise > 0:
                noises.append(noise)

        check()
        if len(noises) >= _FEWEST_GRAPHS_FOR_A_MEDIAN:
            _assert_little_noise(statistics.median(noises))
        # With the portable kernels alone, nothing is delegated and nothing is declined.
        if any(declined) and not any(delegated):
            self._assert_takes_some_op()

    def _assert_takes_some_op(self) -> None:
        """Fail for a backend that declines everything, since falling back always gives the right numbers.

        A sound backend may meet none of its few ops in the graphs that were drawn, or may rightly decline all that is
        dynamic or of this dtype. So it is offered every op that can be drawn, and every case.
        """
        for example in _all_fixed_examples(self.dtype):
            if self._lower(example).is_delegated:
                return
        pytest.fail("the backend takes no op of any random graph or of any case")


@contextmanager
def _fail_on_backend_exceptions() -> Iterator[None]:
    """Fail if a rule raises, of which `lower` only warns. Any other warning is left to the caller's filters."""
    with warnings.catch_warnings(record=True, action="always", category=LowerkitWarning) as caught:
        yield
    for record in caught:
        warning = record.message
        if isinstance(warning, LowerkitWarning) and warning.__cause__:
            raise AssertionError(str(warning)) from warning.__cause__
        warnings.warn_explicit(warning, record.category, record.filename, record.lineno)


def _assert_little_noise(noise: float) -> None:
    """Fail for a broken quantizer, which would otherwise widen the bound that its own program must meet."""
    assert noise <= _MAX_NOISE, f"the quantized PyTorch model is {noise:.1%} off the float one, over {_MAX_NOISE:.0%}"


def _all_fixed_examples(dtype: torch.dtype) -> Iterator[Example]:
    yield one_of_each_op(dtype)
    if dtype != torch.float32:
        yield one_of_each_op(torch.float32)
    for name in CASES:
        yield build_case(name)


def _drop_refused_calls(program: Program, calls: Sequence[list[torch.Tensor]]) -> list[list[torch.Tensor]]:
    """Return the calls that the program was lowered for, and assert that it refuses the others.

    Export may find that the ops allow fewer shapes than were offered. The example inputs are always allowed.
    """
    accepted = [calls[0]]
    for call in calls[1:]:
        if accepts(program, call):
            accepted.append(call)
        else:
            with pytest.raises(LowerkitError):
                program(*call)
    return accepted


def _is_conversion(op: Mapping[str, Any]) -> bool:
    """Return whether an op of a report converts to or from int8, or is a piece of an op that does."""
    return not _CONVERSIONS.isdisjoint([op["op"], *op["part_of"]])
