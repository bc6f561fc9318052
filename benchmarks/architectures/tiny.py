"""Makes a tiny model of any transformers architecture, with random weights that let no fault hide."""

import dataclasses

import torch
import transformers

VOCABULARY, WINDOW = 128, 8
_MOST_PARAMETERS = 30_000_000
# A setting with one of these names gets the value before it, in each configuration that has the setting.
_SMALL = [
    (VOCABULARY, "vocab_size vocab_size_per_layer_input unpadded_vocab_size decoder_vocab_size"),
    (128, "max_position_embeddings n_positions max_seq_len"),
    (64, "intermediate_size ffn_dim encoder_ffn_dim decoder_ffn_dim d_ff intermediate_size_mlp ffn_hidden_size"),
    (64, "image_size dff dense_intermediate_size"),
    (32, "hidden_size d_model n_embd embedding_size projection_dim pooler_hidden_size word_embed_proj_dim"),
    (16, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size kv_lora_rank q_lora_rank"),
    (16, "patch_size"),
    (8, "head_dim v_head_dim d_kv kv_channels linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input"),
    (8, "mamba_d_state state_size ssm_state_size mamba_chunk_size chunk_size global_head_dim"),
    (WINDOW, "sliding_window attention_chunk_size window_size local_attention"),
    (4, "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads attention_heads"),
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts linear_num_value_heads"),
    (4, "qk_rope_head_dim qk_nope_head_dim rotary_dim"),
    (2, "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers"),
    (2, "num_key_value_heads num_experts_per_tok moe_k linear_num_key_heads"),
    (1, "n_group n_groups topk_group first_k_dense_replace"),
]
_SMALL_BY_NAME = {name: value for value, names in _SMALL for name in names.split()}
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "sep_token_id": 2, "cls_token_id": 1}
_TOKENS |= {"decoder_start_token_id": 2, "mask_token_id": 3}


def shrink(kind, **settings):
    """Return the configuration of this model type with small sizes, and with the settings on top of those."""
    return transformers.AutoConfig.for_model(kind, **_list_small_settings(kind, settings))


def build(auto, config):
    """Return a model in evaluation mode. Fresh biases and gates are 0 and attention is flat, so all is drawn anew."""
    with torch.device("meta"):
        count = sum(weight.numel() for weight in auto.from_config(config).parameters())
    assert count <= _MOST_PARAMETERS, f"it has {count} parameters"
    model = auto.from_config(config).eval().requires_grad_(False)
    for weight in model.parameters():
        fan_in = weight[0].numel() if weight.dim() > 1 else 1
        if fan_in > 1:  # A ReLU follows most convolutions, and halves the power.
            weight.normal_(std=((2 if weight.dim() == 4 else 1) / fan_in) ** 0.5)
        elif weight.is_floating_point():
            weight.add_(0.1 * torch.randn_like(weight))
    for name, buffer in model.named_buffers():
        if name.endswith(("codebook.embed", "codebook.embed_sum")):
            buffer.normal_()
    return model


def _list_small_settings(kind, settings):
    usual = transformers.AutoConfig.for_model(kind)
    small = {}
    for field in dataclasses.fields(usual):
        value = vars(usual).get(field.name)
        if field.name in _SMALL_BY_NAME and type(value) is int:
            small[field.name] = min(value, _SMALL_BY_NAME[field.name])
        elif field.name in _TOKENS and value is not None:
            small[field.name] = _TOKENS[field.name]
        elif field.name in ("layer_types", "layers_block_type") and value and len(set(value)) == 2:
            small[field.name] = list(dict.fromkeys(value))
        elif field.name in ("text_config", "vision_config") and value is not None:
            own = _list_small_settings(value.model_type, settings.get(field.name, {}))
            settings = settings | {field.name: own | {"model_type": value.model_type}}
    return small | settings
