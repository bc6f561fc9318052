"""The architectures of the sweep, by transformers' model type. A setting is given only where `tiny` cannot guess it."""

from functools import partial

from tasks import describe_image, encode_text, generate_text, hear, match_text_and_image, see, speak, translate
from tiny import VOCABULARY, WINDOW, shrink


def _list(task, plain="", **special):
    """Return a builder for each model type in `plain`, and for those that are given with their settings."""
    entries = {kind: {} for kind in plain.split()} | special
    return {name: partial(task, **{"kind": name} | settings) for name, settings in sorted(entries.items())}


_ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": WINDOW}
_LATENT = {"num_key_value_heads": 4, "head_dim": 4}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8}
_DENSE_DECODERS = """
    apertus arcee biogpt bitnet bloom codegen cohere cohere2 ctrl diffllama ernie4_5 exaone4 falcon gemma gemma2
    gemma3_text glm glm4 gpt2 gpt_bigcode gpt_neox gptj granite helium llama ministral3
    mistral modernbert-decoder mpt nanochat olmo olmo2 olmo3 opt persimmon phi phi3 qwen2 qwen3 seed_oss smollm3
    stablelm starcoder2 vaultgemma xglm
"""
_STAGES = {"embedding_size": 8, "hidden_sizes": [8, 16, 16, 32], "depths": [1, 1, 1, 1]}
_WINDOWED = {"patch_size": 4, "embed_dim": 16, "depths": [2, 2], "num_heads": [2, 4], "window_size": 4}
_PYRAMID = {"depths": [1, 1, 1, 1], "hidden_sizes": [8, 16, 20, 32]}


def _resnet(*stages, kind="resnet"):
    return shrink(kind, out_indices=list(stages), **_STAGES)


def _detector(backbone, **settings):
    return {"auto": "ForObjectDetection", "backbone_config": backbone, "num_queries": 10} | settings


_REAL_TIME = {"encoder_in_channels": [16, 16, 32], "encoder_hidden_dim": 32, "decoder_in_channels": [32] * 3}
_SWIN = shrink(
    "swin", **_WINDOWED | {"depths": [1] * 4, "num_heads": [1] * 4, "window_size": 2}, out_indices=[1, 2, 3, 4]
)
_DINO = shrink("dinov2", num_hidden_layers=4, out_indices=[1, 2, 3, 4], reshape_hidden_states=False)
_NECK = {"neck_hidden_sizes": [8, 8, 16, 16], "fusion_hidden_size": 16}
_CONVOLUTIONS = {"conv_dim": [16] * 3, "conv_stride": [5, 2, 2], "conv_kernel": [10, 3, 3]}
_CONVOLUTIONS |= {"num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 2, "vocab_size": 32}
_CODEC = {"auto": "", "fixed": (1, 1, 320), "hidden_size": 16, "num_filters": 4, "upsampling_ratios": [4, 2]}
_CODEC |= {"codebook_size": 32, "codebook_dim": 16}
_SPEECH = {"auto": "ForSpeechSeq2Seq", "decodes": True}
_VOCODER = {"upsample_initial_channel": 16, "upsample_rates": [4, 2], "upsample_kernel_sizes": [8, 4]}
_VOCODER |= {"resblock_kernel_sizes": [3], "resblock_dilation_sizes": [[1, 3]]}
_OPEN_VOCABULARY = {"auto": "ForZeroShotObjectDetection", "text_config": {"max_position_embeddings": 64}}
_IMAGE_TOKEN = {"image_token_index": VOCABULARY - 1}

CATALOG = {
    "Language models": _list(
        generate_text,
        _DENSE_DECODERS,
        gemma3n_text={"num_hidden_layers": 4, "num_kv_shared_layers": 2, "laurel_rank": 4, "intermediate_size": 64}
        | {"layer_types": _ALTERNATING["layer_types"] * 2},
        gemma4_text={},
        gpt_neo={"attention_types": [[["global", "local"], 1]]},
        hunyuan_v1_dense={"head_dim": 8},
        minicpm3=_LATENT,
        ministral={"head_dim": 8},
        nemotron={"num_key_value_heads": 2},
    ),
    "Language models with experts": _list(
        generate_text,
        "ernie4_5_moe glm4_moe gpt_oss granitemoe llama4_text minimax_m2 mixtral olmoe phimoe qwen2_moe",
        deepseek_v2=_LATENT | {"num_experts_per_tok": 2},
        deepseek_v3=_LATENT,
        hunyuan_v1_moe={"head_dim": 8, "num_experts": 4, "moe_topk": 2},
        jetmoe={},
        qwen3_moe={"num_local_experts": 4},
    ),
    "Recurrent and hybrid language models": _list(
        generate_text,
        "falcon_mamba mamba olmo_hybrid qwen3_5_moe_text qwen3_5_text qwen3_next",
        bamba=_MAMBA | {"attn_layer_indices": [1]},
        falcon_h1=_MAMBA | {"mamba_d_ssm": 64},
        granitemoehybrid=_MAMBA | {"layer_types": ["mamba", "attention"]},
        jamba={"attn_layer_period": 2, "attn_layer_offset": 1},
        lfm2={"layer_types": ["conv", "full_attention"], "block_multiple_of": 16},
        lfm2_moe={"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
        mamba2={"num_heads": 8},
        nemotron_h={"layers_block_type": ["mamba", "attention", "moe"], "mamba_num_heads": 8, "mamba_head_dim": 8},
        recurrent_gemma={"num_hidden_layers": 3, "attention_window_size": WINDOW, "lru_width": 32},
        rwkv={"attention_hidden_size": 32},
        zamba2={"layers_block_type": ["mamba", "hybrid"], "n_mamba_heads": 8},
    ),
    "Text encoders": _list(
        encode_text,
        "albert bert camembert convbert data2vec-text deberta deberta-v2 distilbert electra ernie eurobert layoutlm "
        "megatron-bert modernbert mpnet nomic_bert rembert roberta roformer squeezebert xlm-roberta",
        esm={"vocab_size": VOCABULARY, "pad_token_id": 0, "position_embedding_type": "rotary"},
        longformer={"attention_window": WINDOW},
        mobilebert={"intra_bottleneck_size": 16, "num_feedforward_networks": 2},
    ),
    "Translation and summaries": _list(
        translate, "bart blenderbot m2m_100 marian mbart mt5 pegasus plbart switch_transformers t5 umt5"
    ),
    "Image and video classification": _list(
        see,
        "beit data2vec-vision dinov2 dinov2_with_registers ijepa vit",
        bit=_STAGES | {"num_groups": 2},
        convnext=_PYRAMID | {"patch_size": 4},
        convnextv2=_PYRAMID | {"patch_size": 4},
        cvt={"embed_dim": [8, 12, 24], "depth": [2, 2, 3]},
        deit={"auto": ""},
        dinov3_vit={"auto": ""},
        efficientnet={"width_coefficient": 0.25, "depth_coefficient": 0.3, "hidden_dim": 320},
        focalnet={"patch_size": 4, "embed_dim": 8, "depths": [1, 1, 1, 1]},
        hiera={"embed_dim": 8, "depths": [1, 1, 1, 1], "image_size": [64, 64]},
        levit={"auto": "", "hidden_sizes": [16, 32, 48], "depths": [1, 1, 1], "num_attention_heads": [1, 2, 3]},
        mobilenet_v1={"depth_multiplier": 0.25},
        mobilenet_v2={"depth_multiplier": 0.25},
        mobilevit={"patch_size": 2, "hidden_sizes": [16, 16, 16], "neck_hidden_sizes": [8, 8, 16, 16, 16, 16, 32]},
        mobilevitv2={"patch_size": 2, "width_multiplier": 0.25, "n_attn_blocks": [1, 1, 1]},
        poolformer=_PYRAMID,
        pvt_v2=_PYRAMID,
        regnet=_STAGES | {"groups_width": 8},
        resnet=_STAGES,
        swiftformer={"depths": [1, 1, 1, 1], "embed_dims": [8, 16, 16, 32]},
        swin=_WINDOWED,
        swinv2=_WINDOWED,
        timesformer={"auto": "ForVideoClassification", "shape": (1, 4, 3, 64, 64), "num_frames": 4},
        videomae={"auto": "ForVideoClassification", "shape": (1, 4, 3, 64, 64), "num_frames": 4},
        vivit={"auto": "ForVideoClassification", "shape": (1, 4, 3, 64, 64), "num_frames": 4},
    ),
    "Detection, segmentation and depth": _list(
        see,
        conditional_detr=_detector(_resnet(4)),
        d_fine=_detector(_resnet(2, 3, 4, kind="rt_detr_resnet"), **_REAL_TIME, encoder_layers=1),
        deformable_detr=_detector(_resnet(2, 3, 4), num_feature_levels=3),
        depth_anything={"auto": "ForDepthEstimation", "backbone_config": _DINO, "reassemble_hidden_size": 32}
        | _NECK
        | {"patch_size": 14, "shape": (1, 3, 56, 56)},
        detr=_detector(_resnet(4)),
        dpt={"auto": "ForDepthEstimation", "num_hidden_layers": 4, "backbone_out_indices": [0, 1, 2, 3]} | _NECK,
        glpn={"auto": "ForDepthEstimation", "decoder_hidden_size": 16} | _PYRAMID,
        mask2former={"auto": "ForUniversalSegmentation", "backbone_config": _SWIN, "num_queries": 10}
        | dict.fromkeys(("feature_size", "mask_feature_size", "hidden_dim", "dim_feedforward"), 32),
        rt_detr=_detector(_resnet(2, 3, 4, kind="rt_detr_resnet"), **_REAL_TIME),
        rt_detr_v2=_detector(_resnet(2, 3, 4, kind="rt_detr_resnet"), **_REAL_TIME),
        segformer={"auto": "ForSemanticSegmentation", "decoder_hidden_size": 16} | _PYRAMID,
        superpoint={"auto": "ForKeypointDetection", "encoder_hidden_sizes": [8, 8, 16, 16], "decoder_hidden_size": 16},
        swin2sr={"auto": "ForImageToImage", "shape": (1, 3, 16, 16)} | _WINDOWED | {"patch_size": 1},
        table_transformer=_detector(_resnet(4), kind="table-transformer"),
        upernet={
            "auto": "ForSemanticSegmentation",
            "backbone_config": _resnet(1, 2, 3, 4),
            "use_auxiliary_head": False,
        },
        yolos={"auto": "ForObjectDetection", "image_size": [96, 128], "num_detection_tokens": 10},
    ),
    "Speech and sound": _list(
        hear,
        **dict.fromkeys(("data2vec-audio", "hubert", "sew", "unispeech", "wav2vec2", "wavlm"), _CONVOLUTIONS),
        **{"wav2vec2-conformer": _CONVOLUTIONS, "wav2vec2-bert": {"features": 160, "vocab_size": 32}},
        **{
            "audio-spectrogram-transformer": {"auto": "ForAudioClassification", "fixed": (1, 64, 128), "max_length": 64}
        },
        dac={"auto": "", "fixed": (1, 1, 320), "encoder_hidden_size": 4, "decoder_hidden_size": 16, "n_codebooks": 2}
        | {"downsampling_ratios": [2, 4], "codebook_size": 32},
        encodec=_CODEC | {"num_lstm_layers": 1, "target_bandwidths": [30.0]},
        mimi=_CODEC
        | {"num_key_value_heads": 4, "head_dim": 4, "num_quantizers": 3, "upsample_groups": 16}
        | {"vector_quantization_hidden_dimension": 16},
        moonshine=_SPEECH
        | {f"{side}_num_{part}": 2 for side in ("encoder", "decoder") for part in ("hidden_layers", "attention_heads")},
        parakeet_ctc={
            "features": 16,
            "encoder_config": shrink("parakeet_encoder", num_mel_bins=16, num_key_value_heads=4),
        },
        speech_to_text=_SPEECH | {"features": 80, "conv_channels": 16},
        whisper=_SPEECH | {"fixed": (1, 80, 60), "max_source_positions": 30},
    )
    | _list(
        speak,
        fastspeech2_conformer={"auto": "", "encoder_linear_units": 32, "decoder_linear_units": 32},
        vits=_VOCODER
        | {"flow_size": 16, "noise_scale": 0.0, "noise_scale_duration": 0.0, "prior_encoder_num_flows": 1},
    ),
    "Images with text": _list(
        match_text_and_image,
        "blip chinese_clip clip siglip",
        owlv2=_OPEN_VOCABULARY,
        owlvit=_OPEN_VOCABULARY,
    )
    | _list(
        describe_image,
        gemma3=_IMAGE_TOKEN | {"mm_tokens_per_image": 4, "image_tokens": 4},
        git={"image_tokens": 0},
        idefics3={"image_token_id": VOCABULARY - 1, "image_tokens": 4, "shape": (1, 1, 3, 64, 64)},
        llava=_IMAGE_TOKEN,
        paligemma=_IMAGE_TOKEN | {"marks_prefix": True},
        smolvlm={"image_token_id": VOCABULARY - 1, "image_tokens": 4, "shape": (1, 1, 3, 64, 64)},
    ),
}
