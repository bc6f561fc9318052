"""A Llama of transformers, through ExecuTorch's own LLM export, with its custom attention and cache ops."""

import json

import torch

# ExecuTorch's Llama has Meta's names for the weights.
RENAMED = {
    "model.": "",
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "self_attn.q_proj": "attention.wq",
    "self_attn.k_proj": "attention.wk",
    "self_attn.v_proj": "attention.wv",
    "self_attn.o_proj": "attention.wo",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
}


def rename(name):
    for old, new in RENAMED.items():
        name = name.replace(old, new)
    return name


def describe(config):
    return {
        "dim": config.hidden_size,
        "hidden_dim": config.intermediate_size,
        "n_heads": config.num_attention_heads,
        "n_kv_heads": config.num_key_value_heads,
        "n_layers": config.num_hidden_layers,
        "norm_eps": config.rms_norm_eps,
        "rope_theta": config.rope_parameters["rope_theta"],
        "vocab_size": config.vocab_size,
        "use_hf_rope": True,
    }


def export(model, path, capacity, *, in_4_bits):
    """Write the program. In 4 bits it is the recipe of ExecuTorch's manual: 8da4w in groups of 32, an int8 table."""
    from executorch.examples.models.llama.export_llama_lib import export_llama
    from executorch.extension.llm.export.config.llm_config import LlmConfig

    checkpoint, params = path.with_suffix(".pth"), path.with_suffix(".json")
    torch.save({rename(name): weight for name, weight in model.state_dict().items()}, checkpoint)
    params.write_text(json.dumps(describe(model.config)))

    config = LlmConfig()
    config.base.checkpoint, config.base.params = str(checkpoint), str(params)
    config.model.use_kv_cache = config.model.use_sdpa_with_kv_cache = True
    config.export.max_seq_length = config.export.max_context_length = capacity
    config.export.output_dir, config.export.output_name = str(path.parent), str(path)
    config.backend.xnnpack.enabled = config.backend.xnnpack.extended_ops = True
    if in_4_bits:
        config.quantization.qmode, config.quantization.group_size = "8da4w", 32
        config.quantization.embedding_quantize = "8,0"
    export_llama(config)
    checkpoint.unlink()


def register_kernels():
    """Load the custom and the quantized kernels, which these programs need and lowerkit's do not."""
    import executorch.extension.llm.custom_ops.custom_ops
    import executorch.kernels.quantized  # noqa: F401
