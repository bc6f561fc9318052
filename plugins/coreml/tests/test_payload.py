"""The payload, beside the one that ExecuTorch's own Core ML backend writes."""

import json

import coremltools as ct
import pytest
import torch
from executorch.backends.apple.coreml import executorchcoreml
from executorch.backends.apple.coreml.partition import CoreMLPartitioner
from executorch.exir import to_edge_transform_and_lower
from torch import nn
from torch.export import Dim

import lowerkit
from harness import Fn, Linked, check, ops_on
from lowerkit.assembly import Parameter, Routine, call
from lowerkit.testing import assert_agrees
from mil import delegates, model_of

torch.manual_seed(0)
MODEL, X = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(32, 64)).eval(), torch.randn(2, 3, 4, 4)


@pytest.fixture(scope="module")
def stock():
    edge = to_edge_transform_and_lower(torch.export.export(MODEL, (X,)), partitioner=[CoreMLPartitioner()])
    return edge.to_executorch().buffer


def lowered(**options):
    return lowerkit.lower(MODEL, X, [lowerkit.backend("coreml", **options)], verify=False).buffer


def unpacked(pte, folder):
    """By the runtime's own C++ code."""
    folder.mkdir()
    assert executorchcoreml.unflatten_directory_contents(delegates(pte)[0][2], str(folder))
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_it_has_the_files_and_fields_of_stocks(stock, tmp_path):
    pte = lowered(minimum_deployment_target="iOS15")
    ours, theirs = unpacked(pte, tmp_path / "ours"), unpacked(stock, tmp_path / "theirs")
    assert set(ours) == {name for name in theirs if "debug" not in name}  # The runtime needs those only to profile.
    for name in (name for name in ours if name.endswith(".json")):
        assert {key: type(x) for key, x in json.loads(ours[name]).items()} == {
            key: type(x) for key, x in json.loads(theirs[name]).items()
        }
    assert delegates(pte)[0][0] == delegates(stock)[0][0]

    spec = ct.models.MLModel(str(tmp_path / "ours/lowered_module/model.mlpackage"), skip_model_load=True).get_spec()
    metadata, other = json.loads(ours["lowered_module/metadata.json"]), model_of(stock)
    assert (spec.specificationVersion, spec.WhichOneof("Type")) == (other.specificationVersion, "mlProgram")
    for side in ("input", "output"):
        features = getattr(spec.description, side)
        assert [one.name for one in features] == metadata[f"{side}Names"]
        assert [one.type for one in features] == [one.type for one in getattr(other.description, side)]


def test_the_simulator_runs_stocks_payload(stock):
    assert_agrees(lowerkit.load(stock)(X), MODEL(X), 1e-2)


def test_options_reach_the_runtime_as_stock_writes_them():
    from executorch.backends.apple.coreml.compiler import CoreMLBackend

    options = {"minimum_deployment_target": ct.target.iOS18, "compute_precision": ct.precision.FLOAT32}
    theirs = {x.key: x.value for x in CoreMLBackend.generate_compile_specs(ct.ComputeUnit.CPU_AND_NE, **options)}
    pte = lowered(compute_units="CPU_and_NE", precision=torch.float32, minimum_deployment_target="macOS 15")
    assert delegates(pte)[0][1].items() <= theirs.items()
    assert model_of(pte).specificationVersion == ct.target.iOS18


@pytest.mark.parametrize("option", ["compute_units", "precision", "minimum_deployment_target"])
def test_a_bad_option_names_the_choices(option):
    with pytest.raises(lowerkit.LowerkitError, match=f"no {option} 'tpu'. The choices"):
        lowered(**{option: "tpu"})


def test_a_dynamic_dim_is_declared_with_its_bounds():
    program = lowerkit.lower(MODEL, X, ["coreml"], ({0: Dim("batch", max=5)},))
    batch = model_of(program.buffer).description.input[0].type.multiArrayType.shapeRange.sizeRanges[0]
    assert (batch.lowerBound, batch.upperBound) == (1, 5)


@pytest.mark.parametrize(
    "read",
    [
        lambda x, n: nn.functional.embedding(n - 1, x),
        lambda x, n: x.index_select(0, n - 1),
        lambda x, n: x[5 - n],
        lambda x, n: x.gather(0, (n - 1)[:, None]),
    ],
)
def test_the_runtimes_warm_up_on_zeros_reads_nothing_out_of_range(read):
    lengths = torch.tensor([1, 5], dtype=torch.int32)
    backends = [lowerkit.backend("coreml", precision="fp32")]
    program = check(lambda x, n: read(x, n).tanh(), (5, 3), lengths, backends=backends)
    assert ops_on(program, "portable") == []
    assert not program(torch.zeros(5, 3), torch.zeros_like(lengths)).any()


def test_a_method_of_another_name_can_load_what_it_is_linked_to():
    layer, x = nn.Linear(256, 256).eval(), torch.randn(2, 256)
    methods = {name: lowerkit.Method(layer, x) for name in ("first", "second")}
    both = Routine(lambda x: call("second", *call("first", x)), [Parameter("x", torch.float32, [2, 256])])
    program = lowerkit.lower(Linked(methods, {"both": both}), backends=["coreml"])
    assert_agrees(lowerkit.load(program.buffer)["both"](x), layer(layer(x)), 1e-2)


def test_methods_share_their_weights_in_one_multifunction_model():
    layer, x = nn.Linear(256, 256).eval(), torch.randn(2, 256)
    methods = {
        "plain": lowerkit.Method(layer, x),
        "bent": lowerkit.Method(Fn(lambda m, x: m.fc(x).tanh(), fc=layer), x),
    }
    program = lowerkit.lower(methods, backends=["coreml"])
    references = [json.loads(payload.removeprefix(b"CMJR")) for _, _, payload in delegates(program.buffer)]
    assert len({one["key"] for one in references}) == 1
    assert len({one["functionName"] for one in references}) == 2
    assert len(program.buffer) < 1.2 * 2 * 256 * 256
    assert_agrees(lowerkit.load(program.buffer)["bent"](x), layer(x).tanh(), 1e-2)

    before_sharing = lowerkit.lower(methods, backends=["coreml"], verify=False, runtime="1.1")
    assert [one.report.to_dict()["oldest_runtime"]["release"] for one in (program, before_sharing)] == ["1.2", "1.1"]
    assert not any(payload.startswith(b"CMJR") for _, _, payload in delegates(before_sharing.buffer))
