"""A checkpoint's weights stay as they are stored, in half precision or in 4 bits, and the results are transformers'.

Here every matrix counts as large, and is read in several blocks.
"""

import json

import pytest
import safetensors.torch
import torch
import transformers as hf

import checkpoints
import lowerkit
from lowerkit import LowerkitError, Quantize
from lowerkit.ir import lazy
from lowerkit.tasks.checkpoint import Checkpoint
from quantized import facts

IDS, POSITIONS = torch.tensor([[5, 80, 31, 200, 9]]), torch.arange(5)
SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"num_key_value_heads": 1, "vocab_size": 259, "max_position_embeddings": 32, "pad_token_id": 258}
ARCHITECTURES = {
    "llama": lambda: hf.LlamaConfig(**SIZES, tie_word_embeddings=True),
    # It has a buffer that would be rounded if the model were built in bfloat16.
    "gemma": lambda: hf.Gemma3TextConfig(**SIZES | {"hidden_size": 96}, head_dim=32),
    # Its matrices are transposed.
    "gpt2": lambda: hf.GPT2Config(n_embd=64, n_layer=1, n_head=2, vocab_size=259, n_positions=32),
    # Its matrices are stacked and joined while it is loaded.
    "mixtral": lambda: hf.MixtralConfig(**SIZES, num_local_experts=3),
}


@pytest.fixture(autouse=True)
def _every_matrix_is_large(monkeypatch):
    monkeypatch.setattr(lazy, "SMALLEST_LAZY", 1024)
    monkeypatch.setattr(lazy, "BLOCK_ELEMENTS", 2048)


def save(folder, architecture="llama", dtype=torch.bfloat16, **options):
    model = checkpoints._lively(hf.AutoModelForCausalLM.from_config(ARCHITECTURES[architecture]()))
    model.generation_config.repetition_penalty = 1.2
    model.to(dtype).save_pretrained(folder, **options)
    checkpoints._bytes().save_pretrained(folder)
    return folder


def load(folder):
    return Checkpoint(folder).load_model(hf.AutoModelForCausalLM)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_model_is_the_one_that_transformers_loads_in_float32(tmp_path, architecture, dtype):
    folder = save(tmp_path, architecture, dtype, max_shard_size="40KB")
    model, own = load(folder), hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    assert all(isinstance(x, lazy.LazyTensor) for x in model.parameters() if x.dim() > 1 and x.numel() >= 1024)
    assert len(list(model.parameters())) == len(list(own.parameters()))  # What was tied still is.
    assert model.generation_config.to_diff_dict() == own.generation_config.to_diff_dict()
    torch.testing.assert_close(model(IDS).logits, own(IDS).logits)


@pytest.mark.parametrize(("architecture", "mode"), [("llama", None), ("llama", "int4"), ("gpt2", "int8-dynamic")])
def test_its_program_is_the_one_of_the_same_weights_in_float32(tmp_path, monkeypatch, architecture, mode):
    folder, settings = save(tmp_path, architecture), mode and Quantize(mode, rounding="nearest")
    program = lowerkit.lower(lowerkit.causal_lm(load(folder), 16), quantize=settings)
    report = program.report.to_dict()
    assert report["verification"]["status"] == "passed" and not report["verification"]["demoted"]
    assert report["delegated_share"] > 0.9

    monkeypatch.undo()
    own = hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert program.buffer == lowerkit.lower(lowerkit.causal_lm(own, 16), quantize=settings, verify=False).buffer


def test_a_model_that_the_user_has_loaded_in_bfloat16_is_never_widened_whole(tmp_path, monkeypatch):
    model = hf.AutoModelForCausalLM.from_pretrained(save(tmp_path), dtype=torch.bfloat16)
    made, make_lazy = [], lazy.make_lazy
    monkeypatch.setattr(lazy, "make_lazy", lambda *args: made.append(make_lazy(*args)) or made[-1])
    program = lowerkit.lower(lowerkit.causal_lm(model, 16), quantize=Quantize("int4", rounding="nearest"))
    matrices = [x for x in model.parameters() if x.dim() == 2]
    assert sum(isinstance(x, lazy.LazyTensor) and x.dtype == torch.float32 for x in made) >= 2 * len(matrices)
    assert all(type(x) is torch.nn.Parameter and x.dtype == torch.bfloat16 for x in matrices)
    assert not program.report.to_dict()["verification"]["demoted"]


def test_a_missing_shard_is_named(tmp_path):
    shard = next(save(tmp_path, max_shard_size="40KB").glob("model-00001-*"))
    shard.unlink()
    with pytest.raises(LowerkitError, match=f"names the file {shard.name}, which is missing"):
        load(tmp_path)


def pack(fields, places=range(8)):
    """Put each eight neighbours in a row into an int32, from its lowest nibble on in the order of `places`."""
    eights = fields.long().unflatten(1, (-1, 8))
    return sum(eights[..., place] << 4 * nibble for nibble, place in enumerate(places)).to(torch.int32)


def as_gptq(steps, zeros, scales, groups):
    return {"qweight": pack(steps).t(), "qzeros": pack(zeros.t() - 1), "scales": scales.t(), "g_idx": groups.int()}


def as_gptq_v2(steps, zeros, scales, groups):
    return as_gptq(steps, zeros + 1, scales, groups)


def as_awq(steps, zeros, scales, _groups):
    places = (0, 2, 4, 6, 1, 3, 5, 7)
    return {"qweight": pack(steps.t(), places), "qzeros": pack(zeros.t(), places), "scales": scales.t()}


def as_compressed_tensors(steps, zeros, scales, _groups):
    tensors = {"weight_packed": pack(steps), "weight_scale": scales, "weight_shape": torch.tensor(steps.shape)}
    return tensors | {"weight_zero_point": pack(zeros.t()).t()}


GROUP = {"targets": ["Linear"], "weights": {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "damp_percent": 0.01}
COMPRESSED = {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"0": GROUP}}
FORMATS = {
    "gptq": (as_gptq, GPTQ),
    "gptq_v2": (as_gptq_v2, GPTQ | {"checkpoint_format": "gptq_v2"}),
    "awq": (as_awq, {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True}),
    "compressed-tensors": (as_compressed_tensors, COMPRESSED),
}


def quantize_checkpoint(folder, name, *, is_symmetric=False, is_scattered=False, is_signed=False, settings=None):
    """Give the checkpoint's layers random integers, and return transformers' model with the floats of those."""
    write, config = FORMATS[name]
    model = hf.AutoModelForCausalLM.from_pretrained(save(folder, dtype=torch.float16), dtype=torch.float32)
    stored = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    for key in [key for key in stored if key.endswith("proj.weight")]:
        outputs, inputs = stored.pop(key).shape
        steps, scales = torch.randint(16, (outputs, inputs)), (0.02 + 0.02 * torch.rand(outputs, inputs // 32)).half()
        zeros = torch.full(scales.shape, 8) if is_symmetric else torch.randint(6, 10, scales.shape)
        scales = scales * torch.randn(scales.shape).sign().half() if is_signed else scales
        groups = (torch.randperm(inputs) if is_scattered else torch.arange(inputs)) // 32
        model.get_parameter(key).data = (steps - zeros[:, groups]) * scales.float()[:, groups]
        parts = write(steps, zeros, scales, groups) | {"bias": torch.zeros(outputs).half()}
        stored |= {key.replace("weight", part): data.contiguous() for part, data in parts.items()}
    safetensors.torch.save_file(stored, folder / "model.safetensors", {"format": "pt"})
    described = json.loads((folder / "config.json").read_text()) | {"quantization_config": config | (settings or {})}
    (folder / "config.json").write_text(json.dumps(described))
    return model.eval()


@pytest.mark.parametrize(("name", "is_scattered"), [*((name, False) for name in FORMATS), ("gptq", True)])
def test_a_quantized_checkpoint_has_the_floats_that_its_integers_stand_for(tmp_path, name, is_scattered):
    own = quantize_checkpoint(tmp_path, name, is_scattered=is_scattered)
    model = load(tmp_path)
    assert all(torch.equal(weight, own.get_parameter(key)) for key, weight in model.named_parameters())
    torch.testing.assert_close(model(IDS).logits, own(IDS).logits)


@pytest.mark.parametrize("form", [{"is_symmetric": True}, {}, {"is_signed": True}], ids=str)
def test_its_program_keeps_the_integers(tmp_path, form):
    own = quantize_checkpoint(tmp_path, "gptq", **form)
    settings = Quantize("int4", skip=["*.embed_tokens", "*.lm_head"])
    program = lowerkit.lower(lowerkit.causal_lm(load(tmp_path), 16), quantize=settings, calibration=[(IDS, POSITIONS)])
    layers = [layer for layer in facts(program)["layers"] if layer["module"].endswith("proj")]
    assert [(layer["precision"], "keeps" in layer["reason"]) for layer in layers] == [("int4", True)] * 7
    assert "stored in float" not in str(program.report) and not program.report.to_dict()["verification"]["demoted"]
    # Only the activations and the scales are rounded. Rounding the weights again would leave about 20 dB.
    # The error of a single text varies by a factor of two, so it is measured over many.
    texts = torch.randint(SIZES["vocab_size"], (64, len(POSITIONS)))
    logits, results = own(texts).logits[:, -1], torch.cat([program(ids[None], POSITIONS) for ids in texts])
    assert (results - logits).norm() < 0.03 * logits.norm()


def test_groups_of_scattered_inputs_are_rounded_anew(tmp_path):
    quantize_checkpoint(tmp_path, "gptq", is_scattered=True)
    settings = Quantize("int4", rounding="nearest")
    program = lowerkit.lower(lowerkit.causal_lm(load(tmp_path), 16), quantize=settings, verify=False)
    reasons = {layer["reason"] for layer in facts(program)["layers"] if layer["module"].endswith("proj")}
    assert reasons == {"the mode is int4"}


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("gptq", {"bits": 3}, "bits=3, and lowerkit reads only 4 or 8"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format='marlin'"),
        ("gptq", {"rotation": "hadamard"}, "has rotation, which lowerkit cannot follow"),
        ("awq", {"version": "gemv"}, "version='gemv'"),
        ("awq", COMPRESSED | {"bits": 0, "version": "", "zero_point": False}, "its safetensors have no weight_packed"),
        ("compressed-tensors", {"transform_config": {"a": 1}}, "has transform_config"),
        ("compressed-tensors", {"config_groups": {"0": GROUP | {"input_activations": {"num_bits": 8}}}}, "input_act"),
    ],
)
def test_a_setting_that_is_not_followed_is_refused(tmp_path, name, settings, cause):
    quantize_checkpoint(tmp_path, name, settings=settings)
    with pytest.raises(LowerkitError, match=cause):
        load(tmp_path)
