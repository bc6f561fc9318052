"""Speech recognition by Whisper, with the methods that ExecuTorch's speech runner calls."""

from typing import Any

from torch import Tensor, nn

from lowerkit.errors import LowerkitError
from lowerkit.pte.stored_task import StoredTask
from lowerkit.recipes.cached_decoder import CachedDecoder
from lowerkit.recipes.checkpoint import Checkpoint, import_transformers
from lowerkit.recipes.tasks.audio_input import AudioInput
from lowerkit.recipes.tasks.generation import TOKENS_TO_CALIBRATE, TOKENS_TO_VERIFY, Generation
from lowerkit.recipes.tasks.limits import Limits
from lowerkit.recipes.tasks.text_input import describe_decoding, load_tokenizer, store_tokenizer
from lowerkit.settings import Method
from lowerkit.task import Difference


class _Encoder(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, features: Tensor) -> Tensor:
        return self.model(features, return_dict=True).last_hidden_state


class WhisperRecognition(Generation):
    name, limits = "speech-recognition", ("max_length",)

    def __init__(self, checkpoint: Checkpoint, limits: Limits) -> None:
        if checkpoint.config.model_type != "whisper":
            raise LowerkitError(f"{self.name} takes Whisper or a CTC head, and not {checkpoint.config.model_type}")
        self._model = model = checkpoint.load_model(import_transformers().AutoModelForSpeechSeq2Seq)
        self._audio, self._tokenizer = audio, tokenizer = AudioInput(checkpoint, limits), load_tokenizer(checkpoint)
        config, encoder = model.generation_config, _Encoder(model.get_encoder()).eval()
        config.return_timestamps = False
        length, prompts = limits.choose_length(model.config.max_target_positions), _make_prompts(config)
        if length <= max(map(len, prompts)):
            raise LowerkitError(f"max_length is {length}, which leaves no room after the tokens that start a text")
        decoder = CachedDecoder(model, length, encoder(audio.preprocess(next(iter(audio.samples.values())))), None)
        no_timestamps = getattr(config, "no_timestamps_token_id", None)
        settings = {
            **audio.settings,
            **describe_decoding(tokenizer),
            **self._describe_decoder(decoder),
            "prompt": prompts[0],
            "prompt_for_a_language": prompts[1],
            "languages": _list_languages(config),
            "first_timestamp_id": model.config.vocab_size if no_timestamps is None else no_timestamps + 1,
        }
        files = store_tokenizer(tokenizer) | self._store_generation_config()
        self.stored = StoredTask(self.name, checkpoint.public_name, settings, files)
        self.methods = {
            # ExecuTorch's runners take the features from a method of this name, in a file that may be the same one.
            "forward": audio.make_method(audio.preprocess, quantize=False),
            "encoder": Method(encoder),
            **self._make_decoder_methods(decoder),
        }
        self.samples = audio.samples

    def exercise(self, handler: Any, given: Any) -> None:
        handler.transcribe_briefly(self._audio.read_first_window(given), TOKENS_TO_CALIBRATE)

    def compare(self, handler: Any, given: Any) -> Difference:
        window, settings = self._audio.read_first_window(given), self.stored.settings
        count = min(TOKENS_TO_VERIFY, settings["cache_length"] - len(settings["prompt"]))
        # Left to itself, `generate` starts again after any timestamp that the model writes.
        inputs = {**self._audio.process(window), "force_unique_generate_call": True}
        return self._compare_with_generate(handler.transcribe_briefly(window, count), inputs, count)


def _make_prompts(config: Any) -> tuple[list[int | None], list[int | None]]:
    """Return the tokens with which a text starts by default, and when a call names the language.

    None stands for the language that is heard or named.
    """
    language, task = getattr(config, "language", None), getattr(config, "task", None)
    forced = [token for _, token in getattr(config, "forced_decoder_ids", None) or ()]
    if not getattr(config, "lang_to_id", None):  # The model knows only English.
        default = named = forced
    else:
        named = [None, config.task_to_id[task or "transcribe"]]
        if language:
            default = [_list_languages(config)[language.lower().strip("<|>")], named[1]]
        else:
            default = named if task else forced or [None]

    def complete(middle: list[int | None]) -> list[int | None]:
        last = getattr(config, "no_timestamps_token_id", None)
        return [config.decoder_start_token_id, *middle, *([] if last is None or last in middle else [last])]

    return complete(default), complete(named)


def _list_languages(config: Any) -> dict[str, int | None]:
    """Return the token of each language, by its code and by its English name."""
    if not getattr(config, "lang_to_id", None):
        return {"en": None, "english": None}
    by_code = {token.strip("<|>"): number for token, number in config.lang_to_id.items()}
    names = import_transformers().models.whisper.tokenization_whisper.TO_LANGUAGE_CODE
    return by_code | {name: by_code[code] for name, code in names.items() if code in by_code}
