"""`causal_lm` with each kind of state and each way of calling a model, and with experts."""

import pytest
import torch
import transformers as hf

import lowerkit
from harness import raising
from lowerkit.quantize.metrics.loss import compare_logits
from lowerkit.report.fallbacks import list_fallbacks
from lowerkit.testing import assert_agrees

pytestmark = pytest.mark.slow
TOKENS = {"vocab_size": 99, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.2}
SMALL = TOKENS | {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
GROUPED = SMALL | {"num_key_value_heads": 2}
EXPERTS = GROUPED | {"num_hidden_layers": 1, "num_local_experts": 4, "num_experts_per_tok": 2}
MODELS = {
    "a sliding window": ("mistral", GROUPED | {"sliding_window": 4}),
    "convolution state": ("lfm2", GROUPED | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 16}),
    "recurrent state": ("mamba", TOKENS | {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4}),
    "a model that must be given its mask": ("opt", SMALL | {"ffn_dim": 64, "word_embed_proj_dim": 32}),
    "a model that must be given its positions": (
        "bamba",
        GROUPED | {"attn_layer_indices": [1], "mamba_n_heads": 8, "mamba_d_state": 8, "mamba_chunk_size": 8},
    ),
    "a model that measures its keys": (
        "gpt_neo",
        SMALL | {"attention_types": [[["global", "local"], 1]], "window_size": 4, "max_position_embeddings": 32},
    ),
    "experts": ("mixtral", EXPERTS),
}


def build(kind, settings):
    return hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(kind, **settings)).eval()


def assert_follows_the_model(program, model, tolerance=None):
    for lengths in ([8, 1, 1, 5, 1], [1, 1, 3]):  # The second text must see nothing of the first.
        ids = torch.randint(3, 99, (1, sum(lengths)))
        wanted = model(ids, use_cache=False).logits
        for positions in torch.arange(sum(lengths)).split(lengths):
            assert_agrees(program(ids[:, positions], positions), wanted[:, positions[-1]], tolerance)


@pytest.mark.parametrize("name", MODELS)
def test_the_program_keeps_what_the_cache_holds_and_forgets_it_at_position_0(name):
    model = build(*MODELS[name])
    program = lowerkit.lower(lowerkit.causal_lm(model, 32, max_prompt=8), verify=False)
    assert_follows_the_model(program, model)
    assert program.report.to_dict()["delegated_share"] > 0.9


def test_a_token_calls_only_the_experts_that_it_uses():
    def count_calls(experts, chosen):
        model = build("mixtral", EXPERTS | {"num_local_experts": experts, "num_experts_per_tok": chosen})
        program = lowerkit.lower(lowerkit.causal_lm(model, 32, max_prompt=8), verify=False)
        steps = program.profile(torch.tensor([[5]]), torch.arange(1)).to_dict()["steps"]
        return sum(step["name"].endswith("on xnnpack") for step in steps)

    assert count_calls(9, 2) == count_calls(5, 2) == count_calls(5, 3) - 1


def test_experts_are_quantized_like_other_layers():
    model = build("mixtral", EXPERTS | {"intermediate_size": 512})
    program = lowerkit.lower(lowerkit.causal_lm(model, 32, max_prompt=8), quantize="int8-dynamic")
    assert program.report.to_dict()["verification"]["status"] == "passed"
    assert len(program.buffer) < 0.4 * 4 * sum(weight.numel() for weight in model.parameters())


def facts(program):
    return program.report.to_dict()["quantization"]["forward"]


def measure_kl(program, model):
    ids = torch.randint(3, 99, (8, 16), generator=torch.Generator().manual_seed(5))
    got = [program(text[None, at : at + 1], torch.tensor([at])).clone() for text in ids for at in range(16)]
    return compare_logits(torch.cat(got), model(ids).logits.flatten(0, 1)).kl


def test_int4_calibrates_on_the_models_own_text_and_gives_the_same_file_each_time():
    model = build("llama", GROUPED | {"hidden_size": 64, "initializer_range": 0.1})
    recipe, before = lowerkit.causal_lm(model, 32), torch.get_rng_state()
    program = lowerkit.lower(recipe, quantize="int4")
    assert torch.equal(torch.get_rng_state(), before)
    torch.manual_seed(1)
    assert lowerkit.lower(recipe, quantize="int4", verify=False).buffer == program.buffer
    assert "tokens that the model wrote" in facts(program)["notes"][-1]

    nearest = lowerkit.lower(recipe, quantize=lowerkit.Quantize("int4", rounding="nearest"), verify=False)
    assert facts(nearest)["notes"] == []
    assert measure_kl(program, model) < 0.85 * measure_kl(nearest, model)
    # Each token of the text is judged, and not only the last of each call.
    [logits] = facts(program)["logits"].values()
    assert logits["rows"] == 768
    assert logits["kl"] == pytest.approx(measure_kl(program, model), rel=0.3)


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        pytest.param("recurrent state", "int4", marks=pytest.mark.long),
        ("experts", "int4"),
        ("a model that must be given its mask", "int8"),
        pytest.param("a sliding window", "auto", marks=pytest.mark.long),
    ],
)
def test_each_mode_that_needs_data_does_without_the_users(name, mode):
    kind, settings = MODELS[name]
    model = build(kind, settings | {"initializer_range": 0.08})
    program = lowerkit.lower(lowerkit.causal_lm(model, 32, max_prompt=8), quantize=mode)
    assert "that the model wrote" in facts(program)["measured_on"]
    assert facts(program)["bound"] == ("max_kl=0.05" if mode == "auto" else None)
    assert measure_kl(program, model) < 0.05


def test_static_int8_leaves_the_logits_unrounded():
    model = build("llama", GROUPED | {"initializer_range": 0.02})
    program = lowerkit.lower(lowerkit.causal_lm(model, 32), quantize="int8")
    precisions = {layer["module"].rpartition(".")[2]: layer["precision"] for layer in facts(program)["layers"]}
    assert (precisions["lm_head"], precisions["q_proj"]) == ("int8-dynamic", "int8")
    logits = program(torch.tensor([[1, 2, 3]]), torch.arange(3))
    assert len(logits.unique()) == logits.numel()


def test_logits_that_are_lost_are_warned_of_in_their_own_terms():
    model = build("llama", GROUPED | {"initializer_range": 1.0})
    with pytest.warns(lowerkit.LowerkitWarning, match=r"KL divergence of .* same top choice in only \d+%.*themselves"):
        lowerkit.lower(lowerkit.causal_lm(model, 32), quantize=lowerkit.Quantize("int4", rounding="nearest"))


def test_a_model_that_cannot_write_is_rounded_to_the_nearest_with_a_warning(monkeypatch):
    model = build("llama", GROUPED | {"initializer_range": 0.05})
    monkeypatch.setattr(type(model), "generate", raising(NotImplementedError("no")))
    with pytest.warns(lowerkit.LowerkitWarning, match="cannot write text.*rounded to the nearest"):
        program = lowerkit.lower(lowerkit.causal_lm(model, 32), quantize="int4")
    assert facts(program)["measured_on"] == "the example inputs"


def test_a_checkpoints_settings_for_generating_do_not_change_the_text_that_it_is_calibrated_on():
    model = build("llama", GROUPED)
    module = lowerkit.causal_lm(model, 32)["forward"].module
    plain = module.quantization_hints().write_calibration(lambda _: True, 128, 0)
    model.generation_config.update(stop_strings=["."], max_time=1e-9, no_repeat_ngram_size=1, num_beams=2)
    assert_agrees(module.quantization_hints().write_calibration(lambda _: True, 128, 0), plain)
    assert model.generation_config.stop_strings == ["."]


def test_a_model_in_bfloat16_is_judged_on_each_token_too():
    model = build("llama", GROUPED | {"num_hidden_layers": 3, "initializer_range": 0.05}).bfloat16()
    program = lowerkit.lower(lowerkit.causal_lm(model, 32), quantize="int4")
    assert facts(program)["logits"]["output"]["rows"] == 768
    assert any("gain most from 8 bits" in layer["reason"] for layer in facts(program)["layers"])


def test_the_users_own_text_takes_the_place_of_the_models(monkeypatch):
    model = build("llama", GROUPED | {"initializer_range": 0.05})
    monkeypatch.setattr(type(model), "generate", raising(AssertionError()))
    *seen, unseen = [(ids, torch.arange(20)) for ids in torch.randint(3, 99, (5, 1, 20))]
    verify = lowerkit.Verify(inputs={"forward": [unseen]})
    program = lowerkit.lower(lowerkit.causal_lm(model, 32), quantize="int4", calibration=seen, verify=verify)
    assert facts(program)["notes"][-1].endswith("on 4 batches of calibration data.")
    assert facts(program)["measured_on"].startswith("Verify.inputs and on 4 batches of calibration data")


def test_writing_the_cache_and_preparing_its_mask_are_harmless_fallbacks():
    model = build("llama", GROUPED | {"hidden_size": 256, "intermediate_size": 1024})
    fallbacks = list_fallbacks(lowerkit.lower(lowerkit.causal_lm(model, 32), verify=False).report.to_dict())
    names = {fallback.name for fallback in fallbacks}
    assert "index_copy" in names and "scaled_dot_product_attention" not in names
    assert not any(fallback.matters for fallback in fallbacks)


@pytest.mark.parametrize("mode", [None, pytest.param("fp16", marks=pytest.mark.long), "int8-dynamic", "int4"])
def test_the_reports_weights_add_up_to_the_file_with_a_tied_table(mode):
    model = build("llama", GROUPED | {"hidden_size": 128, "vocab_size": 8192, "tie_word_embeddings": True})
    # With the table in 4 bits, the head must be in 4 bits too.
    quantize = mode and lowerkit.Quantize(mode, rounding="nearest", overrides={"*": mode} if mode == "int4" else {})
    report = lowerkit.lower(lowerkit.causal_lm(model, 8), quantize=quantize, verify=False).report.to_dict()
    assert 0.8 < sum(op["weight_bytes"] for op in report["ops"]) / report["size_bytes"] <= 1
