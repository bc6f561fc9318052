"""Layers with a sliding window, whose cache is a ring."""

from functools import cache

import pytest
import torch
import transformers as hf
from executorch.extension.pybindings import portable_lib
from torch.export import Dim

import lowerkit
from harness import ops_on
from lowerkit.protocols import Scripted
from lowerkit.tasks.huggingface.language_models.cache_script import ScriptWriter
from lowerkit.tasks.huggingface.language_models.cached_model import CachedModel
from lowerkit.testing import assert_agrees

SMALL = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "initializer_range": 0.2}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "pad_token_id": 0}
MIXED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
LENGTH, MOST_TOKENS, RING = 64, 8, 5 + 16
# Each has the settings, and the number of places in each layer's cache.
MODELS = {
    "mistral": ({"sliding_window": 5}, [RING, RING]),
    "gemma3_text": (MIXED, [RING, LENGTH]),
    "gemma2": (MIXED | {"attn_implementation": "eager"}, [RING, LENGTH]),
    "qwen2": (MIXED | {"use_sliding_window": True, "layer_types": MIXED["layer_types"][::-1]}, [LENGTH, RING]),
    "gpt_oss": (MIXED | EXPERTS, [RING, LENGTH]),
    "llama4_text": (EXPERTS | {"attention_chunk_size": 5, "no_rope_layers": [1, 0]}, [RING, LENGTH]),
    "llama": ({"sliding_window": 5}, [LENGTH, LENGTH]),  # Its mask does not slide.
    "phi3": ({"sliding_window": 50}, [LENGTH, LENGTH]),  # A ring would be no shorter.
}
TEXT, OTHER = torch.randint(3, 64, (2, 1, LENGTH), generator=torch.Generator().manual_seed(0))


class LastLogits(Scripted):
    def __init__(self, cached):
        super().__init__()
        self.cached = cached

    def forward(self, input_ids, cache_position):
        return self.cached(input_ids, cache_position)[:, -1]

    def write_script(self, is_taken):
        writer = ScriptWriter(self.cached, MOST_TOKENS, is_taken)
        writer.add_long_text("a long text")
        return writer.finish("the model")


def build(kind):
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(kind, **SMALL | MODELS[kind][0]))
    return LastLogits(CachedModel(model.eval().requires_grad_(False), LENGTH, MOST_TOKENS)).eval()


@cache
def lower(kind, quantize=None):
    step, tokens = build(kind), Dim("tokens", max=MOST_TOKENS)
    quantize = quantize and lowerkit.Quantize(quantize, rounding="nearest")
    shapes = ({1: tokens}, {0: tokens})
    program = lowerkit.lower(step, (TEXT[:, :3], torch.arange(3)), dynamic_shapes=shapes, quantize=quantize)
    return step.cached.model, program


def assert_reads(method, model, text, start, lengths):
    wanted = model(text, use_cache=False).logits
    for positions in torch.arange(start, start + sum(lengths)).split(lengths):
        assert_agrees(method(text[:, positions].contiguous(), positions), wanted[:, positions[-1]])


@pytest.mark.parametrize("kind", MODELS)
def test_a_layer_keeps_only_its_window_where_its_mask_slides(kind):
    step, places = build(kind), MODELS[kind][1]
    assert [buffer.shape[2] for name, buffer in step.cached.cache.named_buffers() if "keys" in name] == places
    assert step.cached.can_go_back and step.cached.longest_step_back == (16 if RING in places else None)
    assert_reads(step, step.cached.model, OTHER, 0, [8] * 8)
    assert_reads(step, step.cached.model, TEXT, 0, [1, 1, 3, 8, 8, 1, 1, 8, 8, 8])


def test_a_call_that_is_too_long_for_the_ring_is_refused():
    step = build("mistral")
    assert_reads(step, step.cached.model, TEXT, 0, [17, 17])
    with pytest.raises(RuntimeError):
        step(TEXT[:, 34:52], torch.arange(34, 52))


@pytest.mark.parametrize("kind", ["gemma3_text", pytest.param("gemma2", marks=pytest.mark.slow)])
def test_the_file_goes_back_as_far_as_it_says_and_refuses_to_go_further(kind):
    model, program = lower(kind)
    module = portable_lib._load_for_executorch_from_buffer(program.buffer)
    ways = [
        (program, lowerkit.LowerkitError, "at most 16 positions"),
        (lambda *x: module.forward(x)[0], RuntimeError, "0x12"),
    ]
    for method, error, words in ways:
        assert_reads(method, model, OTHER, 0, [8] * 8)
        assert_reads(method, model, torch.cat([TEXT[:, :31], OTHER[:, 31:]], dim=1), 0, [8] * 6)
        assert_reads(method, model, TEXT, 47 - 16, [1])
        with pytest.raises(error, match=words):  # The limit counts from the highest position, and not the latest.
            method(TEXT[:, 30:31], torch.tensor([30]))
        assert_reads(method, model, TEXT, 31, [8, 1, 8, 8, 8])
    assert "token 47 of a long text that goes back" in str(program.report.to_dict()["verification"])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::lowerkit.LowerkitWarning")
def test_a_quantized_ring_is_in_float16():
    _, program = lower("gemma3_text", "int8-dynamic")
    facts = program.report.to_dict()
    assert (facts["verification"]["status"], facts["verification"]["demoted"]) == ("passed", [])
    written = [op["results"][0] for op in facts["ops"] if "index_put" in op["op"]]
    assert [(one["dtype"], one["shape"][2]) for one in written] == [("float16", RING)] * 2 + [("float16", LENGTH)] * 2
    assert ops_on(program, "xnnpack").count("scaled_dot_product_attention") == 2
