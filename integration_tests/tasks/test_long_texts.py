"""Language models whose behaviour depends on the length of the text, and the calls that verify them."""

import itertools

import pytest
import torch
import transformers as hf

import lowerkit
from lowerkit.tasks.checkpoint import Checkpoint
from lowerkit.tasks.huggingface.bare_model import load_bare_model
from lowerkit.tasks.huggingface.language_models.cache_script import list_changes, list_passes, split_text
from lowerkit.testing import assert_agrees

SMALL = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "initializer_range": 0.2}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
LONGROPE |= {"original_max_position_embeddings": 16, "factor": 4.0}
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
PHI = {"max_position_embeddings": 64, "original_max_position_embeddings": 16, "rope_parameters": LONGROPE}
BY_LAYER = {"head_dim": 16, "num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
SCALED_ROPES = {
    "longrope": ("phi3", PHI),
    "dynamic": ("llama", {"max_position_embeddings": 16, "rope_parameters": DYNAMIC}),
    "a rope for each type of layer": (
        "gemma3_text",
        BY_LAYER | {"rope_parameters": {"sliding_attention": {"rope_type": "default"}, "full_attention": LONGROPE}},
    ),
}


def build(kind, settings):
    return hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(kind, **SMALL | settings)).eval()


def write_script(model, max_length, **options):
    with torch.no_grad():
        return lowerkit.causal_lm(model, max_length, **options)["forward"].module.write_script(lambda _: True)


@pytest.mark.parametrize("name", [pytest.param(name, marks=pytest.mark.slow) for name in SCALED_ROPES])
def test_a_scaled_rope_is_followed_to_the_end_of_its_original_context(name):
    model, ids = build(*SCALED_ROPES[name]), torch.randint(3, 64, (1, 40))
    wanted = model(ids[:, :16]).logits
    model(ids)  # This leaves the frequencies of a long text in the model.
    program = lowerkit.lower(lowerkit.causal_lm(model, 16), verify=False)
    for positions in torch.arange(16).split([13, 1, 1, 1]):
        assert_agrees(program(ids[:, positions], positions), wanted[:, positions[-1]])
    assert program.report.to_dict()["delegated_share"] > 0.9


@pytest.mark.parametrize("name", ["longrope", "a rope for each type of layer"])
def test_a_cache_past_the_original_context_is_refused_with_the_length_that_works(name):
    with pytest.raises(lowerkit.LowerkitError, match=r"rope.*max_length=16 or less"):
        lowerkit.causal_lm(build(*SCALED_ROPES[name]), 17)


def test_the_default_cache_ends_with_the_original_context(tmp_path):
    build("phi3", PHI).save_pretrained(tmp_path)
    assert load_bare_model(Checkpoint(tmp_path), None, static=False)[0]["get_max_context_len"] == 16


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"is_causal": False}),
        ("gemma3_text", {"use_bidirectional_attention": True}),
        ("bert", {"is_decoder": False}),
    ],
)
def test_a_model_whose_tokens_see_later_ones_is_refused(kind, settings):
    with pytest.raises(lowerkit.LowerkitError, match="is not causal"):
        lowerkit.causal_lm(build(kind, settings), 16)


def test_positions_that_start_after_the_padding_shorten_the_longest_cache():
    with pytest.raises(lowerkit.LowerkitError, match="to the model's 15, not 16"):
        lowerkit.causal_lm(build("roberta", {"is_decoder": True, "max_position_embeddings": 16}), 16)


@pytest.mark.parametrize(
    ("config", "changes"),
    [
        (hf.LlamaConfig(), []),
        (hf.Qwen2Config(use_sliding_window=True, sliding_window=100), [100]),
        (hf.Llama4TextConfig(attention_chunk_size=50, floor_scale=70), [50, 70]),
        (hf.Ministral3Config(), [16384]),
        (hf.Lfm2Config(conv_L_cache=5), [5]),
        (hf.MambaConfig(conv_kernel=6), [6]),
        (hf.T5Config(), [128]),
    ],
)
def test_the_positions_at_which_a_model_changes_are_read_from_its_settings(config, changes):
    assert list_changes(config) == changes


@pytest.mark.parametrize(
    ("counts", "pieces"),
    [
        (range(1, 33), [1, 1, 32, 5, 1, 1, 1, 32, 24, 1, 1]),
        ([1, 16], [1, 1, 16, 16, *[1] * 8, 16, 16, 16, *[1] * 10]),
        ([30], [30, 30, 30]),
    ],
)
def test_a_text_is_split_into_the_calls_that_the_method_takes(counts, pieces):
    assert split_text(100, counts, [40, 4096]) == pieces


def test_single_tokens_cross_the_window_and_reach_the_end_of_a_long_cache():
    model = build("mistral", {"sliding_window": 2500})
    script = write_script(model, 3000)
    calls = [call for call in script.calls if call.label.endswith("a long text")]
    ids, positions = (torch.cat(parts, dim=-1) for parts in zip(*(call.args for call in calls), strict=True))
    assert positions.tolist() == list(range(3000)) and len(calls) < 25
    assert [note for note in script.notes if "token by token" not in note] == []
    assert [int(call.args[1]) for call in calls if len(call.args[1]) == 1] == [0, 1, 2499, 2500, 2501, 2998, 2999]
    wanted = model(ids, use_cache=False).logits
    for call in calls:
        assert_agrees(call.outputs, wanted[:, call.args[1][-1]])


def test_what_lies_past_the_most_calls_is_noted():
    script = write_script(build("llama", {}), 1024, max_prompt=3)
    assert script.notes[0] == "Positions from 764 on were not verified."


@pytest.mark.parametrize(("max_prompt", "is_noted"), [(8, True), (32, False)])
def test_it_is_noted_when_executorchs_runners_would_read_a_prompt_token_by_token(max_prompt, is_noted):
    notes = write_script(build("llama", {}), 32, max_prompt=max_prompt).notes
    assert ["read a prompt token by token" in note for note in notes] == [True] * is_noted


def test_the_model_is_called_only_a_few_times_and_gives_only_the_logits_that_are_needed():
    model, rows = build("llama", {"max_position_embeddings": 4096}), []
    model.lm_head.register_forward_hook(lambda _module, _args, logits: rows.append(logits.shape[1]))
    script = write_script(model, 4096)
    assert len(rows) == 3 + 2 + 4 and sum(rows[3:]) <= len(script.calls)


@pytest.mark.parametrize("length", [3, 2049, 2050, 16_384])
def test_the_passes_of_a_long_text_need_no_more_memory_than_the_first(length):
    passes = list_passes(length)
    assert [position for span in passes for position in span] == list(range(length)) and len(passes[-1]) == 1
    assert max(len(span) * span.stop for span in passes) == min(length - 1, 2048) ** 2


def test_a_recurrent_model_that_cannot_go_on_with_a_prompt_is_asked_token_by_token():
    model = build("mamba", {"state_size": 4})
    calls = [call for call in write_script(model, 24).calls if call.label.endswith("a long text")]
    wanted = model(torch.cat([call.args[0] for call in calls], dim=1), use_cache=False).logits
    ends = itertools.accumulate(len(call.args[1]) for call in calls)
    for call, end in zip(calls, ends, strict=True):
        assert_agrees(call.outputs, wanted[:, end - 1])


@pytest.mark.slow
def test_a_window_that_only_transformers_cache_keeps_is_not_ignored():
    with pytest.raises(lowerkit.LowerkitError, match=r"token 15 of a long text.*max_length"):
        lowerkit.lower(lowerkit.causal_lm(build("llama", {"sliding_window": 8}), 16))


@pytest.mark.slow
def test_a_change_that_no_setting_tells_of_is_found():
    model = build("llama", {})

    def stretch(_module, args, kwargs):
        """Halve all positions once the text is long, as a model with code of its own might."""
        positions = kwargs["position_ids"]
        return args, {"position_ids": torch.where(positions.max() >= 12, positions / 2, positions)}

    model.model.rotary_emb.register_forward_pre_hook(stretch, with_kwargs=True)
    with pytest.raises(lowerkit.LowerkitError, match="token 1 of a long text"):
        lowerkit.lower(lowerkit.causal_lm(model, 16))
