"""Files that are made for an older release of ExecuTorch run on that release's own wheel, and agree with PyTorch."""

import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import checkpoints
import lowerkit
from harness import Fn, as_module, ops_on
from kv_caches import check_reading_in_place
from lowerkit import Method, Verify
from lowerkit.devices.device import RunFailed
from lowerkit.devices.host.older_host import OlderHost, provide_wheel
from lowerkit.runtime.loaded import Loadable
from lowerkit.targets.releases import RELEASES, read_runtime
from lowerkit.testing import assert_agrees
from lowerkit.testing.cases import CASES, build_case
from older_releases import make_calls_that_meet_bugs, make_cnn

MEET_BUGS = make_calls_that_meet_bugs()
IMAGE = torch.randn(1, 3, 16, 16)
RUN_WITH_WEIGHTS = """
import torch
from executorch.extension.pybindings import _portable_lib
print(*_portable_lib._load_for_executorch("m.pte", "m.ptd").forward([torch.ones(1, 3, 16, 16)])[0][0].tolist())
"""


# A fixture of this scope groups the tests by wheel, so that one worker process serves them all.
@pytest.fixture(scope="module", params=["1.1.0", "1.2.0", "1.3.1", "1.4.1"])
def wheel(request):
    return request.param


def lower_for(wheel, model, inputs=None, *args, **options):
    """Lower for that wheel, and assert that verification passed there without repairing anything."""
    program = lowerkit.lower(model, inputs, *args, runtime=wheel, **options)
    verification = program.report.to_dict()["verification"]
    assert (verification["status"], verification["runtime"], verification["demoted"]) == ("passed", wheel, [])
    return program


def run_on(wheel, program, *inputs):
    """Return the result of a second call, which starts from the memory that the first has left."""
    _, [result] = OlderHost(wheel).run(Loadable(program.buffer), [("forward", list(inputs))] * 2, seconds=60)
    return result


@pytest.mark.parametrize(
    ("backends", "quantize"),
    [(["xnnpack"], None), (["xnnpack"], "int8"), ([], None)],
    ids=["float", "int8", "portable"],
)
@pytest.mark.parametrize("name", CASES)
@pytest.mark.filterwarnings("ignore:.*(dB|calibrat|quantiz):lowerkit.LowerkitWarning")
def test_the_conformance_cases(wheel, name, backends, quantize):
    case = build_case(name)
    arguments = (case.model.eval(), case.calls[0], backends, case.dynamic_shapes, quantize, quantize and case.calls)
    program = lower_for(wheel, *arguments, verify=Verify(inputs=case.calls[1:]))
    if backends and not quantize and name not in ("op_that_no_backend_has", "branch"):
        assert ops_on(program, "portable") == []


@pytest.mark.parametrize("form", ["half", "fp16"])
def test_a_float16_cnn_stays_delegated(wheel, form):
    model, image = (make_cnn().half(), IMAGE.half()) if form == "half" else (make_cnn(), IMAGE)
    quantize = "fp16" if form == "fp16" else None
    program = lower_for(wheel, model, image, quantize=quantize)
    assert ops_on(program, "portable") == []
    assert_agrees(run_on(wheel, program, image), model(image).detach(), 0.01)
    assert program.buffer == lowerkit.lower(model, image, quantize=quantize, verify=False).buffer


def test_a_float16_cnn_for_the_next_release_does_not_load(wheel):
    program = lowerkit.lower(make_cnn().half(), IMAGE.half(), verify=False, runtime="1.5")
    with pytest.raises(RunFailed, match="Failed to create convolution"):
        run_on(wheel, program, IMAGE.half())


@pytest.mark.parametrize("name", MEET_BUGS)
def test_a_kernels_bug_is_avoided_and_ends_with_the_release_in_the_table(wheel, name):
    bug, function, inputs = MEET_BUGS[name]
    wanted = function(*(x.float() for x in inputs)).to(inputs[0].dtype)
    assert_agrees(run_on(wheel, lower_for(wheel, as_module(function), inputs, []), *inputs), wanted)

    for_the_latest = lowerkit.lower(as_module(function), inputs, [], verify=False, runtime=str(RELEASES[-1]))
    if read_runtime(wheel)[0] >= bug.fixed_in:
        assert_agrees(run_on(wheel, for_the_latest, *inputs), wanted)
    else:
        with pytest.raises((AssertionError, RunFailed)):
            assert_agrees(run_on(wheel, for_the_latest, *inputs), wanted)


def test_kernels_that_came_later_are_done_without(wheel):
    def forward(x):
        return F.adaptive_avg_pool2d(x, (3, 5)), *torch.var_mean(x, 1)

    lower_for(wheel, as_module(forward), IMAGE, [])


def test_checks_loops_and_sizes_from_data(wheel):
    def forward(m, x):
        torch._assert_async((x < 1e30).all(), "too large")
        y = m.rnn(x)[0]
        return y[y > 0].sum(), torch.cond(x.shape[0] != 3, torch.sin, torch.cos, (y,))

    program = lower_for(
        wheel, Fn(forward, rnn=nn.GRU(4, 4)).eval(), torch.randn(5, 4), dynamic_shapes=(({0: Dim("n", min=2, max=9)},),)
    )
    with pytest.raises(RunFailed):
        run_on(wheel, program, torch.randn(1, 4))


def test_methods_share_state(wheel):
    total = nn.Buffer(torch.zeros(3))
    methods = {
        "add": Method(Fn(lambda m, x: m.total.add_(x) * 2, total=total), torch.ones(3)),
        "read": Method(Fn(lambda m: m.total * 1, total=total), ()),
    }
    if wheel == "1.1.0":
        with pytest.raises(lowerkit.LowerkitError, match=r"needs 1\.2, since its methods share state"):
            lower_for(wheel, methods)
    else:
        lower_for(wheel, methods)


@pytest.mark.parametrize(("quantize", "shares"), [("int8-dynamic", False), (None, False), (None, True)])
def test_a_kv_cache_is_read_in_place(wheel, quantize, shares):
    if shares and wheel == "1.1.0":
        pytest.skip("methods share state only from 1.2")
    check_reading_in_place(OlderHost(wheel), quantize=quantize, shares=shares, runtime=wheel)


@pytest.mark.parametrize(("name", "quantize"), [("embedder", "int8-dynamic"), ("chat_model", "int4")])
@pytest.mark.filterwarnings("ignore::lowerkit.LowerkitWarning")
def test_a_task(wheel, name, quantize, tmp_path):
    lower_for(wheel, lowerkit.pretrained(checkpoints.save(name, tmp_path)), quantize=quantize)


def test_the_weights_load_from_a_file_of_their_own(wheel, tmp_path):
    model = nn.Sequential(make_cnn(), nn.LayerNorm(4))
    backend = lowerkit.backend("xnnpack", skip=[nn.LayerNorm])
    lower_for(wheel, model.eval(), IMAGE, [backend]).save(tmp_path / "m.pte", weights=tmp_path / "m.ptd")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, provide_wheel(wheel)))}
    printed = subprocess.check_output([sys.executable, "-c", RUN_WITH_WEIGHTS], cwd=tmp_path, env=environment)
    assert_agrees(torch.tensor([list(map(float, printed.split()))]), model(torch.ones_like(IMAGE)).detach())
