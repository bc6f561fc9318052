"""Translation, summaries and the like, by an encoder-decoder such as T5 or BART."""

from typing import Any

from lowerkit.errors import LowerkitError
from lowerkit.pipelines.text import read_text
from lowerkit.pipelines.token_rules import as_list
from lowerkit.pte.stored_task import StoredTask
from lowerkit.recipes.cached_decoder import CachedDecoder
from lowerkit.recipes.checkpoint import Checkpoint, import_transformers
from lowerkit.recipes.tasks import samples
from lowerkit.recipes.tasks.generation import TOKENS_TO_CALIBRATE, TOKENS_TO_VERIFY, Generation
from lowerkit.recipes.tasks.limits import Limits
from lowerkit.recipes.tasks.text_input import TextInput, TextModel, describe_decoding, store_tokenizer
from lowerkit.task import Difference


class TextToText(Generation):
    name, limits = "text2text-generation", ("max_length",)

    def __init__(self, checkpoint: Checkpoint, limits: Limits) -> None:
        self._model = model = checkpoint.load_model(import_transformers().AutoModelForSeq2SeqLM)
        self._text = text = TextInput(checkpoint, model, limits)
        self._tokenizer, config = text.tokenizer, model.generation_config
        if (start := next(iter(as_list(config.decoder_start_token_id) + as_list(config.bos_token_id)), None)) is None:
            raise LowerkitError(f"{checkpoint.name} does not say with which token its decoder starts")
        encoder = text.make_method(TextModel(model.get_encoder(), "last_hidden_state"))
        encoded = encoder.module(**encoder.inputs)
        decoder = CachedDecoder(model, text.max_length, encoded, max_source=text.max_length)
        settings = {**text.settings, **describe_decoding(text.tokenizer), **self._describe_decoder(decoder)}
        files = store_tokenizer(text.tokenizer) | self._store_generation_config(decoder_start_token_id=start)
        self.stored = StoredTask(self.name, checkpoint.public_name, settings, files)
        self.methods = {"encoder": encoder, **self._make_decoder_methods(decoder)}
        self.samples = samples.make_texts(text.max_length)

    def exercise(self, handler: Any, given: Any) -> None:
        handler.run(given, max_new_tokens=TOKENS_TO_CALIBRATE)

    def compare(self, handler: Any, given: Any) -> Difference:
        count, tokens = min(TOKENS_TO_VERIFY, self._text.max_length - 1), self._text.tokenize(read_text(given))
        tokens.pop("token_type_ids", None)  # `generate` refuses what the model does not take.
        return self._compare_with_generate(handler.run(given, max_new_tokens=count), tokens, count)
