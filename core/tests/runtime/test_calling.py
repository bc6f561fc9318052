"""Inputs and outputs: their structure, their forms, and mistakes in them."""

import subprocess
import sys
from collections import OrderedDict, UserDict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch
from torch import nn

import lowerkit
from harness import Fn, check
from lowerkit.testing import assert_agrees

A, B = torch.randn(2, 3), torch.randn(2, 3)


class Pair(NamedTuple):
    low: torch.Tensor
    high: torch.Tensor


@dataclass
class Box:
    size: torch.Tensor
    absent: torch.Tensor | None = None


torch.export.register_dataclass(Box, serialized_type_name="tests.Box")


class Difference(nn.Module):
    def forward(self, left, right, scale=2):
        return left - scale * right


class Nested(nn.Module):
    def forward(self, batch, pair, mode):
        total = batch["x"] + pair[0] * pair[1] if mode == "sum" else batch["x"]
        return {"pair": Pair(total, -total), "more": [OrderedDict(box=Box(total + 1)), (None, 3)], 7: batch["y"]}


def lower(model, inputs, **options):
    return lowerkit.lower(model, inputs, [], **{"verify": False, **options})


@pytest.fixture(scope="module")
def difference():
    return lower(Difference(), {"right": B, "left": A})


def test_arguments_bind_as_in_the_model_whatever_the_example_did(difference):
    for result in (
        difference(A, B),
        difference(A, right=B),
        difference(left=A, right=B),
        difference({"left": A, "right": B}),
    ):
        assert_agrees(result, A - 2 * B)
    assert [slot["name"] for slot in difference.report.to_dict()["methods"]["forward"]["inputs"]] == ["right", "left"]


@pytest.mark.parametrize(
    "inputs", [A, [A], (A,), A.numpy(), UserDict(input=A), nn.Parameter(A) * 1, A.T.contiguous().T]
)
def test_example_inputs_come_in_many_forms(inputs):
    model = nn.Linear(3, 4)
    assert_agrees(lower(model, inputs)(A), model(A))


@pytest.mark.parametrize(
    "x", [A.T.contiguous().T, torch.randn(2, 6)[:, ::2], A[:1].expand(2, 3), A.numpy(), nn.Parameter(A)]
)
def test_a_call_takes_any_layout(difference, x):
    assert_agrees(difference(x, B), torch.as_tensor(x) - 2 * B)


@pytest.mark.parametrize("example_is_channels_last", [False, True])
def test_channels_last_inputs(example_is_channels_last):
    image = torch.randn(2, 3, 4, 5)
    both = [image, image.contiguous(memory_format=torch.channels_last)][:: -1 if example_is_channels_last else 1]
    program = check(lambda x: x.mul_(2).flatten(1), both[0], more=[both[1:]], backends=[], verify=True)
    assert program.report.to_dict()["methods"]["forward"]["inputs"][0]["channels_last"] == example_is_channels_last


def test_structure_survives_saving(tmp_path):
    inputs = {"y": B, "x": A}, (A, B), "sum"
    lower(Nested(), inputs, verify=True).save(tmp_path / "m.pte")
    result = lowerkit.load(tmp_path / "m.pte")({"x": A, "y": B}, [A, B], mode="sum")
    assert_agrees(result, Nested()(*inputs))
    assert (type(result["pair"]), type(result["more"][0]), type(result["more"][0]["box"])) == (Pair, OrderedDict, Box)

    elsewhere = """if True:
        import sys, torch, lowerkit
        x = torch.ones(2, 3)
        result = lowerkit.load(sys.argv[1])({"x": x, "y": x}, (x, x), "sum")
        print(float(result["pair"].high.sum()), float(result["more"][0]["box"].size.sum()), result["more"][1])
    """
    done = subprocess.run([sys.executable, "-c", elsewhere, tmp_path / "m.pte"], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("-12.0 18.0 (None, 3)\n", "")


def test_an_exported_program_brings_its_own_inputs():
    exported = torch.export.export(Difference(), (A,), {"right": B})
    assert_agrees(lowerkit.lower(exported, backends=[])(B, right=A), B - 2 * A)


def test_outputs_may_repeat_or_be_inputs_or_constants():
    model = Fn(lambda m, x, unused: (x, y := x.relu(), y, m.w, m.w.exp(), torch.ones(2), 3.5), w=nn.Parameter(A))
    check(model, (2, 3), (4,), backends=[], verify=True)


def test_one_tensor_given_twice_is_two_inputs():
    assert_agrees(lower(Difference(), (A, A))(A, B), A - 2 * B)


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((A,), {}, r"takes 2 arguments \(right, left\), but 'right' is missing"),
        ((A, B, 3), {}, "the example inputs had no 'scale'"),
        ((A, B, 3, 4), {}, "got 4 positional"),
        ((A, B), {"left": A}, "'left' twice"),
        ((A, B.double()), {}, "'right' has dtype float64, but the program takes float32"),
        ((A[0], B), {}, r"'left' has shape \[3\], but the program takes \[2, 3\]"),
        ((A, B.reshape(3, 2)), {}, r"'right' has shape \[3, 2\]"),
        ((A, "text"), {}, "'right' must be a tensor, not str"),
        ((A.to_sparse(), B), {}, "'left' must be a dense tensor"),
    ],
)
def test_a_wrong_call_names_the_argument(difference, args, kwargs, message):
    with pytest.raises(lowerkit.LowerkitError, match=message):
        difference(*args, **kwargs)


def test_a_number_is_fixed_by_the_example():
    program = lower(Difference(), (A, B, 3))
    assert_agrees(program(A, B, 3), A - 3 * B)
    with pytest.raises(lowerkit.LowerkitError, match="'scale' was fixed to 3"):
        program(A, B, 4)


def test_a_runner_works_again_after_the_runtime_fails():
    table = nn.Embedding(4, 2)
    program = lower(table, torch.tensor([1]))
    with pytest.raises(lowerkit.LowerkitError, match="index out of range"):
        program(torch.tensor([9]))
    assert_agrees(program(torch.tensor([2])), table(torch.tensor([2])))


def test_threads_share_a_runner_and_keep_their_results(difference):
    inputs = torch.randn(200, 2, 3)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: difference(x, B), inputs))
    assert_agrees(torch.stack(results), inputs - 2 * B)
