"""Tiny Hugging Face checkpoints with their tokenizers and processors, for the tests of tasks. Weights are random."""

import json
import string
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

BUILDERS = {}
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
LAYERS = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64}
LAYERS |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
STAGES = {"embedding_size": 8, "hidden_sizes": [8, 16, 16, 32], "depths": [1, 1, 1, 1]}
CONVOLUTIONS = {"conv_dim": [16] * 3, "conv_stride": [10, 4, 4], "conv_kernel": [20, 4, 4]}
CONVOLUTIONS |= {"num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 2}
ANIMALS = {"id2label": dict(enumerate(["cat", "dog", "émeu", "fox", "gnu", "hen"]))}
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}[{{ message.role[0] }}]{{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}[a]{% endif %}"
)


def save(name, folder):
    """Write the checkpoint of that name, which is the same each time, and return its folder."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        for part in BUILDERS[name](Path(folder)):
            part.save_pretrained(folder)
    return folder


def photo(width=160, height=120, seed=0):
    """Return smooth blotches, which look different when they are turned."""
    coarse = np.random.default_rng(seed).integers(256, size=(5, 6, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def sound(seconds, rate=16_000, seed=0):
    """Return tones that swell and fade. At any rate they are the same sound."""
    generator, time = np.random.default_rng(seed), np.arange(int(seconds * rate)) / rate
    pitches, swells = generator.uniform(100, 6000, (40, 1)), generator.uniform(1, 4, (40, 1))
    return (0.02 * np.sin(2 * np.pi * pitches * time) * np.sin(np.pi * swells * time) ** 2).sum(0).astype(np.float32)


def _builder(function):
    return BUILDERS.setdefault(function.__name__, function)


def _lively(model):
    """Draw the weights anew. With those of a fresh model, every input gives nearly the same result."""
    for name, weight in model.eval().requires_grad_(False).named_parameters():
        if weight.dim() > 1 and weight[0].numel() > 1:
            weight.normal_(std=((2 if weight.dim() == 4 else 1) / weight[0].numel()) ** 0.5)
        elif name.endswith("bias"):
            weight.add_(0.1 * torch.randn_like(weight))
    return model


def _word_pieces(**options):
    letters = [*string.ascii_lowercase, *(f"##{letter}" for letter in string.ascii_lowercase), *".,!?"]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "cat", "sat", *letters]
    return hf.BertTokenizer(vocab={token: number for number, token in enumerate(tokens)}, **options)


def _list_bytes():
    return {byte: number for number, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}


def _bytes(single="$A", **options):
    """Return a tokenizer with a token for each byte, and then <s>, </s> and <pad>."""
    plain = Tokenizer(models.BPE(_list_bytes(), []))
    plain.pre_tokenizer, plain.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    plain.add_special_tokens(["<s>", "</s>", "<pad>"])
    plain.post_processor = processors.TemplateProcessing(single, special_tokens=[("<s>", 256), ("</s>", 257)])
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    return hf.PreTrainedTokenizerFast(tokenizer_object=plain, **special, **options)


_BYTE_IDS = {"vocab_size": 259, "bos_token_id": 256, "eos_token_id": 257, "pad_token_id": 258}


def _bert(kind, **settings):
    return _lively(kind(hf.BertConfig(vocab_size=64, max_position_embeddings=48, **SIZES, **settings)))


def write_modules(folder, pooling, *more, **text_settings):
    """Write the files of sentence-transformers."""
    kinds = ["Transformer", "Pooling", *more]
    modules = [
        {"name": str(n), "path": f"{n}_{kind}" if n else "", "type": f"sentence_transformers.models.{kind}"}
        for n, kind in enumerate(kinds)
    ]
    pooling = {"word_embedding_dimension": SIZES["hidden_size"], **pooling}
    contents = {"modules.json": modules, "1_Pooling/config.json": pooling, "sentence_bert_config.json": text_settings}
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(content))


@_builder
def embedder(folder):
    write_modules(folder, {"pooling_mode_mean_tokens": True}, "Normalize", max_seq_length=24)
    return _bert(hf.BertModel), _word_pieces()


@_builder
def embedder_with_a_head(folder):
    write_modules(folder, {"pooling_mode_cls_token": True, "pooling_mode_max_tokens": True}, "Dense")
    prompts = {"prompts": {"query": "q: "}, "default_prompt_name": "query"}
    (folder / "config_sentence_transformers.json").write_text(json.dumps(prompts))
    (folder / "2_Dense").mkdir()
    dense = {"in_features": 64, "out_features": 8, "activation_function": "torch.nn.modules.activation.Tanh"}
    (folder / "2_Dense/config.json").write_text(json.dumps(dense))
    save_file(
        {"linear.weight": torch.randn(8, 64) / 8, "linear.bias": torch.randn(8)}, folder / "2_Dense/model.safetensors"
    )
    # RoBERTa has two positions fewer than its table, and this tokenizer does not say so.
    config = hf.RobertaConfig(vocab_size=64, max_position_embeddings=34, pad_token_id=1, **SIZES)
    return _lively(hf.RobertaModel(config, add_pooling_layer=False)), _word_pieces(truncation_side="left")


@_builder
def masked_model(_folder):
    return _bert(hf.BertForMaskedLM), _word_pieces()


@_builder
def text_classifier(_folder):
    return _bert(hf.BertForSequenceClassification, **ANIMALS), _word_pieces(model_max_length=48)


@_builder
def reranker(_folder):
    return _bert(hf.BertForSequenceClassification, num_labels=1), _word_pieces(model_max_length=48)


@_builder
def tagger(_folder):
    labels = dict(enumerate(["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]))
    return _bert(hf.BertForTokenClassification, id2label=labels), _word_pieces(model_max_length=48)


@_builder
def answerer(_folder):
    return _bert(hf.BertForQuestionAnswering), _word_pieces(model_max_length=48)


@_builder
def inference_model(_folder):
    labels = ["contradiction", "neutral", "entailment"]
    numbers = {"id2label": dict(enumerate(labels)), "label2id": {label: n for n, label in enumerate(labels)}}
    config = hf.BartConfig(max_position_embeddings=48, decoder_start_token_id=257, **numbers, **LAYERS, **_BYTE_IDS)
    tokenizer = _bytes(model_max_length=48)
    tokenizer.backend_tokenizer.post_processor = processors.RobertaProcessing(("</s>", 257), ("<s>", 256))
    return _lively(hf.BartForSequenceClassification(config)), tokenizer


_PATCHES = {"image_size": 32, "patch_size": 8, **SIZES}
_SQUARE = {"size": {"height": 32, "width": 32}}
_CROPPED = {"size": {"shortest_edge": 36}, "crop_size": {"height": 32, "width": 32}}


@_builder
def image_embedder(_folder):
    return _lively(hf.Dinov2Model(hf.Dinov2Config(**_PATCHES))), hf.BitImageProcessor(**_CROPPED)


@_builder
def clip(_folder):
    tokens = [*_list_bytes(), *(f"{byte}</w>" for byte in _list_bytes()), "ca", "at</w>", "cat</w>"]
    vocabulary = {token: number for number, token in enumerate([*tokens, "<|startoftext|>", "<|endoftext|>"])}
    tokenizer = hf.CLIPTokenizer(vocabulary, [("c", "a"), ("a", "t</w>"), ("ca", "t</w>")], model_max_length=40)
    text = {"vocab_size": 517, "bos_token_id": 515, "eos_token_id": 516, "max_position_embeddings": 40, **SIZES}
    model = hf.CLIPModel(hf.CLIPConfig(text_config=text, vision_config=_PATCHES, projection_dim=16))
    return _lively(model), tokenizer, hf.CLIPImageProcessor(**_CROPPED)


@_builder
def clip_for_images(_folder):
    model = hf.CLIPVisionModelWithProjection(hf.CLIPVisionConfig(projection_dim=16, **_PATCHES))
    return _lively(model), hf.CLIPImageProcessor(**_CROPPED)


@_builder
def siglip(_folder):
    text = {"max_position_embeddings": 64, **SIZES, **_BYTE_IDS}
    model = _lively(hf.SiglipModel(hf.SiglipConfig(text_config=text, vision_config=_PATCHES)))
    model.logit_scale.fill_(2), model.logit_bias.fill_(-1)
    tokenizer = _bytes("$A </s>", model_max_length=64, model_input_names=["input_ids"])
    return model, tokenizer, hf.SiglipImageProcessor(**_SQUARE)


@_builder
def trocr(_folder):
    """Its halves differ in width, so a layer lies between them."""
    sizes = {name: size for name, size in LAYERS.items() if name.startswith("decoder")}
    decoder = hf.TrOCRConfig(d_model=16, max_position_embeddings=40, tie_word_embeddings=False, **sizes, **_BYTE_IDS)
    config = hf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(hf.ViTConfig(**_PATCHES), decoder)
    model = _lively(hf.VisionEncoderDecoderModel(config))
    model.generation_config = hf.GenerationConfig(decoder_start_token_id=257, eos_token_id=257, pad_token_id=258)
    return model, _bytes("<s> $A </s>"), hf.ViTImageProcessor(**_SQUARE)


@_builder
def vit_gpt2(_folder):
    """One layer makes both the keys and the values of its cross-attention."""
    decoder = hf.GPT2Config(n_embd=32, n_layer=2, n_head=2, n_positions=40, tie_word_embeddings=False, **_BYTE_IDS)
    config = hf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(hf.ViTConfig(**_PATCHES), decoder)
    model = _lively(hf.VisionEncoderDecoderModel(config))
    model.generation_config = hf.GenerationConfig(decoder_start_token_id=256, eos_token_id=257, pad_token_id=258)
    return model, _bytes(), hf.ViTImageProcessor(**_SQUARE)


@_builder
def blip(_folder):
    text = {"vocab_size": 64, "bos_token_id": 2, "sep_token_id": 3, "max_position_embeddings": 40, **SIZES}
    config = hf.BlipConfig(text_config={**text, "encoder_hidden_size": 32}, vision_config=_PATCHES)
    return _lively(hf.BlipForConditionalGeneration(config)), _word_pieces(), hf.BlipImageProcessor(**_SQUARE)


_SEEING_TEXT = {**SIZES, **_BYTE_IDS, "vocab_size": 280, "max_position_embeddings": 512, "num_key_value_heads": 1}
_PARTS = "{% for part in message.content %}{{ IMAGE if part.type == 'image' else TEXT }}{% endfor %}"


def _seeing_bytes(*tokens, single="$A", **names):
    tokenizer = _bytes(single, extra_special_tokens=names or None)
    tokenizer.add_tokens(list(tokens), special_tokens=True)
    return tokenizer


@_builder
def smolvlm(_folder):
    """It has up to 3 by 3 tiles and the whole, with 4 tokens for each. An image changes a turn's opening."""
    marks = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
    tokenizer = _seeing_bytes("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *marks)
    template = (
        "<s>{% for message in messages %}{{ message.role }}:{{ '' if message.content[0].type == 'image' else ' ' }}"
        + _PARTS.replace("IMAGE", "'<image>'").replace("TEXT", "part.text")
        + "<end_of_utterance>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
    )
    images = hf.Idefics3ImageProcessor(size={"longest_edge": 90}, max_image_size={"longest_edge": 32})
    text = {"model_type": "llama", **_SEEING_TEXT}
    config = hf.Idefics3Config(text_config=text, vision_config=_PATCHES, image_token_id=259, pad_token_id=258)
    model = _lively(hf.Idefics3ForConditionalGeneration(config))
    model.generation_config.eos_token_id = 257
    return model, hf.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=template)


@_builder
def gemma3(_folder):
    """An image has 16 tokens, which see each other, though the sliding window is shorter."""
    names = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = _seeing_bytes(single="<s> $A", **names)
    template = (
        "{{ bos_token }}{% for message in messages %}[{{ message.role[0] }}]"
        + _PARTS.replace("IMAGE", "'<start_of_image>'").replace("TEXT", "part.text | trim")
        + "</s>{% endfor %}{% if add_generation_prompt %}[a]{% endif %}"
    )
    layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 12}
    text = {**_SEEING_TEXT, **layers, "head_dim": 16, "query_pre_attn_scalar": 16, "max_position_embeddings": 4096}
    ids = {f"{name}_index": tokenizer.convert_tokens_to_ids(token) for name, token in names.items()}
    config = hf.Gemma3Config(
        text_config=text, vision_config=_PATCHES, mm_tokens_per_image=16, **ids, tie_word_embeddings=False
    )
    images = hf.Gemma3ImageProcessor(**_SQUARE)
    processor = hf.Gemma3Processor(images, tokenizer, chat_template=template, image_seq_length=16)
    return _lively(hf.Gemma3ForConditionalGeneration(config)), processor


@_builder
def llava(_folder):
    """Its tokenizer adds the first token, and its template puts a message's images first."""
    template = (
        "{% for message in messages %}{{ message.role | upper }}: "
        + _PARTS.replace("IMAGE", "'<image>\n'").replace("TEXT", "''")
        + _PARTS.replace("IMAGE", "''").replace("TEXT", "part.text + ' '")
        + "{% endfor %}{% if add_generation_prompt %}ASSISTANT:{% endif %}"
    )
    vision = hf.CLIPVisionConfig(**_PATCHES | {"num_hidden_layers": 2})
    config = hf.LlavaConfig(vision_config=vision, text_config=hf.LlamaConfig(**_SEEING_TEXT), image_token_index=259)
    counts = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    tokenizer, images = _seeing_bytes("<image>", single="<s> $A"), hf.CLIPImageProcessor(**_CROPPED)
    processor = hf.LlavaProcessor(images, tokenizer, chat_template=template, **counts)
    return _lively(hf.LlavaForConditionalGeneration(config)), processor


@_builder
def depth_anything(_folder):
    stages = {"out_indices": [1, 2], "reshape_hidden_states": False, "num_hidden_layers": 2}
    neck = {"reassemble_hidden_size": 32, "reassemble_factors": [2, 1], "neck_hidden_sizes": [8, 16]}
    backbone = hf.Dinov2Config(**_PATCHES | stages)
    config = hf.DepthAnythingConfig(backbone_config=backbone, patch_size=8, fusion_hidden_size=8, **neck)
    processor = hf.DPTImageProcessor(**_SQUARE, keep_aspect_ratio=True, ensure_multiple_of=8, resample=3)
    return _lively(hf.DepthAnythingForDepthEstimation(config)), processor


@_builder
def image_classifier(_folder):
    model = _lively(hf.ResNetForImageClassification(hf.ResNetConfig(**STAGES, **ANIMALS)))
    return model, hf.ConvNextImageProcessor(size={"shortest_edge": 56}, crop_pct=0.875)


def _detr_backbone(*stages, kind=hf.ResNetConfig):
    return {"backbone_config": kind(out_indices=list(stages), **STAGES), "num_queries": 10, **LAYERS, **ANIMALS}


_FITTING = {"size": {"shortest_edge": 96, "longest_edge": 160}}


@_builder
def detr(_folder):
    return _lively(hf.DetrForObjectDetection(hf.DetrConfig(**_detr_backbone(4)))), hf.DetrImageProcessor(**_FITTING)


@_builder
def conditional_detr(_folder):
    model = hf.ConditionalDetrForObjectDetection(hf.ConditionalDetrConfig(**_detr_backbone(4)))
    return _lively(model), hf.ConditionalDetrImageProcessor(**_FITTING)


@_builder
def yolos(_folder):
    config = hf.YolosConfig(
        image_size=[96, 160], num_detection_tokens=10, **SIZES | {"num_hidden_layers": 2}, **ANIMALS
    )
    return _lively(hf.YolosForObjectDetection(config)), hf.YolosImageProcessor(**_FITTING)


@_builder
def rt_detr(_folder):
    channels = {"encoder_in_channels": [16, 16, 32], "encoder_hidden_dim": 32, "decoder_in_channels": [32] * 3}
    config = hf.RTDetrConfig(**_detr_backbone(2, 3, 4, kind=hf.RTDetrResNetConfig), **channels)
    return _lively(hf.RTDetrForObjectDetection(config)), hf.RTDetrImageProcessor(size={"height": 64, "width": 64})


@_builder
def segformer(_folder):
    stages = {"hidden_sizes": [8, 16], "depths": [1, 1], "sr_ratios": [2, 1], "num_attention_heads": [1, 2]}
    config = hf.SegformerConfig(num_encoder_blocks=2, decoder_hidden_size=16, **stages, **ANIMALS)
    model = _lively(hf.SegformerForSemanticSegmentation(config))
    return model, hf.SegformerImageProcessor(size={"height": 64, "width": 96})


@_builder
def waveform_classifier(_folder):
    config = hf.Wav2Vec2Config(classifier_proj_size=16, **SIZES, **CONVOLUTIONS, **ANIMALS)
    return _lively(hf.Wav2Vec2ForSequenceClassification(config)), hf.Wav2Vec2FeatureExtractor()


@_builder
def spectrogram_classifier(_folder):
    model = hf.ASTForAudioClassification(hf.ASTConfig(max_length=128, num_mel_bins=32, **SIZES, **ANIMALS))
    return _lively(model), hf.ASTFeatureExtractor(max_length=128, num_mel_bins=32)


@_builder
def ctc(folder):
    letters = ["<pad>", "<s>", "</s>", "<unk>", "|", *string.ascii_uppercase, "'"]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "vocab.json").write_text(json.dumps({letter: number for number, letter in enumerate(letters)}))
    model = hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(vocab_size=len(letters), **SIZES, **CONVOLUTIONS))
    return _lively(model), hf.Wav2Vec2CTCTokenizer(folder / "vocab.json"), hf.Wav2Vec2FeatureExtractor()


@_builder
def whisper(_folder):
    special = ["endoftext", "startoftranscript", "en", "de", "translate", "transcribe", "startofprev", "notimestamps"]
    ids = {name: 256 + number for number, name in enumerate(special)}
    tokenizer = hf.WhisperTokenizer(vocab=_list_bytes(), merges=[])
    tokenizer.add_special_tokens({"extra_special_tokens": [f"<|{name}|>" for name in special[1:]]})
    tokens = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), ids["endoftext"])
    tokens |= {"decoder_start_token_id": ids["startoftranscript"], "begin_suppress_tokens": [ids["endoftext"]]}
    lengths = {"max_source_positions": 100, "max_target_positions": 40}
    model = _lively(
        hf.WhisperForConditionalGeneration(
            hf.WhisperConfig(vocab_size=264, tie_word_embeddings=False, **LAYERS, **lengths, **tokens)
        )
    )
    model.model.decoder.embed_tokens.weight *= 8  # Otherwise the text would hardly depend on its earlier tokens.
    model.generation_config = hf.GenerationConfig(
        **tokens,
        max_length=40,
        suppress_tokens=list(range(94, 256)) + list(range(257, 264)),
        is_multilingual=True,
        lang_to_id={f"<|{code}|>": ids[code] for code in ("en", "de")},
        task_to_id={task: ids[task] for task in ("translate", "transcribe")},
        no_timestamps_token_id=ids["notimestamps"],
    )
    return model, tokenizer, hf.WhisperFeatureExtractor(chunk_length=2)


@_builder
def timed_whisper(folder):
    """It has a timestamp for each step of its window, and heads that time words. Its texts have spaces."""
    model, tokenizer, extractor = whisper(folder)
    model.resize_token_embeddings(264 + 101, mean_resizing=False)
    tokenizer.add_tokens([f"<|{step / 50:.2f}|>" for step in range(101)])
    head, space = model.proj_out.weight, _list_bytes()["Ġ"]
    head[264:] = 0.1 * torch.randn_like(head[264:])
    head[256:264], head[space] = 1.5 * head[256:264], 2 * head[space]
    model.generation_config.suppress_tokens.remove(space)
    model.generation_config.alignment_heads = [[0, 1], [1, 0]]
    model.generation_config.max_initial_timestamp_index = 10
    return model, tokenizer, extractor


@_builder
def moonshine(_folder):
    sizes = {
        f"{half}_num_{part}": 2 for half in ("encoder", "decoder") for part in ("attention_heads", "key_value_heads")
    }
    sizes |= {
        "hidden_size": 32,
        "intermediate_size": 64,
        "encoder_num_hidden_layers": 1,
        "decoder_num_hidden_layers": 2,
    }
    config = hf.MoonshineConfig(
        max_position_embeddings=40, decoder_start_token_id=256, tie_word_embeddings=False, **sizes, **_BYTE_IDS
    )
    model = _lively(hf.MoonshineForConditionalGeneration(config))
    model.generation_config.update(max_length=24, suppress_tokens=[*range(94, 257), 258])
    return model, _bytes("<s> $A"), hf.Wav2Vec2FeatureExtractor(do_normalize=False, return_attention_mask=True)


def _voice(folder, letters, settings, **options):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "vocab.json").write_text(json.dumps({letter: number for number, letter in enumerate(letters)}))
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "ffn_dim": 32, "flow_size": 8, "spectrogram_bins": 9}
    sizes |= {"upsample_initial_channel": 32, "upsample_rates": [4, 2], "upsample_kernel_sizes": [8, 4]}
    sizes |= {
        "resblock_kernel_sizes": [3],
        "resblock_dilation_sizes": [[1, 3]],
        "posterior_encoder_num_wavenet_layers": 1,
    }
    sizes |= {"prior_encoder_num_flows": 2, "prior_encoder_num_wavenet_layers": 1, "depth_separable_num_layers": 1}
    sizes |= {"duration_predictor_num_flows": 2, "duration_predictor_filter_channels": 16}
    model = _lively(hf.VitsModel(hf.VitsConfig(vocab_size=len(letters), **sizes, **settings)))
    model.text_encoder.project.weight *= 0.3
    model.decoder.conv_post.weight *= 0.3
    return model, hf.VitsTokenizer(folder / "vocab.json", phonemize=False, **options)


@_builder
def vits(folder):
    """As in MMS, the token for padding is also a letter."""
    return _voice(folder, "k '-" + string.ascii_lowercase.replace("k", "") + "é", {}, pad_token="k")


@_builder
def vits_with_speakers(folder):
    """Its durations are not drawn, and it reads romanized text with punctuation."""
    settings = {"num_speakers": 3, "speaker_embedding_size": 4, "use_stochastic_duration_prediction": False}
    return _voice(folder, "_ .," + string.ascii_lowercase, settings | {"speaking_rate": 0.5}, is_uroman=True)


def train_sentencepiece(path, text, **options):
    import sentencepiece

    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        sentences, settings = (
            iter(text.split(". ") * 4),
            {"vocab_size": 70, "hard_vocab_limit": False, "minloglevel": 2},
        )
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=sentences, model_writer=file, **settings, **options)
    return sentencepiece.SentencePieceProcessor(str(path))


ENGLISH = "Anna took the early train to the sea. The cat sat on the mat, and then the journey was better. Hello, [a-b]"


@_builder
def marian(folder):
    """It writes two languages. Its vocabulary lacks a piece of the source's, and has letters of the target alone."""
    german = (
        "Anna nahm den frühen Zug zur See. Die Katze saß auf der Matte, und dann war die Reise schöner. Quark für dich"
    )
    models = [
        train_sentencepiece(folder / name, text) for name, text in (("source.spm", ENGLISH), ("target.spm", german))
    ]
    pieces = {one.id_to_piece(number) for one in models for number in range(3, one.get_piece_size())} - {"▁the"}
    vocabulary = ["</s>", "<unk>", ">>deu<<", ">>fra<<", *sorted(pieces), "<pad>"]
    (folder / "vocab.json").write_text(json.dumps({piece: number for number, piece in enumerate(vocabulary)}))
    pad = len(vocabulary) - 1
    ids = {"eos_token_id": 0, "forced_eos_token_id": 0, "pad_token_id": pad, "decoder_start_token_id": pad}
    config = hf.MarianConfig(vocab_size=pad + 1, max_position_embeddings=64, scale_embedding=True, **LAYERS, **ids)
    model = _lively(hf.MarianMTModel(config))
    model.generation_config.update(num_beams=2, max_length=20, bad_words_ids=[[pad]], no_repeat_ngram_size=2)
    return model, hf.MarianTokenizer(*(str(folder / name) for name in ("source.spm", "target.spm", "vocab.json")))


@_builder
def chat_model(_folder):
    model = _lively(hf.LlamaForCausalLM(hf.LlamaConfig(max_position_embeddings=96, **SIZES, **_BYTE_IDS)))
    model.generation_config.repetition_penalty = 1.2
    return model, _bytes("<s> $A", chat_template=TEMPLATE)


@_builder
def plain_language_model(_folder):
    return _lively(
        hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=32, n_layer=1, n_head=2, n_positions=32, **_BYTE_IDS))
    ), _bytes()


@_builder
def t5(_folder):
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_decoder_layers": 2, "num_heads": 2}
    model = hf.T5ForConditionalGeneration(hf.T5Config(decoder_start_token_id=258, **sizes, **_BYTE_IDS))
    model.generation_config.no_repeat_ngram_size = 2
    return _lively(model), _bytes("$A </s>", model_max_length=80)


@_builder
def bart(_folder):
    config = hf.BartConfig(max_position_embeddings=48, decoder_start_token_id=257, **LAYERS, **_BYTE_IDS)
    model = _lively(hf.BartForConditionalGeneration(config))
    rules = {"forced_bos_token_id": 256, "forced_eos_token_id": 257, "no_repeat_ngram_size": 3, "min_length": 10}
    model.generation_config.update(num_beams=4, **rules)
    return model, _bytes("<s> $A </s>")
