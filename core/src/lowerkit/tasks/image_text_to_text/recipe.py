"""Chat about images, by a language model that reads an encoder's rows in the place of some tokens."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from lowerkit.errors import LowerkitError
from lowerkit.protocols import ScriptedCall
from lowerkit.settings import Method, Quantize
from lowerkit.tasks.checkpoint import Checkpoint, import_transformers
from lowerkit.tasks.generation.chat import is_unfinished
from lowerkit.tasks.huggingface.generation import TOKENS_TO_VERIFY, Generation, Written
from lowerkit.tasks.huggingface.inputs.text_input import describe_decoding, store_tokenizer
from lowerkit.tasks.huggingface.language_models.causal_lm import choose_max_prompt, list_runner_constants
from lowerkit.tasks.huggingface.language_models.embedding_decoder import EmbeddingDecoder, Flag
from lowerkit.tasks.huggingface.language_models.rope import find_original_context
from lowerkit.tasks.huggingface.positions import count_positions
from lowerkit.tasks.image_text_to_text.messages import read_chat
from lowerkit.tasks.image_text_to_text.processor import ChatImages
from lowerkit.tasks.image_text_to_text.run import PhotoChatRun
from lowerkit.tasks.image_text_to_text.template import ImageTokens, as_parts, list_image_parts
from lowerkit.tasks.media.images import make_pixels, read_image
from lowerkit.tasks.preparation.image_input import have_same_pixels
from lowerkit.tasks.preparation.photo import make_dynamic_shapes
from lowerkit.tasks.recipe import Difference, Fit, Limits
from lowerkit.tasks.stored import StoredTask

# These types are known to agree with transformers. Any other is tried, and refused if it works otherwise.
_KNOWN_TYPES = ("gemma3", "idefics3", "llava", "smolvlm")
# In these, the tokens of an image see each other.
_WITH_IMAGE_BLOCKS = ("gemma3",)
# By default the cache holds this number of tokens beside two of the largest images, rounded up to a power of two.
_ROOM_FOR_TEXT = 1024
_QUESTION = "What is in this picture?"


class _TileEncoder(nn.Module):
    """From a tile to the rows that the language model reads for it, as [1, rows, width]."""

    def __init__(self, model: Any, colours: nn.Module, *, has_flags: bool) -> None:
        super().__init__()
        self.model, self.colours = model, colours
        self.flag = Flag(is_image=True) if has_flags else nn.Identity()

    def forward(self, tile: Tensor) -> Tensor:
        rows: Tensor = self.flag(self.encode(self.colours(tile[None].float())))
        return rows

    def encode(self, pixels: Tensor) -> Tensor:
        base = self.model.base_model
        if hasattr(base, "connector"):  # The function of Idefics3 first looks for tiles that are only padding.
            rows = base.connector(base.vision_model(pixel_values=pixels).last_hidden_state)
        else:
            rows = self.model.get_image_features(pixel_values=pixels, return_dict=True).pooler_output
        return rows[0].reshape(1, -1, rows[0].shape[-1])


class ImageTextToText(Generation):
    name, limits = "image-text-to-text", ("max_length", "max_side")
    run_method = PhotoChatRun
    heads = "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES"

    @classmethod
    def fit(cls, checkpoint: Checkpoint) -> Fit:
        config = checkpoint.config
        if config.is_encoder_decoder or getattr(config, "image_token_id", None) is None:
            return Fit.NONE
        return min(super().fit(checkpoint), Fit.HEAD if config.model_type in _KNOWN_TYPES else Fit.LIKELY)

    def __init__(self, checkpoint: Checkpoint, limits: Limits) -> None:
        self._images = images = ChatImages(checkpoint, limits)
        self._tokenizer = tokenizer = images.processor.tokenizer
        if not images.processor.chat_template:
            raise LowerkitError(f"{checkpoint.name} has no chat template, which would say where its images stand")
        tokenizer.chat_template = images.processor.chat_template
        self._model = model = checkpoint.load_model(import_transformers().AutoModelForImageTextToText)
        has_blocks, smallest = model.config.model_type in _WITH_IMAGE_BLOCKS, next(iter(images.by_grid.values()))
        encoder = _TileEncoder(model, images.colours, has_flags=has_blocks).eval()
        tile = images.tiler(smallest)[0][0]
        tokens = self._find_image_tokens(per_tile=encoder(tile).shape[1])

        length, per_call = self._choose_lengths(tokens, limits)
        decoder = EmbeddingDecoder(model, length, per_call, tokens.per_tile if has_blocks else None)
        decoder.calls_with_images = list(self._ask_about(smallest, tokens, encoder, decoder))
        settings = {**images.settings, "image_tokens": asdict(tokens), **describe_decoding(tokenizer)}
        files = store_tokenizer(tokenizer) | self._store_generation_config()
        self.stored = StoredTask(self.name, checkpoint.public_name, settings | self._describe_decoder(decoder), files)
        self.methods = {
            "tile_image": Method(
                images.tiler.eval(), dynamic_shapes=make_dynamic_shapes(None, images.max_side), quantize=False
            ),
            "encode_tile": Method(encoder),
            **decoder.make_methods(),
            **list_runner_constants(model, length, per_call),
        }
        self.in_float = [encoder.colours, *([encoder.flag] if has_blocks else []), *decoder.in_float]
        self.samples = {"a question about a made-up image": (smallest, _QUESTION), "a greeting": ("Hello",)}

    def _find_image_tokens(self, per_tile: int) -> ImageTokens:
        """A processor has the tokenizer add its special tokens, unless the template starts with the first of them."""
        prompt = self._images.processor.apply_chat_template([as_parts({"role": "user", "content": _QUESTION})])
        starts_itself = bool(self._tokenizer.bos_token and prompt.startswith(self._tokenizer.bos_token))
        return self._images.find_tokens(
            self._model.config.image_token_id, per_tile, adds_special_tokens=not starts_itself
        )

    def _choose_lengths(self, tokens: ImageTokens, limits: Limits) -> tuple[int, int]:
        """Return the most tokens in the cache and in a call. ExecuTorch's runner gives a whole image in one."""
        encoded = (self._tokenizer.encode(text, add_special_tokens=False) for text in tokens.texts.values())
        longest = max(len(tokens.repeat(ids)) for ids in encoded)
        default = min(2 ** (_ROOM_FOR_TEXT + 2 * longest - 1).bit_length(), find_original_context(self._model))
        if (length := limits.choose_length(count_positions(self._model), default)) <= longest:
            raise LowerkitError(f"max_length is {length}, and one image may take {longest} tokens. Give a larger one")
        return length, max(choose_max_prompt(length), longest)

    def _ask_about(
        self, image: Tensor, tokens: ImageTokens, encoder: _TileEncoder, decoder: EmbeddingDecoder
    ) -> Iterator[ScriptedCall]:
        """Yield a call with an image, and the logits of the whole model, which may do more than replace some rows."""
        as_one_tile = {"do_image_splitting": False} if self._images.tiling else {}  # That is quicker.
        inputs = self._process((image, _QUESTION), **as_one_tile)
        ids = inputs["input_ids"]
        if ids.shape[1] <= decoder.max_tokens_per_call:
            is_image = ids == tokens.token_id
            rows = decoder.embedding(ids.masked_fill(is_image, 0))
            rows[is_image] = encoder.flag(encoder.encode(inputs["pixel_values"].flatten(0, -4)))[0]
            logits = self._model(**inputs, use_cache=False).logits[:, -1]
            yield ScriptedCall("a question about an image", (rows, torch.arange(ids.shape[1])), logits)

    def _process(self, given: Any, **options: Any) -> dict[str, Any]:
        """Return what transformers gives the model for an input of the pipeline."""
        messages, sources = read_chat(given)
        for part in list_image_parts(messages):
            part["image"] = read_image(make_pixels(read_image(sources[part.pop("number")]), self._images.max_side))
        continues = is_unfinished(messages)
        inputs = self._images.processor.apply_chat_template(
            list(map(as_parts, messages)),
            add_generation_prompt=not continues,
            continue_final_message=continues,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs=options,
        )
        return dict(inputs)

    def choose_quantize(self, method: str, settings: Quantize) -> Quantize:
        """In 4 bits the encoder would lose more than the language model does, and is no faster than in 8."""
        is_too_few = method == "encode_tile" and settings.mode == "int4"
        return Quantize("int8-dynamic", rounding=settings.rounding) if is_too_few else settings

    def exercise(self, handler: Any, given: Any) -> None:
        handler.write_briefly(given, TOKENS_TO_VERIFY)

    def compare(self, handler: Any, given: Any) -> Difference:
        """A few of the program's pixels round to another level than the processor's, as between its own backends."""
        difference = super().compare(handler, (given, False))
        return super().compare(handler, (given, True)) if difference.size > difference.bound else difference

    def compare_lossy(self, handler: Any, given: Any) -> Difference:
        return super().compare_lossy(handler, (given, False))

    def _write(self, handler: Any, given: tuple[Any, bool]) -> Written:
        """Take an input, and whether transformers is to read the program's own tiles."""
        (chat, reads_own_tiles), images = given, self._images
        prompt, tokens, text = handler.write_briefly(chat, TOKENS_TO_VERIFY)
        if not prompt.is_whole:
            raise LowerkitError(
                f"the conversation does not fit the cache of {self.stored.settings['cache_length']} tokens"
            )
        inputs = self._process(chat)
        if reads_own_tiles and (sources := read_chat(chat)[1]):
            tiles = [handler.methods["tile_image"](make_pixels(read_image(one), images.max_side))[0] for one in sources]
            own, wanted = images.colours(torch.cat(tiles).float()), inputs["pixel_values"]
            if have_same_pixels(own, wanted.flatten(0, -4), images.colours):
                inputs["pixel_values"] = own.view_as(wanted)
        count = min(TOKENS_TO_VERIFY, self.stored.settings["cache_length"] - len(prompt.ids))
        # Without its cache, transformers would read the whole prompt and its images again for each token.
        return Written(tokens, text, {**inputs, "max_new_tokens": count, "use_cache": True})
