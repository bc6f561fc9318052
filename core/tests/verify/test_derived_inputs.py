"""Verification tries inputs that differ from the example, and never refuses a right program over one."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import lowerkit
from harness import Fn, ops_on
from lowerkit import LowerkitError, LowerkitWarning
from lowerkit.passes.decompositions import registry
from planted import Planted, one_wrong_row, wrong_sign

aten = torch.ops.aten
TANH = aten.tanh.default


def labels(program):
    return [call["label"] for call in program.report.to_dict()["verification"]["inputs"]]


def notes(program):
    return " ".join(program.report.to_dict()["notes"])


def caught_on(model, inputs, fault, op=TANH, **options):
    """Return the reason for which the planted op was demoted."""
    model = model if isinstance(model, nn.Module) else Fn(model)
    with pytest.warns(LowerkitWarning, match="taken off planted"):
        program = lowerkit.lower(model.eval(), inputs, [Planted(op, fault)], **options)
    [demoted] = program.report.to_dict()["verification"]["demoted"]
    return demoted["reason"]


class Masked(nn.Module):
    def forward(self, x, mask):
        return (x * mask).tanh()


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(50, 4), nn.Embedding(300, 4)

    def forward(self, ids, positions):
        return (self.words(ids) + self.places(positions)).tanh()


def test_an_example_of_zeros_hides_nothing():
    assert caught_on(torch.tanh, torch.zeros(4, 8), wrong_sign).startswith("on fresh values")


def test_nor_do_equal_rows():
    assert caught_on(torch.tanh, torch.randn(1, 8).repeat(4, 1), one_wrong_row).startswith("on fresh values")


def test_nor_does_a_dynamic_batch_of_one_row():
    shapes = (({0: Dim("batch", max=4)},),)
    reason = caught_on(torch.tanh, torch.randn(1, 8), one_wrong_row, dynamic_shapes=shapes)
    assert reason.startswith("on fresh values at batch=2")


def test_nor_do_token_ids_that_are_all_zero():
    inputs = torch.zeros(4, dtype=torch.long), torch.zeros(1, dtype=torch.long)
    assert caught_on(Text(), inputs, one_wrong_row).startswith("on fresh values")


def test_zeros_and_larger_magnitudes_are_tried():
    x = torch.rand(4, 8) + 0.5
    assert caught_on(torch.tanh, x, lambda y: y / y.abs().sign()).startswith("on zeros")
    assert caught_on(torch.tanh, x, lambda y: y.clamp(max=0.95)).startswith("on larger magnitudes")


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32])
@pytest.mark.parametrize(
    ("label", "is_spoilt"),
    [
        ("masks padded on the right", lambda y: y[0, -1] == 0),
        ("masks padded on the left", lambda y: y[0, 0] == 0),
        ("empty masks", lambda y: not y.any()),
    ],
)
def test_masks_are_padded_and_emptied(label, is_spoilt, dtype):
    inputs = torch.rand(2, 8) + 1, torch.ones(2, 8, dtype=dtype)
    assert caught_on(Masked(), inputs, lambda y: y + bool(is_spoilt(y))).startswith(f"on {label}")


def test_a_padded_example_is_tried_with_a_full_mask():
    inputs = torch.rand(2, 8) + 1, (torch.arange(8) < 6).expand(2, 8)
    assert caught_on(Masked(), inputs, lambda y: y + bool(y.all())).startswith("on full masks")


def test_an_additive_mask_hides_with_its_own_value():
    seen = []

    def forward(x, bias):
        if type(bias) is torch.Tensor:
            seen.append(bias.unique().tolist())
        return (x + bias).softmax(-1)

    lowerkit.lower(Fn(forward).eval(), (torch.randn(4, 4), torch.full((4, 4), -1e4).triu(1)), [])
    assert {tuple(values) for values in seen} == {(-1e4, 0), (0,), (-1e4,)}


def test_positions_are_tried_up_to_the_end_of_their_table():
    model = Text()
    model.places.weight.data[-1] = 50
    reason = caught_on(model, (torch.tensor([7, 3, 9]), torch.arange(3)), lambda y: y * bool((y < 1).all()))
    assert reason.startswith("on late positions")


CONDITIONS = {
    "a sign": (lambda x: x.sum() > 0, torch.rand(4, 8)),
    "a far threshold": (lambda x: x.mean() < 5000, torch.rand(4, 8)),
    "a narrow band": (lambda x: (x.mean() < 6.5) | (x.mean() > 8), torch.rand(4, 8)),
}


@pytest.mark.parametrize("name", CONDITIONS)
def test_each_branch_is_reached(name):
    condition, x = CONDITIONS[name]
    caught_on(lambda x: torch.cond(condition(x), lambda x: x + 1, torch.tanh, (x,)), x, wrong_sign)


def test_a_branch_that_no_input_reaches_is_noted():
    model = Fn(lambda x: torch.cond(x.abs().sum() < -1, torch.sin, torch.cos, (x,))).eval()
    assert "No call reached the true branch of the cond" in notes(lowerkit.lower(model, torch.randn(4), []))


def test_inputs_that_the_model_rejects_or_answers_with_nan_are_left_out():
    def forward(x):
        if type(x) is torch.Tensor and x.max() > 2:
            raise ValueError("not an image")
        return x.log()

    program = lowerkit.lower(Fn(forward).eval(), torch.rand(4, 8) + 0.5, [])
    assert labels(program) == ["the example inputs", "fresh values", "call 2 with the example"]
    assert "Not verified on zeros, on which the model gives NaN or infinity" in notes(program)
    assert "Not verified on larger magnitudes, on which the model fails in PyTorch" in notes(program)
    assert "Tried: the example inputs; fresh values; call 2" in str(program.report)


def test_a_rejected_input_leaves_the_state_as_it_was():
    model = Fn(lambda m, x: m.total.add_(x.log()).clone(), total=nn.Buffer(torch.zeros(8))).eval()
    assert "larger magnitudes" in labels(lowerkit.lower(model, torch.rand(8) + 0.5, []))


def test_a_shortcut_that_only_eager_code_takes_is_noted():
    def forward(x):
        return x + 1 if type(x) is torch.Tensor and not x.any() else x.tanh()

    program = lowerkit.lower(Fn(forward).eval(), torch.randn(8), [Planted(TANH, torch.clone)])
    assert "differs from the model: on zeros" in notes(program)
    assert ops_on(program, "planted") == ["tanh"]


def test_a_fault_with_no_cure_on_a_derived_input_is_a_warning(monkeypatch):
    def saturating(x):
        return x.clamp(-5, 5).abs()

    monkeypatch.setitem(
        registry._REWRITES, aten.hypot.default, [(lambda x, _: saturating(x), lambda node: True, False)]
    )
    model = Fn(lambda x: torch.hypot(x, torch.zeros(8))).eval()
    with pytest.warns(LowerkitWarning, match="differs from the model on inputs that lowerkit derived.*larger"):
        program = lowerkit.lower(model, torch.rand(8), [])
    assert "larger magnitudes" not in labels(program)
    with pytest.raises(LowerkitError, match="error is unknown"):
        program.report.check(max_error=1)


class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.hidden = nn.GRUCell(8, 8), None

    def forward(self, x):
        self.hidden = self.cell(x, self.hidden)
        return self.hidden


class RemembersTheFirstInput(nn.Module):
    background = None

    def forward(self, x):
        if self.background is None:
            self.background = x.mean()
        return x - self.background


class Counts(nn.Module):
    calls = 0

    def forward(self):
        self.calls += 1
        return torch.ones(3) * self.calls


@pytest.mark.parametrize(
    ("model", "inputs", "attribute"),
    [(Streaming, [(1, 8)], "hidden"), (RemembersTheFirstInput, [(1, 8)], "background"), (Counts, [], "calls")],
)
def test_state_in_a_python_attribute_is_an_error_that_names_it(model, inputs, attribute):
    with pytest.raises(LowerkitError, match=f"use a buffer.*changed these attributes: {attribute}"):
        lowerkit.lower(model().eval(), [torch.randn(shape) for shape in inputs], [])


def smooths_when_full(m, x):
    m.history = [*m.history, x.tanh()][-60:]
    return m.history[-1] if len(m.history) < 60 else torch.stack(m.history).mean(0)


def test_a_history_that_is_read_only_when_it_is_full_is_an_error():
    with pytest.raises(LowerkitError, match=r"after many calls.*changed these attributes: history"):
        lowerkit.lower(Fn(smooths_when_full, history=()).eval(), torch.randn(4), [])


def test_a_counter_is_a_caveat_and_a_cache_or_a_kept_result_is_none():
    def forward(m, x):
        m.table = torch.arange(4.0) if m.table is None else m.table
        m.last = x + m.table
        m.calls += m.step
        return m.last * 2

    lowerkit.lower(Fn(forward, table=None, last=None, calls=0, step=0).eval(), torch.randn(4), [])
    with pytest.warns(lowerkit.LowerkitWarning, match=r"does not have: calls\. "):
        program = lowerkit.lower(Fn(forward, table=None, last=None, calls=0, step=1).eval(), torch.randn(4), [])
    assert any("calls" in reason for reason in program.report.to_dict()["verdict"]["reasons"])
