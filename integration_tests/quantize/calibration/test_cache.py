"""What calibration has learnt of a large model serves the next lowering, and only one of the same model and data."""

import os

import pytest
import torch
import transformers as hf
from torch import nn

import lowerkit
from lowerkit import LowerkitError, Quantize
from lowerkit.files import tensor_cache
from lowerkit.quantize.algorithms.gptq import GptqSolver
from lowerkit.quantize.job import Job
from lowerkit.tasks.huggingface.language_models import causal_lm_text
from quantized import WIDTH, linear

NOTE = "read from the user's cache"


@pytest.fixture(autouse=True)
def entries(empty_cache, monkeypatch):
    """Have every model count as large, and return a function that lists the entries."""
    monkeypatch.setattr(tensor_cache, "FEWEST_WEIGHTS", 0)
    monkeypatch.delenv("LOWERKIT_CACHE_GB")
    return lambda: sorted((empty_cache / "quantization").glob("*.pt"))


@pytest.fixture
def rounded(monkeypatch):
    """Return the list of the weights that GPTQ has rounded."""
    shapes, original = [], GptqSolver.round
    monkeypatch.setattr(GptqSolver, "round", lambda *args: shapes.append(args[1].shape) or original(*args))
    return shapes


@pytest.fixture
def model():
    return nn.Sequential(linear(), nn.Tanh(), linear(), nn.Tanh(), linear()).eval()


BATCHES = [torch.randn(64, WIDTH) * torch.rand(WIDTH) for _ in range(3)]


def lower(model, batches=BATCHES, **options):
    return lowerkit.lower(model, batches[0], quantize=Quantize("int4", **options), calibration=batches, verify=False)


def test_an_interrupted_lowering_goes_on_from_the_last_finished_layer(model, rounded, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("LOWERKIT_CACHE_GB", "0")
        uncached = lower(model)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        counting = GptqSolver.round
        patch.setattr(GptqSolver, "round", lambda *args: counting(*args) if len(rounded) < 5 else interrupt())
        lower(model)
    rounded.clear()
    resumed = lower(model)
    assert len(rounded) == 1 and resumed.buffer == uncached.buffer
    assert NOTE in str(resumed.report) and NOTE not in str(uncached.report)


def interrupt():
    raise KeyboardInterrupt


def change_a_weight(model):
    model[0].weight.data[3, 3] += 1e-3
    return lower(model)


def change_what_it_computes(model):
    model[1] = nn.Sigmoid()
    return lower(model)


CHANGES = {
    "a weight": change_a_weight,
    "what it computes": change_what_it_computes,
    "the data": lambda model: lower(model, [*BATCHES[:2], BATCHES[2] + 1]),
    "the settings": lambda model: lower(model, group_size=64),
}


@pytest.mark.parametrize("name", CHANGES)
def test_nothing_is_taken_from_another_model_other_data_or_other_settings(model, rounded, name):
    lower(model)
    CHANGES[name](model)
    assert len(rounded) == 6


def test_a_damaged_entry_is_computed_again(model, entries):
    first = lower(model)
    for number, path in enumerate(entries()):
        data = bytearray(path.read_bytes())
        data[data.index(b"/data/0") + 200 if b"/data/0" in data else 100] ^= 0x55
        path.write_bytes(data if number % 2 else data[: len(data) // 2])
    assert lower(model).buffer == first.buffer


def test_another_max_length_calibrates_nothing_again(monkeypatch):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=64, **sizes)).eval()
    first = lowerkit.lower(lowerkit.causal_lm(model, 128), quantize="int4", verify=False)
    runs, run_each = [], Job._run_each
    monkeypatch.setattr(Job, "_run_each", staticmethod(lambda *args: runs.append(len(args[1])) or run_each(*args)))
    monkeypatch.setattr(causal_lm_text, "_sample", None)
    second = lowerkit.lower(lowerkit.causal_lm(model, 160), quantize="int4", verify=False)
    assert runs == [1]  # That one batch shows that the method still computes the same.
    call = torch.tensor([[5, 9, 2]]), torch.arange(3)
    torch.testing.assert_close(second(*call), first(*call))


def test_the_entries_that_were_not_used_for_longest_go_first(entries, monkeypatch):
    monkeypatch.setenv("LOWERKIT_CACHE_GB", "0.0035")
    for age, name in enumerate("abc"):
        tensor_cache.write(name, torch.zeros(250_000))
        os.utime(entries()[-1], (age, age))
    tensor_cache.read("a")
    tensor_cache.write("d", torch.zeros(250_000))
    tensor_cache.write("too large", torch.zeros(1_000_000))
    assert [path.stem for path in entries()] == ["a", "c", "d"]


@pytest.mark.parametrize("limit", ["ten", "-1", "nan"])
def test_a_limit_that_is_no_size_is_refused(model, monkeypatch, limit):
    monkeypatch.setenv("LOWERKIT_CACHE_GB", limit)
    with pytest.raises(LowerkitError, match="LOWERKIT_CACHE_GB must be a number of gigabytes"):
        lower(model)
