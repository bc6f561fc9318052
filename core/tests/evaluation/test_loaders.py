"""A DataLoader or a Dataset becomes calls that a method takes, with each sample once and beside its own label."""

import itertools

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset

from lowerkit import LowerkitError
from lowerkit.evaluation.loaders import fit_calls
from lowerkit.runtime.signature.signature import Signature, Slot

X, Y = torch.arange(11.0).view(11, 1, 1).expand(11, 3, 2).clone(), torch.arange(11)


def signature(*shapes, **more):
    names = ["x", "mask"][: len(shapes)]
    slots = [Slot(name, "float32", shape) for name, shape in zip(names, shapes, strict=True)]
    return Signature(dict.fromkeys(names), names, slots, None, **more)


class Items(Dataset):
    """Like many that people write, it does not end with an IndexError."""

    def __init__(self, make):
        self.make = make

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return self.make(X[index % len(X)], index)


def reusing_one_buffer():
    images, labels = torch.empty(1, 3, 2), torch.empty(1, dtype=torch.int64)
    return ((images.copy_(x), labels.copy_(y)) for x, y in zip(X, Y, strict=True))


DATA = {
    "batches of 1": lambda: DataLoader(TensorDataset(X, Y)),
    "batches of 3": lambda: DataLoader(TensorDataset(X, Y), batch_size=3),
    "one large batch": lambda: DataLoader(TensorDataset(X, Y), batch_size=32),
    "part of a loader": lambda: itertools.islice(DataLoader(TensorDataset(X, Y), batch_size=5), 3),
    "a dataset": lambda: Items(lambda x, y: (x, y)),
    "a list of pairs": lambda: list(zip(X.numpy(), Y.tolist(), strict=True)),
    "dicts": lambda: DataLoader(Items(lambda x, y: {"image": x, "label": y}), batch_size=3),
    "dicts with more": lambda: DataLoader(Items(lambda x, y: {"id": "a", "x": x, "labels": y}), batch_size=3),
    "triples": lambda: DataLoader(Items(lambda x, y: (x, y, "a.jpg")), batch_size=3),
    "one buffer": reusing_one_buffer,
}
METHODS = {
    "a batch of 1": signature([1, 3, 2]),
    "a batch of 4": signature([4, 3, 2]),
    "a dynamic batch": signature(["n", 3, 2], bounds={"n": (2, 4)}, example={"n": 2}),
    "no batch": signature([3, 2]),
}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("data", DATA)
def test_each_sample_comes_once_and_in_order_with_its_label(data, method):
    samples, labels = [], []
    for call in fit_calls(DATA[data](), METHODS[method], "calibration"):
        assert METHODS[method].takes(call.inputs)
        samples += call.inputs[0].view(-1, 3, 2)[: call.count, 0, 0].tolist()
        labels += map(int, call.labels)
    assert samples == labels == Y.tolist()


def test_the_last_call_is_filled_up_with_its_own_samples_and_not_with_zeros():
    *_, last = fit_calls(DataLoader(X, batch_size=3), signature([4, 3, 2]), "calibration")
    assert last.inputs[0][:, 0, 0].tolist() == [8, 9, 10, 8] and (last.count, last.labels) == (3, None)


@pytest.mark.parametrize(
    "make", [lambda x, y: (x, -x, y), lambda x, y: ((x, -x), y), lambda x, y: ({"mask": -x, "x": x}, y)]
)
def test_several_inputs_stay_together(make):
    calls = list(fit_calls(DataLoader(Items(make), batch_size=3), signature([2, 3, 2], [2, 3, 2]), "calibration"))
    assert [int(label) for call in calls for label in call.labels] == Y.tolist()
    assert all(torch.equal(call.inputs[0], -call.inputs[1]) for call in calls)


def test_a_list_of_images_of_several_sizes_is_a_batch_as_torchvisions_detectors_take_it():
    slot = Slot("images_0", "float32", [3, "width"])
    takes_list = Signature(
        {"images": {"kind": "list", "children": [None]}}, ["images"], [slot], None, {"width": (1, 99)}
    )
    data = Items(lambda x, y: (x.repeat(1, y + 1), {"labels": y}))
    loader = DataLoader(data, batch_size=4, collate_fn=lambda batch: tuple(zip(*batch, strict=True)))
    calls = list(fit_calls(loader, takes_list, "calibration"))
    assert [(call.inputs[0].shape[1], call.labels) for call in calls] == [
        (2 * y + 2, [{"labels": y}]) for y in range(11)
    ]


def test_samples_of_different_sizes_go_into_different_calls():
    data = Items(lambda x, y: (x[:, : 1 + (y > 2)], y))
    calls = fit_calls(data, signature([2, 3, "w"], bounds={"w": (1, 2)}), "calibration")
    assert [call.labels for call in calls][:3] == [[0, 1], [2], [3, 4]]


@pytest.mark.parametrize(
    ("data", "method", "message"),
    [
        (DATA["batches of 3"], signature([1, 3, 5]), r"batch 0 does not fit .* shape \[1, 3, 2\], but .* \[1, 3, 5\]"),
        (lambda: DataLoader(TensorDataset(X.double(), Y), 3), signature([1, 3, 2]), "has dtype float64"),
        # Nothing says that the first dim of these is a batch. It may be channels, or the steps of a method with state.
        (lambda: [X[:2], X[:3]], signature([2, 3, 2]), r"batch 1 does not fit .* shape \[3, 3, 2\]"),
        (lambda: [(X[0], 7)], signature([6, 2]), r"shape \[3, 2\]"),
        (DATA["batches of 3"], signature([1, 3, 2], stateful=True), r"shape \[3, 3, 2\]"),
        (lambda: Items(lambda x, y: 1 / y), signature([1, 3, 2]), "the calibration data raised ZeroDivisionError"),
    ],
)
def test_data_that_cannot_be_regrouped_is_refused_with_the_cause(data, method, message):
    with pytest.raises(LowerkitError, match=message):
        list(fit_calls(data(), method, "calibration"))
