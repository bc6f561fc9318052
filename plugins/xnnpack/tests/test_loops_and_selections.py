"""The heavy ops stay delegated inside a loop, and after a size that depends on data."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import lowerkit
from harness import Fn, check, ops_on, partitions

X = torch.randn(6, 8, generator=torch.Generator().manual_seed(0))
FROM_NONE_TO_ALL = [[-X.abs()], [torch.cat([X[:1].abs(), -X[1:].abs()])], [X.abs()], [X]]
HEAVY = {"addmm", "bmm", "conv1d", "convolution", "linear", "mm", "sigmoid", "tanh", "_softmax"}


def kept(x):
    return x[x[:, 0] > 0]


def attend(m, x):
    rows = m.fc(kept(x))
    return (rows @ rows.T).softmax(-1) @ rows


MODELS = {
    "layers": lambda m, x: m.fc(m.fc(kept(x)).tanh()),
    "attention": attend,
    "a product over the selection": lambda m, x: kept(x).T @ kept(x),
    "a convolution along it": lambda m, x: m.conv(torch.cat([kept(x), x[:1]]).T[None]).tanh(),
}


@pytest.mark.parametrize("name", MODELS)
def test_what_follows_a_selection_is_delegated_and_takes_an_empty_one(name):
    model = Fn(MODELS[name], fc=nn.Linear(8, 8), conv=nn.Conv1d(8, 4, 3, padding=1))
    program = check(model, X, more=FROM_NONE_TO_ALL, backends=["xnnpack"])
    assert not HEAVY & set(ops_on(program, "portable"))


def test_what_follows_a_selection_is_quantized():
    model = Fn(MODELS["layers"], fc=nn.Linear(8, 8))
    program = check(model, X, more=FROM_NONE_TO_ALL, backends=["xnnpack"], quantize="int8-dynamic", tolerance=0.03)
    assert model.fc.weight.detach().numpy().tobytes() not in program.buffer
    assert ops_on(program, "xnnpack").count("linear") == 2


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.RNN])
def test_each_step_of_a_recurrent_layer_is_one_delegate_call(layer):
    model, shapes = Fn(lambda m, x: m.rnn(x)[0], rnn=layer(8, 4)), (({0: Dim("steps", max=20)},),)
    program = check(model, (5, 2, 8), more=[[(1, 2, 8)], [(20, 2, 8)]], backends=["xnnpack"], dynamic_shapes=shapes)
    assert not HEAVY & set(ops_on(program, "portable"))
    assert len(partitions(program)) == 2  # The other projects the inputs of all the steps.


def test_the_body_of_a_while_loop_is_delegated():
    def run(m, count, x):
        return torch.while_loop(lambda n, x: n > 0, lambda n, x: (n - 1, m.fc(x).tanh()), (count, x))[1]

    more = [[torch.tensor(0), X], [torch.tensor(5), X]]
    program = check(Fn(run, fc=nn.Linear(8, 8)), torch.tensor(2), X, more=more, backends=["xnnpack"])
    assert {"linear", "tanh"} <= set(ops_on(program, "xnnpack"))


def trained_with_fake_quantization():
    quantization = torch.ao.quantization
    layers = [quantization.QuantStub(), nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 1), quantization.DeQuantStub()]
    model = nn.Sequential(*layers)
    model.qconfig = quantization.get_default_qat_qconfig("qnnpack")
    model = quantization.prepare_qat(model)
    model(torch.randn(8, 3, 6, 6))
    return model.eval()


def test_fake_quantization_is_adopted_as_quantization():
    model = trained_with_fake_quantization().apply(torch.ao.quantization.disable_observer)
    program = lowerkit.lower(model, torch.randn(1, 3, 6, 6))
    report = program.report.to_dict()
    assert (report["verification"]["status"], ops_on(program, "portable")) == ("passed", [])
    floats = model[1].weight_fake_quant(model[1].weight).detach()
    assert floats.permute(0, 2, 3, 1).numpy().tobytes() not in program.buffer
    assert "round" not in ops_on(program, "xnnpack")


def test_a_fake_quantizer_that_still_observes_is_refused():
    with pytest.raises(lowerkit.LowerkitError, match="disable_observer"):
        lowerkit.lower(trained_with_fake_quantization(), torch.randn(1, 3, 6, 6))


def test_both_sides_of_a_branch_on_a_size_are_delegated_and_share_their_weights():
    def embed(model, x):
        return model.fc(x[-4:] if x.shape[0] > 4 else x).relu()

    model, shapes = Fn(embed, fc=nn.Linear(256, 256)), (({0: torch.export.Dim("rows", max=9)},),)
    more = [[(1, 256)], [(9, 256)]]
    program = check(model, (3, 256), more=more, backends=["xnnpack"], dynamic_shapes=shapes, verify=True)
    assert ops_on(program, "xnnpack").count("linear") == 2
    assert len(program.buffer) < 1.2 * model.fc.weight.nbytes
