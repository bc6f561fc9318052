"""`evaluate` on programs that take and return tensors."""

import json
import sys

import pytest
import torch
from sklearn.metrics import jaccard_score, top_k_accuracy_score
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lowerkit
from lowerkit import LowerkitError, Quantize

X, Y = torch.randn(50, 3, 4, 4), torch.randint(8, (50,))


def make_classifier(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(48, 8))


def lower(model, example):
    return lowerkit.lower(model, example, [], verify=False)


def score(model, k=1):
    with torch.no_grad():
        return 100 * top_k_accuracy_score(Y, model[2](X.flatten(1)), k=k, labels=range(8))


@pytest.fixture(scope="module")
def program():
    return lower(make_classifier(0), X[:4])


@pytest.mark.parametrize("form", ["program", "bytes", "path", "runner"])
def test_top_1_and_top_5_are_scikit_learns_with_any_batch_size(program, form, tmp_path):
    program.save(path := tmp_path / "model.pte")
    given = {"program": program, "bytes": program.buffer, "path": path, "runner": lowerkit.load(path)}[form]
    result, model = lowerkit.evaluate(given, DataLoader(TensorDataset(X, Y), batch_size=7)), make_classifier(0)
    assert result.measures == pytest.approx({"top-1": score(model), "top-5": score(model, 5)})
    assert (result.change, result.change_interval, result.to_dict()["samples"]) == (None, None, 50)
    assert str(result).startswith(f"On 50 samples, top-1 is {score(model):.2f}% (95% interval: ")


@pytest.mark.parametrize("form", ["module", "exported", "program"])
def test_beside_a_reference_it_gives_the_change_on_the_same_samples_of_a_loader_that_shuffles(program, form):
    other = make_classifier(1)
    export = lambda: torch.export.export(make_classifier(1).eval(), (X[:4],))
    reference = {"module": lambda: other, "exported": export, "program": lambda: lower(other, X[:4])}[form]()
    result = lowerkit.evaluate(program, DataLoader(TensorDataset(X, Y), 7, shuffle=True), reference=reference)
    assert result.change == pytest.approx(score(make_classifier(0)) - score(other))
    assert result.change_interval[0] < result.change < result.change_interval[1]
    assert other.training  # It was run without its dropout, and is as it was.
    assert json.loads(json.dumps(result.to_dict())) == result.to_dict()


def test_without_labels_it_gives_the_agreement_and_names_the_samples_that_differ(program):
    other = make_classifier(0).eval()
    with torch.no_grad():
        other[2].bias[3] += 0.5
        differ = other(X).argmax(1) != make_classifier(0).eval()(X).argmax(1)
    result = lowerkit.evaluate(program, DataLoader(X, batch_size=9), reference=other)
    assert result.value == pytest.approx(100 - 100 * float(differ.float().mean())) and differ.sum() > 3
    assert "without labels" in str(result)
    assert all(differ[int(one["input"].removeprefix("sample "))] for one in result.to_dict()["differences"][:3])


def test_pictures_are_only_there_on_request(program):
    evaluate = lambda **more: lowerkit.evaluate(program, TensorDataset(X, Y), reference=make_classifier(1), **more)
    assert "<img" not in evaluate().to_html() and "jpeg" not in json.dumps(evaluate().to_dict())
    assert evaluate(pictures=2).to_html().count("<img") == 2


class Segmenter(nn.Conv2d):
    def forward(self, x):
        return {"aux": x, "out": super().forward(x)}


def test_a_model_with_scores_for_each_pixel_gets_miou():
    model, masks = Segmenter(3, 4, 1).eval(), torch.randint(4, (50, 4, 4))
    result = lowerkit.evaluate(lower(model, X[:1]), DataLoader(TensorDataset(X, masks), batch_size=8))
    wanted = jaccard_score(masks.flatten(), model(X)["out"].argmax(1).flatten(), average="macro")
    assert result.measures["mIoU"] == pytest.approx(100 * wanted, abs=0.5)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ("photos", {}, "To read a folder, lower the model as a task"),
        ([], {}, "is empty"),
        ([X[:4]], {}, "has no label. Give labels, or the float model"),
        ([(X[:4], Y[:4]), X[:4]], {}, "on call 1 .* no label, unlike those before it"),
        ([(X[:4], Y[:3])], {}, "4 results for 3 labels"),
        ([(X[0], 8)], {}, "no class 8"),
        ([(X[0], "cat")], {}, "no class 'cat'"),
        ([(X[:4], torch.eye(8)[:4])], {}, "the name or the number of one class"),
        ([(X[0], 0)], {"top_k": 3}, "takes no option top_k"),
        ([(X[0], 0)], {"pictures": 3}, "give that as reference"),
        ([(X[0], 0)], {"pictures": True}, "the number of inputs to show"),
        ([(X[0], 0)], {"reference": len}, "the reference must be the float module"),
        ([(X[0], 0)], {"reference": nn.Linear(2, 2)}, "the float model raised RuntimeError"),
    ],
)
def test_what_cannot_be_evaluated_is_refused_with_the_cause(program, data, options, message):
    with pytest.raises(LowerkitError, match=message):
        lowerkit.evaluate(program, data, **options)


def test_a_model_without_scores_of_classes_is_refused():
    with pytest.raises(LowerkitError, match=r"at least two classes .* not torch.float32 of \[1, 1\]"):
        lowerkit.evaluate(lower(nn.Linear(4, 1), torch.ones(1, 4)), [(torch.ones(4), 0)])


def test_a_missing_library_names_the_extra(program, monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    with pytest.raises(LowerkitError, match=r"needs PIL: install the extra lowerkit\[evaluate\]"):
        lowerkit.evaluate(program, TensorDataset(X, Y), reference=make_classifier(1), pictures=1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_drop": 1}, "max_drop needs validation"),
        ({"pictures": 1}, "pictures needs validation"),
        ({"validation": [], "max_drop": -1}, "max_drop must be above 0"),
        ({"validation": [], "max_drop": 1, "min_sqnr": 20}, "give min_sqnr or max_drop, not both"),
        ({"validation": [], "int8_inputs": True}, "does not go with int8_inputs"),
    ],
)
def test_settings_that_do_not_go_together_are_refused(settings, message):
    with pytest.raises(LowerkitError, match=message):
        Quantize("int8", **settings)
