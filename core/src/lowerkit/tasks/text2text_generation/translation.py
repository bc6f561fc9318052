"""The languages of a translator such as NLLB or mBART, which writes the language that its first token names."""

from typing import Any

from lowerkit.errors import LowerkitError
from lowerkit.tasks.checkpoint import import_transformers


def set_up_languages(tokenizer: Any, config: Any) -> dict[str, Any]:
    """Return the task's settings for a translator, or none for another model.

    If only the tokenizer names the language to write, that is put into `config`, the model's `GenerationConfig`.
    """
    if codes := getattr(tokenizer, "supported_language_codes", None):  # Marian reads the language before the source.
        return {"language_prefixes": {code.strip("<>"): tokenizer.convert_tokens_to_ids(code) for code in codes}}
    if not hasattr(tokenizer, "set_tgt_lang_special_tokens"):
        return {}
    codes = getattr(tokenizer, "lang_code_to_id", None) or map(str, tokenizer.extra_special_tokens)
    languages = {code: tokenizer.convert_tokens_to_ids(code) for code in codes}
    # The first mBART starts its decoder with the language. The later models have it as the token after their start.
    starts_with_language = config.decoder_start_token_id in languages.values() or (
        isinstance(tokenizer, import_transformers().MBartTokenizer)
        and config.forced_bos_token_id not in languages.values()
    )
    setting = "decoder_start_token_id" if starts_with_language else "forced_bos_token_id"
    if tokenizer.tgt_lang is not None and getattr(config, setting) not in languages.values():
        if tokenizer.tgt_lang not in languages:
            raise LowerkitError(f"the tokenizer's tgt_lang is {tokenizer.tgt_lang!r}, a language that it does not have")
        setattr(config, setting, languages[tokenizer.tgt_lang])
    return {"languages": languages, "language_setting": setting}
