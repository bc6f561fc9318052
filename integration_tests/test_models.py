"""Pretrained models, and small ones of well-known architectures."""

import subprocess
import sys

import pytest
import torch
import transformers as hf
from torch.export import Dim
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

import lowerkit
from harness import partitions
from lowerkit.testing import assert_agrees

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def assert_delegated(program, most_partitions, share=0.99):
    report = program.report.to_dict()
    assert (report["verification"]["status"], report["verification"]["demoted"]) == ("passed", [])
    assert report["delegated_share"] > share
    assert len(partitions(program)) <= most_partitions


@pytest.mark.slow
def test_minilm_takes_a_tokenizers_output_of_any_size_and_returns_its_own_class(tmp_path):
    tokenizer, model = hf.AutoTokenizer.from_pretrained(MINILM), hf.AutoModel.from_pretrained(MINILM)
    example = tokenizer(["A cat."], return_tensors="pt")
    axes = {0: Dim("batch", max=4), 1: Dim("length", max=32)}
    program = lowerkit.lower(model, example, dynamic_shapes=dict.fromkeys(example, axes))
    assert_delegated(program, 4)  # Its 42 MB of layers are cut into parts, so that loading takes less memory.

    batch = tokenizer(["", "Two words", "and then a few more words"], padding=True, return_tensors="pt")
    got, want = program(**batch), model(**batch)
    assert type(got) is type(want)
    assert_agrees(got, want)

    program.save(tmp_path / "minilm.pte")
    elsewhere = """if True:
        import sys, torch, lowerkit
        ids = torch.tensor([[101, 102]])
        result = lowerkit.load(sys.argv[1])(ids, attention_mask=ids * 0 + 1, token_type_ids=ids * 0)
        print(type(result).__name__, list(result.pooler_output.shape))
    """
    done = subprocess.run([sys.executable, "-c", elsewhere, tmp_path / "minilm.pte"], capture_output=True, text=True)
    assert done.stdout == f"{type(want).__name__} [1, 384]\n", done.stderr


SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
IDS, PIXELS = {"input_ids": torch.randint(99, (2, 7))}, {"pixel_values": torch.randn(1, 3, 64, 64)}
ARCHITECTURES = {
    "gpt2": (hf.GPT2Config(n_embd=32, n_layer=2, n_head=4, use_cache=False), IDS),
    "llama": (hf.LlamaConfig(**SMALL, num_key_value_heads=2, vocab_size=99, use_cache=False), IDS),
    "vit": (hf.ViTConfig(**SMALL, image_size=64), PIXELS),
    "resnet": (hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1]), PIXELS),
    "mobilenet": (hf.MobileNetV2Config(depth_multiplier=0.25, initializer_range=0.3), PIXELS),
    "convnext": (hf.ConvNextConfig(num_stages=2, hidden_sizes=[8, 16], depths=[1, 1]), PIXELS),
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture_is_one_partition(name):
    config, inputs = ARCHITECTURES[name]
    assert_delegated(lowerkit.lower(hf.AutoModel.from_config(config), inputs), 1)


def test_a_language_model_keeps_its_cache_between_calls():
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL, num_key_value_heads=2, vocab_size=99)).eval()
    model.generation_config.update(use_cache=True, cache_implementation="static")
    cached = TorchExportableModuleWithStaticCache(model, batch_size=1, max_cache_len=16)
    ids, length = torch.randint(99, (1, 6)), Dim("length", max=16)
    example = {"input_ids": ids[:, :4], "cache_position": torch.arange(4)}
    program = lowerkit.lower(cached, example, dynamic_shapes={"input_ids": {1: length}, "cache_position": {0: length}})
    assert not cached.key_cache_0.any()
    steps = [program(input_ids=ids[:, a:b], cache_position=torch.arange(a, b)) for a, b in ((0, 4), (4, 5), (5, 6))]
    assert_agrees(torch.cat(steps, 1), model(ids, use_cache=False).logits)


def test_a_model_that_returns_its_cache_is_told_what_to_do():
    with pytest.raises(lowerkit.LowerkitError, match="use_cache=False"):
        lowerkit.lower(hf.GPT2Model(hf.GPT2Config(n_embd=32, n_layer=1, n_head=4)), IDS)


def small_llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL, num_key_value_heads=2, vocab_size=99)).eval()


def logits_step_by_step(program, ids, *, spoil_the_cache=False):
    """Return the logits after a prompt of four tokens, and after each of two more."""
    program.reset()
    steps = [program["prefill"](ids[:, :4], torch.arange(4))]
    if spoil_the_cache:
        program["prefill"](98 - ids[:, :4], torch.arange(4))
    steps += [program["decode"](ids[:, n : n + 1], torch.tensor([n])) for n in (4, 5)]
    return torch.stack(steps, 1)


@pytest.mark.parametrize(
    ("mode", "tolerance", "seed"),
    [
        (None, 1e-4, 0),
        ("int4", 0.2, 0),
        pytest.param("int4", 0.2, 1, marks=pytest.mark.long),
        pytest.param("int4", 0.2, 2, marks=pytest.mark.long),
        pytest.param("int8-dynamic", 0.05, 0, marks=pytest.mark.long),
    ],
)
def test_prefill_and_decode_share_weights_and_cache(mode, tolerance, seed):
    torch.manual_seed(seed)
    model, ids = small_llama(), torch.randint(99, (1, 6))
    prefill = lowerkit.causal_lm(model, 32)["forward"]
    decode = lowerkit.Method(prefill.module, (ids[:, :1], torch.tensor([3])))
    program = lowerkit.lower({"prefill": prefill, "decode": decode}, quantize=mode)
    assert_delegated(program, 8, share=0.9)
    assert program.buffer.count(model.lm_head.weight.detach().numpy().tobytes()) == (mode is None)
    steps = logits_step_by_step(program, ids)
    assert_agrees(steps, model(ids, use_cache=False).logits[:, 3:], tolerance)

    # int4 moves the logits nearly as far as a wrong cache does. So the cache is judged against whole prompts, which
    # have the same rounded weights and read nothing from an earlier call. Only an activation may round otherwise.
    whole = torch.stack([program["prefill"](ids[:, :length], torch.arange(length)) for length in (4, 5, 6)], 1)
    cache_tolerance = min(tolerance, 0.02)
    assert_agrees(steps, whole, cache_tolerance)
    with pytest.raises(AssertionError, match="not close"):
        assert_agrees(logits_step_by_step(program, ids, spoil_the_cache=True), whole, cache_tolerance)


RUN_TO_THE_END_OF_THE_CACHE = """
from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner
from lowerkit.upstream import runtime

pieces, config = [], GenerationConfig(echo=False, max_new_tokens=100, temperature=0.0)
with runtime.delegate_options({"XnnpackBackend": {"weight_cache_enabled": True}}):
    TextLLMRunner("model.pte", "tokenizer.json").generate("lowerkit-lowers", config, pieces.append)
open("text", "w", encoding="utf-8").write("".join(pieces))
"""


@pytest.mark.parametrize("max_prompt", [None, 4])
def test_executorchs_llm_runner_gives_pytorchs_text_and_stops_at_a_full_cache(max_prompt, tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers

    # Only printable letters, which the runner's tokenizer returns as they are, and large weights, so that the text
    # depends on the whole prompt.
    letters = {letter: n for n, letter in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet())[:94])}
    config = hf.LlamaConfig(**SMALL, num_key_value_heads=2, vocab_size=94, initializer_range=0.5, eos_token_id=None)
    model = hf.LlamaForCausalLM(config).eval()
    tokenizer = Tokenizer(models.BPE(letters, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    lowerkit.lower(lowerkit.causal_lm(model, 32, max_prompt=max_prompt)).save(tmp_path / "model.pte")
    assert model.generation_config.cache_implementation is None

    command = [sys.executable, "-c", RUN_TO_THE_END_OF_THE_CACHE]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr
    prompt = tokenizer.encode("lowerkit-lowers").ids
    want = model.generate(torch.tensor([prompt]), max_length=32, do_sample=False)[0, len(prompt) :].tolist()
    assert len(want) == 17 and len(set(want)) > 5
    assert (tmp_path / "text").read_text(encoding="utf-8") == "".join(map(tokenizer.id_to_token, want))


@pytest.mark.parametrize("arguments", [{"max_length": 10**6}, {"max_length": 8, "max_prompt": 9}])
def test_a_length_that_the_model_cannot_have_is_refused(arguments):
    with pytest.raises(lowerkit.LowerkitError, match=f"{list(arguments)[-1]} must be"):
        lowerkit.causal_lm(small_llama(), **arguments)
