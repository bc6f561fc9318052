"""Translation, summaries and the like, by an encoder-decoder such as T5 or BART."""

from typing import Any

import torch
from torch import Tensor

from lowerkit.errors import LowerkitError
from lowerkit.tasks.checkpoint import Checkpoint, import_transformers
from lowerkit.tasks.generation.token_rules import as_list
from lowerkit.tasks.huggingface import samples
from lowerkit.tasks.huggingface.generation import TOKENS_TO_CALIBRATE, TOKENS_TO_VERIFY, Generation, Written
from lowerkit.tasks.huggingface.inputs.sentencepiece_tokenizers import count_marian_ids
from lowerkit.tasks.huggingface.inputs.text_input import TextInput, TextModel, describe_decoding, store_tokenizer
from lowerkit.tasks.huggingface.language_models.cached_decoder import CachedDecoder
from lowerkit.tasks.recipe import Fit, Limits
from lowerkit.tasks.stored import StoredTask
from lowerkit.tasks.text2text_generation.run import TextToTextRun
from lowerkit.tasks.text2text_generation.translation import set_up_languages


class _MarianEncoder(TextModel):
    """Its tokenizer has ids beyond the vocabulary, for the pieces of SentencePiece that the model does not know."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        super().__init__(model, "last_hidden_state")
        self._count, self._unknown = count_marian_ids(tokenizer), tokenizer.unk_token_id

    def forward(self, input_ids: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(input_ids.masked_fill(input_ids >= self._count, self._unknown))


class TextToText(Generation):
    name, limits = "text2text-generation", ("max_length",)
    run_method = TextToTextRun
    heads = "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES"

    @classmethod
    def fit(cls, checkpoint: Checkpoint) -> Fit:
        fit = super().fit(checkpoint)
        # It may have been saved with a class that transformers has since renamed.
        is_likely = fit is Fit.POSSIBLE and not checkpoint.architecture and checkpoint.config.is_encoder_decoder
        return Fit.LIKELY if is_likely else fit

    def __init__(self, checkpoint: Checkpoint, limits: Limits) -> None:
        self._model = model = checkpoint.load_model(import_transformers().AutoModelForSeq2SeqLM)
        self._text = text = TextInput(checkpoint, model, limits)
        self._tokenizer, config = text.tokenizer, model.generation_config
        languages = set_up_languages(text.tokenizer, config)
        if (start := next(iter(as_list(config.decoder_start_token_id) + as_list(config.bos_token_id)), None)) is None:
            raise LowerkitError(f"{checkpoint.name} does not say with which token its decoder starts")
        config.decoder_start_token_id = start
        if type(text.tokenizer).__name__ == "MarianTokenizer":
            if config.encoder_no_repeat_ngram_size or config.encoder_repetition_penalty not in (None, 1):
                raise LowerkitError(
                    "lowerkit cannot follow a generation setting about the source with Marian's tokenizer"
                )
            encoder = text.make_method(_MarianEncoder(model.get_encoder(), text.tokenizer))
        else:
            encoder = text.make_method(TextModel(model.get_encoder(), "last_hidden_state"))
        encoded = encoder.module(**encoder.inputs)
        decoder = CachedDecoder(model, text.max_length, encoded, max_source=text.max_length)
        settings = {
            **text.settings,
            **describe_decoding(text.tokenizer),
            **self._describe_decoder(decoder),
            **languages,
        }
        files = store_tokenizer(text.tokenizer) | self._store_generation_config()
        self.stored = StoredTask(self.name, checkpoint.public_name, settings, files)
        self.methods = {"encoder": encoder, **decoder.make_methods()}
        self.samples = samples.make_texts(text.max_length)

    def exercise(self, handler: Any, given: Any) -> None:
        handler.write_briefly(given, TOKENS_TO_CALIBRATE)

    def _write(self, handler: Any, given: Any) -> Written:
        count = min(TOKENS_TO_VERIFY, self._text.max_length - 1)
        prompt, tokens, text = handler.write_briefly(given, count)
        if isinstance(given, str):
            ids = self._text.tokenize(given)["input_ids"]
        else:
            ids = torch.tensor([self._apply_chat_template(given) if prompt.is_whole else prompt.ids])
        return Written(
            tokens, text, {"input_ids": ids, "attention_mask": torch.ones_like(ids), "max_new_tokens": count}
        )
