"""Programs are right however the runtime loads them: with the weight cache or without, and from a file or memory."""

import itertools
import pickle
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lowerkit
from harness import Fn, check, ops_on, partitions, trained
from lowerkit.runtime import plugins, reading
from lowerkit.targets.releases import Release
from lowerkit.testing import assert_agrees
from lowerkit.upstream import runtime
from lowerkit_xnnpack import constants, serialize
from lowerkit_xnnpack.graph import DELEGATE_ID

RELEASED = Path(__file__).with_name("released")


def weight(*shape):
    return nn.Parameter(torch.randn(shape))


def two_strides(m, x):
    return F.conv_transpose2d(x, m.w, stride=2), F.conv_transpose2d(x, m.w, stride=3), F.conv_transpose2d(x, m.w)


def two_scales(m, x):
    return m.fc(m.fc(x).relu() * 50 + 3)


def in_branches(m, x):
    return torch.cond(x.sum() > 0, lambda x: m.norm(x) + 1, lambda x: m.norm(x * m.w), (x,))


# The model, the shape of its input, and the mode of quantization.
MODELS = {
    "number": lambda: (Fn(lambda x: x + 1), (2, 8), None),
    "batch_norm": lambda: (nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU(), nn.BatchNorm2d(4)), (1, 3, 4, 4), None),
    "prelu": lambda: (nn.PReLU(3), (1, 3, 4), None),
    "encoder": lambda: (nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), (1, 5, 16), None),
    "dynamic_int8": lambda: (nn.TransformerEncoderLayer(32, 2, 32, batch_first=True), (1, 5, 32), "int8-dynamic"),
    "int4": lambda: (nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 64)), (3, 64), "int4"),
    "float16": lambda: (nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Softplus()).half(), (3, 8), None),
    "lstm": lambda: (Fn(lambda m, x: m.rnn(x)[0], rnn=nn.LSTM(8, 8)), (4, 1, 8), None),
    "constant_batch": lambda: (Fn(lambda m, x: x @ m.w + m.w @ x, w=weight(2, 4, 4)), (2, 4, 4), None),
    "concatenated": lambda: (Fn(lambda m, x: torch.cat([m.w, x.relu()]), w=weight(1, 8)), (2, 8), None),
    "filter_and_operand": lambda: (Fn(lambda m, x: F.linear(x, m.w).relu() * m.w, w=weight(64, 64)), (64, 64), None),
    "bias_and_operand": lambda: (Fn(lambda m, x: m.fc(x).relu() * m.fc.bias, fc=nn.Linear(8, 8)), (2, 8), None),
    "two_strides": lambda: (Fn(two_strides, w=weight(4, 4, 3, 3)), (1, 4, 5, 5), None),
    "two_kinds": lambda: (
        Fn(lambda m, x: F.conv1d(x, m.w[..., None], padding=1).sum() + F.linear(x, m.w), w=weight(8, 8)),
        (1, 8, 8),
        None,
    ),
    "two_scales": lambda: (Fn(two_scales, fc=nn.Linear(16, 16, bias=False)), (4, 16), "int8"),
    "branches": lambda: (Fn(in_branches, norm=nn.LayerNorm(8), w=weight(8)), (2, 8), None),
}

# It runs in a process of its own, since a fault here is a crash.
LOAD_IN_EVERY_WAY = """
import itertools, pickle, sys
from pathlib import Path
from lowerkit.devices.host import worker
from lowerkit.runtime.loaded import LoadedProgram

results = {}
for folder, cache, mapped, apart in itertools.product(Path(sys.argv[1]).iterdir(), *[(True, False)] * 3):
    print(way := (folder.name, cache, mapped, apart), flush=True)
    path, weights = (folder / "apart.pte", folder / "apart.ptd") if apart else (folder / "whole.pte", None)
    x = pickle.loads((folder / "input").read_bytes())
    options = {"XnnpackBackend": {"weight_cache_enabled": cache}}
    with worker._poisoned_heap():
        source = path if mapped else path.read_bytes()
        first, second = (LoadedProgram(source, {}, weights, options) for _ in "ab")
        results[way] = [first.call("forward", [x]), second.call("forward", [x])]
        del first  # The second shares its packed weights, if the cache is on.
        results[way].append(second.call("forward", [x]))
Path(sys.argv[2]).write_bytes(pickle.dumps(results))
"""


def test_every_way_of_loading_gives_the_same_results(tmp_path):
    wanted = {}
    for name, build in MODELS.items():
        model, shape, mode = build()
        x = torch.randn(shape, dtype=torch.float16 if name == "float16" else torch.float32)
        program = lowerkit.lower(trained(model), x, quantize=mode, calibration=[x] if mode == "int8" else None)
        assert set(ops_on(program, "portable")) <= {"cond", "gt"}, name
        wanted[name] = program(x)
        (folder := tmp_path / "programs" / name).mkdir(parents=True)
        (folder / "input").write_bytes(pickle.dumps(x))
        program.save(folder / "whole.pte")
        program.save(folder / "apart.pte", weights=folder / "apart.ptd")

    command = [sys.executable, "-c", LOAD_IN_EVERY_WAY, tmp_path / "programs", tmp_path / "results"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout[-200:] + done.stderr[-2000:]
    results = pickle.loads((tmp_path / "results").read_bytes())
    assert len(results) == 8 * len(MODELS)
    for way, calls in results.items():
        want = wanted[way[0]] if isinstance(wanted[way[0]], tuple) else [wanted[way[0]]]
        assert all(torch.equal(a, b) for got in calls for a, b in zip(got, want, strict=True)), way


def flatbuffer_size(data):
    return int.from_bytes(data[16:24], "little")


def test_a_large_operand_is_stored_once_and_outside_the_flatbuffer(tmp_path):
    table, x = weight(300, 300), torch.randn(300, 300)
    methods = {
        "twice": lowerkit.Method(Fn(lambda m, x: (x + m.w).erf() * m.w, w=table), x),
        "as_a_filter_too": lowerkit.Method(Fn(lambda m, x: F.linear(x, m.w).relu() - m.w, w=table), x),
    }
    program = lowerkit.lower(methods)
    assert len(partitions(program)) == 3 and ops_on(program, "portable") == ["erf"]
    assert len(program.buffer) < 1.03 * table.nbytes and flatbuffer_size(program.buffer) < 5000
    program.save(tmp_path / "model.pte", weights=tmp_path / "model.ptd")
    assert (tmp_path / "model.pte").stat().st_size < 10_000
    assert (tmp_path / "model.ptd").stat().st_size < 1.03 * table.nbytes


def test_a_weight_that_is_packed_in_several_ways_is_stored_once():
    model = Fn(two_strides, w=weight(96, 96, 3, 3))
    program = check(model, (1, 96, 3, 3), backends=["xnnpack"])
    assert not ops_on(program, "portable") and len(program.buffer) < 1.03 * model.w.nbytes


def test_a_graph_with_float16_constants_has_no_named_data():
    """With any, it would use the weight cache, and crash on a CPU that lacks one of its float16 kernels."""
    model = trained(nn.Sequential(nn.Linear(300, 300), nn.LayerNorm(300), nn.Softplus())).half()
    program = check(model, torch.randn(2, 300).half(), backends=["xnnpack"])
    assert all(reading.is_ours(entry.key) for entry in reading.parse(program.buffer)[0].named_data)
    assert len(program.buffer) < 1.08 * model[0].weight.nbytes and flatbuffer_size(program.buffer) < 5000


def test_constants_past_the_limit_on_arguments_stay_in_the_payload(monkeypatch):
    monkeypatch.setattr(serialize, "MAX_ARGUMENTS", 3)
    model = Fn(lambda m, x: (x * m.small).relu() + m.large, small=weight(64), large=weight(64, 64))
    program = check(model, (64, 64), backends=["xnnpack"])
    assert not ops_on(program, "portable")
    outline, behind = reading.parse(program.buffer)
    [payload] = (bytes(reading.payload_of(outline, one, behind)) for one in outline.execution_plan[0].delegates)
    assert model.small.detach().numpy().tobytes() in payload and len(payload) < model.large.nbytes


def as_named_data(monkeypatch):
    def store(self, node):
        return self._add_named(constants._Name(lowerkit.plugin.content_key(node.data), node.data))

    monkeypatch.setattr(constants.Constants, "_make_arguments", lambda *_, **__: {})
    monkeypatch.setattr(constants.Constants, "store", store)


def in_a_payload_that_is_freed(monkeypatch):
    monkeypatch.setattr(constants.Constants, "_make_arguments", lambda *_, **__: {})
    monkeypatch.setattr(
        serialize,
        "Compiled",
        lambda *a, **k: replace(lowerkit.plugin.Compiled(*a, **k), reads_payload_after_loading=False),
    )


@pytest.mark.parametrize(
    ("plant", "operand"), itertools.product([as_named_data, in_a_payload_that_is_freed], [(), (8,)])
)
def test_verification_finds_a_constant_that_the_runtime_frees(monkeypatch, plant, operand):
    if plant is as_named_data and Release.from_version(runtime.VERSION) >= (1, 6):
        pytest.skip("from 1.6 on, the runtime keeps such a constant")
    plant(monkeypatch)
    model, x = Fn(lambda m, x: x.sigmoid() + m.w, w=weight(*operand)), torch.randn(2, 8)
    assert_agrees(lowerkit.lower(model, x, verify=False)(x), model(x))  # From bytes, the fault does not show.
    with pytest.warns(lowerkit.LowerkitWarning, match="add.* was taken off xnnpack"):
        assert ops_on(lowerkit.lower(model, x), "portable") == ["add"]


@pytest.fixture(params=["with the plugin", "without the plugin"])
def either_way(request, monkeypatch):
    if request.param == "without the plugin":
        monkeypatch.setattr(plugins, "list_delegates", dict)


@pytest.mark.parametrize("name", ["operand", "strides", "float16", "sound"])
def test_a_file_of_the_first_release_runs_and_is_warned_of(either_way, name):
    x, want = torch.load(RELEASED / f"{name}.pt")
    with pytest.warns(lowerkit.LowerkitWarning, match=rf"{name}\.pte must be lowered again"):
        runner = lowerkit.load(RELEASED / f"{name}.pte")
    assert_agrees(runner(x), want)


def test_a_file_of_today_runs_without_a_warning(either_way):
    model, x = Fn(two_strides, w=weight(4, 4, 3, 3)), torch.randn(1, 4, 5, 5)
    assert_agrees(lowerkit.load(lowerkit.lower(model, x, verify=False).buffer)(x), model(x))


def test_a_faulty_file_is_warned_of_with_its_weights_apart(either_way):
    x, want = torch.load(RELEASED / "operand.pt")
    with pytest.warns(lowerkit.LowerkitWarning, match="must be lowered again"):
        runner = lowerkit.load(RELEASED / "operand_apart.pte", weights=RELEASED / "operand_apart.ptd")
    assert_agrees(runner(x), want)


def test_inspect_tells_of_the_fault():
    from click.testing import CliRunner

    from lowerkit.cli.main import main

    result = CliRunner().invoke(main, ["inspect", str(RELEASED / "operand.pte")])
    assert result.exit_code == 0 and "must be lowered again" in result.stdout


@pytest.mark.filterwarnings("ignore:.*must be lowered again")
def test_load_uses_the_weight_cache_only_for_a_file_that_was_written_for_it(monkeypatch):
    pte, switched = lowerkit.lower(nn.Linear(2, 2), torch.ones(2), verify=False).buffer, []
    real = runtime.delegate_options
    monkeypatch.setattr(runtime, "delegate_options", lambda options: switched.append(options) or real(options))
    for data in (pte, pte.replace(b'"revision": 1', b'"revision": 0'), pte.replace(b"lowerkit.sign", b"somebody.sign")):
        lowerkit.load(data.replace(b"lowerkit.checksum", b"somebody.checksum"))
    assert [options[DELEGATE_ID]["weight_cache_enabled"] for options in switched] == [True, False, False]


def test_a_host_that_cannot_switch_the_weight_cache_says_so(monkeypatch):
    monkeypatch.setattr(runtime, "can_set_options", lambda _version: False)
    report = lowerkit.lower(nn.Linear(2, 2), torch.ones(2)).report
    assert "verified without the option weight_cache_enabled of XnnpackBackend" in str(report)


def test_a_delegate_that_no_plugin_describes_is_not_called_verified_as_apps_load_it(monkeypatch):
    monkeypatch.setattr("lowerkit.runtime.plugins.list_delegates", dict)
    report = lowerkit.lower(nn.Linear(2, 2), torch.ones(2)).report
    assert "No installed plugin tells with which options apps load XnnpackBackend" in str(report)


def residual_stack(shared):
    def forward(m, x, mask):
        for layer in m.layers:
            x = x + layer(x).relu() * mask.exp()
        return x

    layers = [nn.Linear(1024, 1024) for _ in range(1 if shared else 7)]
    return Fn(forward, layers=nn.ModuleList(layers * (7 if shared else 1))), (2, 1024), (2, 1)


@pytest.mark.parametrize(
    ("build", "ops_in_each"),
    [
        (lambda: residual_stack(shared=False), [9, 8, 12]),
        (lambda: residual_stack(shared=True), [29]),
        (
            lambda: (nn.Sequential(*(x for _ in range(4) for x in (nn.Linear(1024, 1024), nn.ReLU()))), (2, 1024)),
            [4, 4],
        ),
        (lambda: (nn.Sequential(*(nn.Conv2d(1024, 1024, 1) for _ in range(4))), (1, 1024, 2, 2)), [4]),
    ],
    ids=["at a residual", "not between the uses of a weight", "after an activation", "not where it takes a transpose"],
)
def test_a_heavy_partition_is_cut_so_that_loading_takes_less_memory(build, ops_in_each):
    program = check(*build(), backends=["xnnpack"])
    assert [partition["ops"] for partition in partitions(program)] == ops_in_each and not ops_on(program, "portable")
