"""Speech recognition by Moonshine, whose encoder reads a clip at its own length.

It is decoded as a Whisper would be that has one language, no timestamps and no token for silence.
"""

from typing import Any

from torch.export import Dim

from lowerkit.settings import Method
from lowerkit.tasks.checkpoint import Checkpoint, import_transformers
from lowerkit.tasks.huggingface.generation import TOKENS_TO_VERIFY, Written
from lowerkit.tasks.huggingface.inputs.audio_input import ExtractorInput
from lowerkit.tasks.huggingface.inputs.text_input import describe_decoding, load_tokenizer, store_tokenizer
from lowerkit.tasks.huggingface.language_models.cached_decoder import CachedDecoder
from lowerkit.tasks.recipe import Fit, Limits
from lowerkit.tasks.speech_recognition.whisper_recipe import Recognition, SpeechEncoder
from lowerkit.tasks.stored import StoredTask


class MoonshineRecognition(Recognition):
    limits = ("max_length", "max_seconds")
    own_settings = ("max_length",)

    @classmethod
    def fit(cls, checkpoint: Checkpoint) -> Fit:
        return super().fit(checkpoint) if checkpoint.config.model_type == "moonshine" else Fit.NONE

    def __init__(self, checkpoint: Checkpoint, limits: Limits) -> None:
        self._model = model = checkpoint.load_model(import_transformers().AutoModelForSpeechSeq2Seq)
        self._audio, self._tokenizer = audio, tokenizer = ExtractorInput(checkpoint, limits), load_tokenizer(checkpoint)
        encoder, config = SpeechEncoder(model.get_encoder()).eval(), model.generation_config
        least, most = audio.settings["min_samples"], audio.settings["max_samples"]
        encoded = encoder(audio.preprocess(next(iter(audio.samples.values()))))
        length = limits.choose_length(model.config.max_position_embeddings)
        decoder = CachedDecoder(model, length, encoded, max_source=model._get_feat_extract_output_lengths(most))
        settings = {
            **audio.settings,
            **describe_decoding(tokenizer),
            **self._describe_decoder(decoder),
            "prompt": [config.decoder_start_token_id],
            "thresholds": {},
            "tokens_per_window": config.max_new_tokens or (config.max_length and config.max_length - 1),
            "first_timestamp_id": model.config.vocab_size,
        }
        files = store_tokenizer(tokenizer) | self._store_generation_config()
        self.stored = StoredTask(self.name, checkpoint.public_name, settings, files)
        self.methods = {
            "forward": audio.make_method(audio.preprocess, quantize=False),
            "encoder": Method(encoder, dynamic_shapes=({1: Dim("samples", min=least, max=most)},)),
            **decoder.make_methods(),
        }
        self.samples = audio.samples

    def _write(self, handler: Any, given: Any) -> Written:
        window, count = (
            self._audio.read_first_window(given),
            min(TOKENS_TO_VERIFY, self.stored.settings["cache_length"] - 1),
        )
        _, tokens, text = handler.transcribe_briefly(window, count)
        return Written(tokens, text, {**self._audio.process(window), "max_new_tokens": count})
