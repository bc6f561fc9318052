"""Logits and padding are declared, or found from the graph and the data. No name has a say."""

import pytest
import torch
from torch import nn

import lowerkit
from harness import Fn
from lowerkit import LowerkitError, Quantize
from lowerkit.protocols import QuantizationHints
from quantized import WIDTH, facts, linear, precisions

RIGHT = (torch.arange(6) < torch.tensor([[3], [5]])).long()
LEFT = RIGHT.flip(1)


class Named(nn.Module):
    """It gives a model's second input, and its output, any name."""

    def __init__(self, model, output="y", hints=None):
        super().__init__()
        self.model, self.output = model, output
        if hints:
            self.quantization_hints = lambda: hints

    def forward(self, x, **others):
        return {self.output: self.model(x, *others.values())}


def upset_where(is_upset, y):
    """Make some rows as sensitive as can be, so that a bound is met only if they are not judged."""
    return torch.where(is_upset.unsqueeze(-1), 3 * (y * 50).sin(), y)


def attend(x, is_hidden):
    return (x @ x.mT / WIDTH).masked_fill(is_hidden.unsqueeze(1), -1e9).softmax(-1) @ x


def row_by_row(m, x, mask):
    return upset_where(mask == 0, m.fc(x))


def attending(m, x, mask):
    return upset_where(mask == 0, m.fc(attend(x, mask == 0)))


def with_token_types(m, x, types):
    return upset_where(types == 0, m.fc(x + x.mean(1, keepdim=True)))


def with_ones_for_padding(m, x, mask):
    return upset_where(mask == 0, m.fc(attend(x, mask != 0)))


def lower(forward, mask, name, hints=None):
    torch.manual_seed(0)
    model, inputs = Named(Fn(forward, fc=linear()), hints=hints), {"x": torch.randn(2, 6, WIDTH), name: mask}
    return lowerkit.lower(model.eval(), inputs, quantize=Quantize("int8-dynamic", min_sqnr=35))


@pytest.mark.parametrize(("forward", "mask"), [(row_by_row, RIGHT), (attending, RIGHT), (attending, LEFT.bool())])
def test_padding_is_not_judged_whatever_its_mask_is_called(forward, mask):
    program, renamed = (lower(forward, mask, name) for name in ("attention_mask", "b"))
    assert precisions(program) == ["int8-dynamic"]
    assert facts(program)["sqnr_db"]["output.y"] > 35
    assert facts(renamed) == facts(program)


@pytest.mark.parametrize(
    ("forward", "flags"),
    [
        (with_token_types, RIGHT),
        (row_by_row, LEFT),
        (with_ones_for_padding, 1 - RIGHT),
        (with_ones_for_padding, 1 - LEFT),
    ],
)
def test_other_zeros_and_ones_leave_every_row_judged_even_if_they_are_called_a_mask(forward, flags):
    assert precisions(lower(forward, flags, "attention_mask")) == ["float32"]


def test_a_declared_mask_needs_no_proof():
    assert precisions(lower(row_by_row, LEFT.float(), "b", QuantizationHints(padding_mask="b"))) == ["int8-dynamic"]


@pytest.mark.parametrize("hint", ["logits", "padding_mask", "positions"])
def test_a_hint_that_names_no_tensor_is_refused(hint):
    with pytest.raises(LowerkitError, match=r"QuantizationHints has .*'wrong'.* but the method's"):
        lower(row_by_row, RIGHT, "b", QuantizationHints(**{hint: "wrong"}))


def capped_language_model():
    return Fn(
        lambda m, ids: (m.head(m.table(ids)) / 30).tanh() * 30, table=nn.Embedding(99, 32), head=nn.Linear(32, 99)
    )


@pytest.mark.parametrize(
    ("make", "output", "hints", "is_certain"),
    [
        (capped_language_model, "y", None, True),
        (lambda: nn.Sequential(nn.Embedding(99, 32), nn.Linear(32, 5)), "logits", None, True),
        (lambda: nn.Sequential(nn.Embedding(99, 32), nn.Linear(32, 5)), "logits", QuantizationHints(), False),
        (lambda: nn.Sequential(nn.Embedding(99, 32), nn.Linear(32, 5)), "y", QuantizationHints(["output.y"]), True),
        (lambda: Fn(lambda m, ids: m.table(ids).mean(1), table=nn.Embedding(99, 32)), "y", None, False),
    ],
    ids=[
        "a score for each token",
        "declared by its name",
        "named so, and not among the hints",
        "declared",
        "only asked for by the bound",
    ],
)
def test_logits_are_certain_if_they_are_declared_or_score_the_vocabulary(make, output, hints, is_certain):
    model, settings = Named(make(), output, hints).eval(), Quantize("int8-dynamic", max_kl=0.01)
    program = lowerkit.lower(model, torch.randint(99, (2, 6)), quantize=settings)
    assert facts(program)["logits"][f"output.{output}"]["is_certain"] == is_certain


def test_any_module_can_be_its_own_source_of_calibration_data():
    def write(_is_taken, _rows, seed):
        return [(x,) for x in torch.randn(3, 32, WIDTH, generator=torch.Generator().manual_seed(seed))]

    model = Named(linear(), hints=QuantizationHints(write_calibration=write)).eval()
    program = lowerkit.lower(model, torch.randn(32, WIDTH), quantize="int8")
    assert precisions(program) == ["int8"] and "on 3 batches that the model wrote" in str(program.report)
