"""The calls that a method with a cache refuses, in Python and in the bare runtime."""

from dataclasses import replace
from functools import cache

import pytest
import torch
import transformers as hf
from executorch.extension.pybindings import portable_lib

import lowerkit
from lowerkit.tasks.huggingface.language_models.cached_decoder import CachedDecoder
from lowerkit.testing import assert_agrees

SMALL = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "initializer_range": 0.2}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 2}
CONFIGS = {
    "a sliding window": hf.MistralConfig(**SMALL, sliding_window=4),
    "convolution state": hf.Lfm2Config(**SMALL | {"num_hidden_layers": 2}, layer_types=["conv", "full_attention"]),
    "recurrent state": hf.MambaConfig(**SMALL, state_size=4),
}
KINDS = [
    "a sliding window",
    pytest.param("convolution state", marks=pytest.mark.slow),
    pytest.param("recurrent state", marks=pytest.mark.long),
]
# The cache holds 16 tokens, and has been given 6.
BAD_CALLS = {
    "one position skipped": ([5], [7], "skips tokens"),
    "a skip into the earlier text": ([5, 5], [12, 13], "skips tokens"),
    "a position whose end overflows": ([5], [2**63 - 1], "skips tokens|past the end"),
    "a negative position": ([5], [-1], "negative"),
    "a text that is too long": ([5] * 11, list(range(6, 17)), "past the end of the cache, which holds 16"),
    "a gap": ([5, 5], [6, 8], "not consecutive"),
    "a new text with one position for all": ([5, 5], [0, 0], "not consecutive"),
    "an id past the vocabulary": ([5, 64], [0, 1], "0 to 63"),
    "a negative id": ([-1], [6], "0 to 63"),
}
EARLIER, TEXT = torch.randint(3, 64, (2, 1, 16), generator=torch.Generator().manual_seed(0))


@cache
def lower(kind):
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(CONFIGS[kind]).eval()
    return model, lowerkit.lower(lowerkit.causal_lm(model, 16), verify=False)


def start_an_app(program):
    """Return the method as ExecuTorch's own `Module` has it, with its default settings."""
    module = portable_lib._load_for_executorch_from_buffer(program.buffer)
    return lambda *inputs: module.forward([x.contiguous() for x in inputs])[0]


def give_two_texts(method):
    method(EARLIER, torch.arange(16))
    method(TEXT[:, :6], torch.arange(6))


def assert_goes_on(method, model, position):
    logits = method(TEXT[:, position : position + 1], torch.tensor([position]))
    assert_agrees(logits, model(TEXT[:, : position + 1], use_cache=False).logits[:, -1])


@pytest.mark.parametrize("name", BAD_CALLS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_call_that_does_not_fit_the_cache_fails_and_leaves_it_as_it_was(kind, name):
    (model, program), (ids, positions, message) = lower(kind), BAD_CALLS[name]
    ways = [(program, lowerkit.LowerkitError, message), (start_an_app(program), RuntimeError, "0x12")]
    for method, error, words in ways:
        give_two_texts(method)
        with pytest.raises(error, match=words):
            method(torch.tensor([ids]), torch.tensor(positions))
        assert_goes_on(method, model, 6)


def test_a_text_must_start_at_position_0_and_give_each_token_its_position():
    app = start_an_app(lower("a sliding window")[1])
    for count, positions in [(1, [1]), (3, [0])]:
        with pytest.raises(RuntimeError, match="0x12"):
            app(TEXT[:, :count], torch.tensor(positions))


def test_keys_and_values_go_back_further_than_their_window_and_drop_what_followed():
    model, program = lower("a sliding window")
    program(torch.cat([TEXT[:, :6], EARLIER[:, 6:]], dim=1), torch.arange(16))
    assert_goes_on(program, model, 6)
    with pytest.raises(lowerkit.LowerkitError, match="skips tokens"):
        program(TEXT[:, 8:9], torch.tensor([8]))


@pytest.mark.parametrize("kind", KINDS[1:])
def test_running_state_goes_back_only_to_position_0(kind):
    model, program = lower(kind)
    give_two_texts(app := start_an_app(program))
    with pytest.raises(RuntimeError, match="0x12"):
        app(TEXT[:, 5:6], torch.tensor([5]))
    assert_goes_on(app, model, 6)
    assert_goes_on(app, model, 0)


@pytest.mark.slow
def test_a_decoder_keeps_its_source_through_the_calls_that_it_refuses():
    config = hf.T5Config(vocab_size=64, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    model, (source, other) = hf.T5ForConditionalGeneration(config).eval(), torch.randn(2, 1, 8, 16)
    with torch.no_grad():
        method = CachedDecoder(model, 16, source, max_source=8).make_methods()["text_decoder"]
    program = lowerkit.lower({"forward": replace(method, inputs=(TEXT[:, :2], source, torch.arange(2)))}, verify=False)
    program(EARLIER, other, torch.arange(16))
    program(TEXT[:, :3], source[:, :5], torch.arange(3))
    for token, encoded, position, message in [
        (5, source, 3, "another length"),
        (5, source[:, :5], 4, "skips tokens"),
        (64, other, 0, "0 to 63"),
    ]:
        with pytest.raises(lowerkit.LowerkitError, match=message):
            program(torch.tensor([[token]]), encoded, torch.tensor([position]))
    wanted = model(decoder_input_ids=TEXT[:, :4], encoder_outputs=(source[:, :5],), use_cache=False).logits[:, -1]
    assert_agrees(program(TEXT[:, 3:4], source[:, :5], torch.tensor([3])), wanted)
