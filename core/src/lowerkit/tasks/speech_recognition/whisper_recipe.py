"""Speech recognition by Whisper, with the methods that ExecuTorch's speech runner calls."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from lowerkit.errors import LowerkitError, one_of
from lowerkit.settings import Method
from lowerkit.tasks.checkpoint import Checkpoint, import_transformers
from lowerkit.tasks.huggingface.generation import TOKENS_TO_CALIBRATE, TOKENS_TO_VERIFY, Generation, Written
from lowerkit.tasks.huggingface.inputs.audio_input import ExtractorInput
from lowerkit.tasks.huggingface.inputs.text_input import describe_decoding, load_tokenizer, store_tokenizer
from lowerkit.tasks.huggingface.language_models.cached_decoder import CachedDecoder
from lowerkit.tasks.huggingface.transcripts import is_unlikely
from lowerkit.tasks.recipe import Limits
from lowerkit.tasks.speech_recognition.whisper_alignment import AligningDecoder, AlignmentScores, list_alignment_heads
from lowerkit.tasks.speech_recognition.whisper_decoding import PREVIOUS_TEXT, Thresholds
from lowerkit.tasks.speech_recognition.whisper_run import QUERIES, WhisperRun
from lowerkit.tasks.speech_recognition.whisper_window import shorten_encoder
from lowerkit.tasks.stored import StoredTask

_THRESHOLDS = ("no_speech_threshold", "logprob_threshold", "compression_ratio_threshold")


class SpeechEncoder(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, features: Tensor) -> Tensor:
        return self.model(features, return_dict=True).last_hidden_state


class Recognition(Generation):
    """What the recipes share whose decoder writes a transcript."""

    name = "speech-recognition"
    run_method = WhisperRun
    heads = "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES"

    _audio: ExtractorInput

    def exercise(self, handler: Any, given: Any) -> None:
        handler.transcribe_briefly(self._audio.read_first_window(given), TOKENS_TO_CALIBRATE)


class WhisperRecognition(Recognition):
    limits = ("max_length", "max_seconds")
    own_settings = (
        *_THRESHOLDS,
        *("do_sample", "temperature", "max_length", "force_unique_generate_call"),
        # The tokens with which a text starts.
        *("forced_decoder_ids", "is_multilingual", "lang_to_id", "language", "task", "task_to_id"),
        *("condition_on_prev_tokens", "prev_sot_token_id", "prompt_condition_type"),
        # Timestamps.
        *("alignment_heads", "max_initial_timestamp_index", "no_timestamps_token_id", "return_timestamps"),
    )

    def __init__(self, checkpoint: Checkpoint, limits: Limits) -> None:
        if checkpoint.config.model_type != "whisper":
            raise LowerkitError(
                f"{self.name} takes Whisper, Moonshine or a CTC head, and not {checkpoint.config.model_type}"
            )
        self._model = model = checkpoint.load_model(import_transformers().AutoModelForSpeechSeq2Seq)
        self._audio = audio = ExtractorInput(checkpoint, limits, can_shorten=True)
        self._tokenizer = tokenizer = load_tokenizer(checkpoint)
        samples_per_step = 2 * audio.extractor.hop_length
        if (kept := audio.settings["max_samples"]) < audio.extractor.n_samples:
            shorten_encoder(model, kept // samples_per_step, audio.extractor.n_samples // samples_per_step)
        encoder, prompts = SpeechEncoder(model.get_encoder()).eval(), _describe_prompts(model, tokenizer)
        length = limits.choose_length(model.config.max_target_positions)
        if length <= max(len(prompts["prompt"]), len(prompts["prompt_for_a_language"])):
            raise LowerkitError(f"max_length is {length}, which leaves no room after the tokens that start a text")
        encoded = encoder(audio.preprocess(next(iter(audio.samples.values()))))
        decoding = _take_decoding_settings(model, tokenizer, samples_per_step)
        aligns = "median_filter_width" in decoding
        decoder = AligningDecoder(model, length, encoded) if aligns else CachedDecoder(model, length, encoded, None)
        settings = {
            **audio.settings,
            **describe_decoding(tokenizer),
            **self._describe_decoder(decoder),
            **prompts,
            **decoding,
            "encoded_shape": list(encoded.shape),
        }
        files = store_tokenizer(tokenizer) | self._store_generation_config()
        self.stored = StoredTask(self.name, checkpoint.public_name, settings, files)
        self.methods = {
            # ExecuTorch's runners take the features from a method of this name, in a file that may be the same one.
            "forward": audio.make_method(audio.preprocess, quantize=False),
            "encoder": Method(encoder),
            **decoder.make_methods(),
        }
        if aligns:
            example, shapes = (decoder.get_buffer(QUERIES)[:3] + 1, encoded), ({0: Dim("tokens", max=length)}, None)
            scores = AlignmentScores(list_alignment_heads(model)).eval()
            self.methods["alignment_scores"] = Method(scores, example, dynamic_shapes=shapes, quantize=False)
        self.samples = audio.samples

    def _write(self, handler: Any, given: Any) -> Written:
        window, settings = self._audio.read_first_window(given), self.stored.settings
        count = min(TOKENS_TO_VERIFY, settings["cache_length"] - len(settings["prompt"]))
        prompt, tokens, text = handler.transcribe_briefly(window, count)
        features = self._audio.process(window)
        # Left to itself, `generate` starts again after any timestamp that the model writes.
        arguments = {**features, "force_unique_generate_call": True, "max_new_tokens": count}
        if None in settings["prompt"] and self._is_a_close_second(prompt[1], features):
            arguments["decoder_input_ids"] = torch.tensor([prompt])
        return Written(tokens, text, arguments)

    def _is_a_close_second(self, language: int, features: Mapping[str, Any]) -> bool:
        """Return whether transformers hears another language, but finds this one likely too, as it may in a noise."""
        start, languages = self.stored.settings["prompt"][:1], sorted(set(self.stored.settings["languages"].values()))
        logits = self._model(**features, decoder_input_ids=torch.tensor([start]), return_dict=True).logits[0]
        scores, place = logits[:, languages], languages.index(language)
        return int(scores.argmax()) != place and not is_unlikely(scores, [place])


def _take_decoding_settings(model: Any, tokenizer: Any, samples_per_step: int) -> dict[str, Any]:
    """Return what a `Transcript` follows. The model loses its thresholds, so that it makes one attempt as a check."""
    config = model.generation_config
    thresholds = {name: value for name in _THRESHOLDS if (value := getattr(config, name, None)) is not None}
    # transformers takes no single temperature from a Whisper checkpoint, and a list is meant for the retry.
    if isinstance(config.temperature, list | tuple):
        thresholds["temperature"] = config.temperature
    Thresholds(**thresholds)
    for name in thresholds:
        setattr(config, name, None)
    settings = {"thresholds": thresholds, "tokens_per_window": config.max_new_tokens or config.max_length}
    timestamps = {
        "latest_start": getattr(config, "max_initial_timestamp_index", None),
        "samples_per_step": samples_per_step,
    }
    if (no_timestamps := getattr(config, "no_timestamps_token_id", None)) is not None:
        settings |= {"first_timestamp_id": no_timestamps + 1, "no_speech_id": no_timestamps - 1}
        if model.config.vocab_size > no_timestamps + 1:
            settings["timestamps_on_request"] = timestamps
            if list_alignment_heads(model):
                settings["median_filter_width"] = model.config.median_filter_width
    elif "no_speech_threshold" in thresholds or getattr(config, "return_timestamps", None):
        raise LowerkitError("no_speech_threshold and return_timestamps need the setting no_timestamps_token_id")
    else:
        settings["first_timestamp_id"] = model.config.vocab_size
    if getattr(config, "return_timestamps", None):
        config.return_timestamps = True  # It may also be "word", which gives the same text.
        settings["timestamps"] = timestamps
    if getattr(config, "condition_on_prev_tokens", None):
        start = getattr(config, "prev_sot_token_id", None)
        settings["previous_text_id"] = start or tokenizer.convert_tokens_to_ids(PREVIOUS_TEXT)
    return settings


def _describe_prompts(model: Any, tokenizer: Any) -> dict[str, Any]:
    """Return the tokens with which a text starts, by default and when a call names the language or the task.

    None stands for the language that is heard or named.
    """
    config = model.generation_config
    pairs = getattr(config, "forced_decoder_ids", None) or getattr(model.config, "forced_decoder_ids", None)
    forced = [token for _, token in pairs or ()]
    if getattr(config, "lang_to_id", None) and getattr(config, "is_multilingual", True):
        languages, tasks = _name_languages(config.lang_to_id), config.task_to_id
        language, task = getattr(config, "language", None), getattr(config, "task", None)
        named = [None, tasks[one_of("task", task or "transcribe", tasks)]]
        if language:
            default = [languages[one_of("language", language, languages)], named[1]]
        else:
            default = named if task else forced or [None]
    else:  # It has only English, or the language and the task that its forced tokens name.
        default = named = [token for token in forced if token is not None]
        words = [word.strip("<|>") for word in tokenizer.convert_ids_to_tokens(named)]
        languages = _name_languages({next((word for word in words if len(word) <= 3), "en"): None})
        tasks = {"translate" if "translate" in words else "transcribe": None}

    def complete(middle: list[int | None]) -> list[int | None]:
        last = getattr(config, "no_timestamps_token_id", None)
        ending = [] if last is None or getattr(config, "return_timestamps", None) else [last]
        return [config.decoder_start_token_id, *(token for token in middle if token is None or token != last), *ending]

    prompts = {"prompt": complete(default), "prompt_for_a_language": complete(named)}
    return {**prompts, "languages": languages, "tasks": tasks}


def _name_languages(tokens: Mapping[str, int | None]) -> dict[str, int | None]:
    """Return the token of each language, by its code and by its English name."""
    by_code = {token.strip("<|>"): number for token, number in tokens.items()}
    names = import_transformers().models.whisper.tokenization_whisper.TO_LANGUAGE_CODE
    return by_code | {name: by_code[code] for name, code in names.items() if code in by_code}
