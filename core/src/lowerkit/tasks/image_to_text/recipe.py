"""Reading and captioning, by an encoder of images and a decoder that attends to it, as in TrOCR and BLIP."""

import copy
from typing import Any

from torch import Tensor, nn

from lowerkit.errors import LowerkitError
from lowerkit.tasks.checkpoint import Checkpoint, import_transformers
from lowerkit.tasks.generation.token_rules import as_list
from lowerkit.tasks.huggingface.generation import TOKENS_TO_CALIBRATE, TOKENS_TO_VERIFY, Generation, Written
from lowerkit.tasks.huggingface.inputs.image_input import ProcessorInput
from lowerkit.tasks.huggingface.inputs.text_input import describe_decoding, load_tokenizer, store_tokenizer
from lowerkit.tasks.huggingface.language_models.cached_decoder import CachedDecoder
from lowerkit.tasks.huggingface.positions import count_positions
from lowerkit.tasks.image_to_text.run import ImageToTextRun
from lowerkit.tasks.media import frames
from lowerkit.tasks.media.images import read_image
from lowerkit.tasks.networks import ImageModel, Network
from lowerkit.tasks.recipe import Difference, Fit, Limits
from lowerkit.tasks.stored import StoredTask

_DEFAULT_CACHE = 256
# For each type of model, these are the names of its encoder and of its decoder.
_PARTS = {"vision-encoder-decoder": ("encoder", "decoder"), "blip": ("vision_model", "text_decoder")}


class _Decoder(nn.Module):
    """Lets a decoder that is a model of its own be called as an encoder-decoder is."""

    def __init__(self, decoder: Any, generation_config: Any) -> None:
        super().__init__()
        self.decoder, self.generation_config = decoder, generation_config
        self.config, self.dtype = decoder.config, decoder.dtype

    def forward(self, decoder_input_ids: Tensor, encoder_outputs: Any, use_cache: bool, past_key_values: Any) -> Any:
        encoded = encoder_outputs.last_hidden_state
        return self.decoder(
            decoder_input_ids, encoder_hidden_states=encoded, use_cache=use_cache, past_key_values=past_key_values
        )


class ImageToText(Generation):
    name, limits = "image-to-text", ("max_length", "max_side")
    run_method = ImageToTextRun
    heads = "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES"

    @classmethod
    def fit(cls, checkpoint: Checkpoint) -> Fit:
        return super().fit(checkpoint) if checkpoint.config.model_type in _PARTS else Fit.NONE

    def __init__(self, checkpoint: Checkpoint, limits: Limits) -> None:
        self._model = model = checkpoint.load_model(import_transformers().AutoModelForImageTextToText)
        self._tokenizer, self._image = load_tokenizer(checkpoint), ProcessorInput(checkpoint, limits)
        own_decoder = getattr(model, _PARTS[model.config.model_type][1])
        model.generation_config = _read_generation_config(model, checkpoint.name)
        self.samples = self._image.samples
        encoder = self._make_encoder(self._image)
        encoded = encoder(*frames.shoot(read_image(next(iter(self.samples.values()))), self._image.settings).arguments)
        length = limits.choose_length(count_positions(own_decoder), _DEFAULT_CACHE)
        decoder = CachedDecoder(_Decoder(own_decoder, model.generation_config), length, encoded, max_source=None)
        settings = {**self._image.settings, **describe_decoding(self._tokenizer), **self._describe_decoder(decoder)}
        files = store_tokenizer(self._tokenizer) | self._store_generation_config()
        self.stored = StoredTask(self.name, checkpoint.public_name, settings, files)
        self.methods = {"encoder": self._image.make_method(encoder), **decoder.make_methods()}
        self.in_float = [encoder.preprocess]

    def _make_encoder(self, image_input: Any) -> ImageModel:
        def call(model: Any, pixels: Tensor, _framing: Any) -> Tensor:
            states = getattr(model, _PARTS[model.config.model_type][0])(pixel_values=pixels)[0]
            # A model has this layer if its two halves differ in width.
            return model.enc_to_dec_proj(states) if hasattr(model, "enc_to_dec_proj") else states

        network = Network("", self._model, [], image_input, {}, self.reference, self._model.generate, call)
        return ImageModel(network, gives_logits=False)

    def without_sizes_from_data(self) -> "ImageToText":
        twin, image_input = copy.copy(self), self._image.without_sizes_from_data()
        encoder = self._make_encoder(image_input)
        twin.methods, twin.in_float = (
            {**self.methods, "encoder": image_input.make_method(encoder)},
            [encoder.preprocess],
        )
        return twin

    def exercise(self, handler: Any, given: Any) -> None:
        handler.write_briefly(given, TOKENS_TO_CALIBRATE)

    def compare(self, handler: Any, given: Any) -> Difference:
        image, compare = self._image.read(given), super().compare
        return self._image.compare(image, lambda pixels: compare(handler, (image, pixels)))

    def compare_lossy(self, handler: Any, given: Any) -> Difference:
        return super().compare_lossy(handler, (self._image.read(given), None))

    def _write(self, handler: Any, given: tuple[Any, Tensor | None]) -> Written:
        """Take an image, and the pixels that transformers is to read in the place of its processor's, if any."""
        count = min(TOKENS_TO_VERIFY, self.stored.settings["cache_length"] - 1)
        _, tokens, text = handler.write_briefly(given[0], count)
        return Written(tokens, text, {**self._image.process(*given), "max_new_tokens": count})


def _read_generation_config(model: Any, name: str) -> Any:
    """Return the settings with which the model's own `generate` writes."""
    if model.config.model_type == "blip":  # It has its decoder write, and ends at another token than that would.
        config, text = model.text_decoder.generation_config, model.config.text_config
        config.decoder_start_token_id, config.eos_token_id = text.bos_token_id, text.sep_token_id
        return config
    config = model.generation_config
    if (start := next(iter(as_list(config.decoder_start_token_id) + as_list(config.bos_token_id)), None)) is None:
        raise LowerkitError(f"{name} does not say with which token its decoder starts")
    config.decoder_start_token_id = start
    return config
