"""Text generation by a causal language model, with its chat template if it has one."""

import copy
from dataclasses import replace
from typing import Any

import torch

from lowerkit.errors import LowerkitError
from lowerkit.tasks.checkpoint import Checkpoint, import_transformers
from lowerkit.tasks.generation.chat import ChatTemplate
from lowerkit.tasks.huggingface import samples
from lowerkit.tasks.huggingface.generation import TOKENS_TO_VERIFY, Generation, Written
from lowerkit.tasks.huggingface.inputs.text_input import describe_decoding, load_tokenizer, store_tokenizer
from lowerkit.tasks.huggingface.language_models.causal_lm import causal_lm
from lowerkit.tasks.huggingface.language_models.draft_scorer import DraftScorer, can_score_drafts
from lowerkit.tasks.huggingface.language_models.rope import find_original_context
from lowerkit.tasks.huggingface.positions import count_positions
from lowerkit.tasks.media.text import MOST_CHARACTERS, Tokenizer
from lowerkit.tasks.recipe import Limits
from lowerkit.tasks.stored import CHAT_TEMPLATE, StoredTask
from lowerkit.tasks.text_generation.run import TextGenerationRun

_DEFAULT_CACHE = 1024
# A template may write the assistant's turns otherwise than the user's.
_CHAT = [
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": "Hi"},
    {"role": "user", "content": "Why is the sea salty?"},
]


class TextGeneration(Generation):
    name, limits = "text-generation", ("max_length",)
    run_method = TextGenerationRun
    heads = "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES"

    def __init__(self, checkpoint: Checkpoint, limits: Limits) -> None:
        self._model = model = checkpoint.load_model(import_transformers().AutoModelForCausalLM)
        self._tokenizer = tokenizer = load_tokenizer(checkpoint)
        length = limits.choose_length(count_positions(model), min(_DEFAULT_CACHE, find_original_context(model)))
        files = store_tokenizer(tokenizer) | self._store_generation_config()
        self.methods = self._without_drafts = causal_lm(model, length)
        forward = self.methods["forward"]
        settings = {
            "decoder": "forward",
            "cache_length": length,
            "max_tokens_per_call": forward.dynamic_shapes[0][1].max,
            "cache_can_go_back": forward.module.cached.can_go_back,
            "longest_step_back": forward.module.cached.longest_step_back,
            "prefix": getattr(model.config, "prefix", None) or "",
            **describe_decoding(tokenizer),
        }
        if can_score_drafts(forward.module.cached):
            scorer = DraftScorer(forward.module.cached, forward.module.max_prompt)
            self.methods = {**self.methods, "forward": replace(forward, module=scorer)}
            settings["max_draft_tokens"] = scorer.longest_draft
        self.stored = StoredTask(self.name, checkpoint.public_name, settings, files)
        texts = {"one word": samples.TEXTS["one word"], "a sentence": samples.SENTENCE}
        fitting = {label: text for label, text in texts.items() if len(self._tokenize(text)) < length}
        self.samples = {**fitting, **self._choose_chat(length)} or {"an empty text": ""}

    def without_sizes_from_data(self) -> "TextGeneration":
        """With drafts, the number of the head's rows depends on data. They are not worth a head on portable kernels."""
        settings = {name: value for name, value in self.stored.settings.items() if name != "max_draft_tokens"}
        recipe = copy.copy(self)
        recipe.methods, recipe.stored = self._without_drafts, replace(self.stored, settings=settings)
        return recipe

    def _choose_chat(self, length: int) -> dict[str, Any]:
        """Return the sample if it fits. transformers would not stop an endless template, so it is not asked."""
        if CHAT_TEMPLATE not in self.stored.files:
            return {}
        template = ChatTemplate(self.stored, Tokenizer(self.stored))
        prompt = template.encode(_CHAT, {})
        if prompt is None:
            raise LowerkitError(f"the chat template makes more than {MOST_CHARACTERS:,} characters of a short chat")
        return {"a chat": _CHAT} if len(prompt) < length else {}

    def exercise(self, handler: Any, given: Any) -> None:
        """A draft that is wrong would not be typical."""
        handler.write_briefly(given, TOKENS_TO_VERIFY, max_draft_tokens=0)

    def _write(self, handler: Any, given: Any) -> Written:
        prompt, tokens, text = handler.write_briefly(given, TOKENS_TO_VERIFY)
        # transformers has no rule for a prompt that is empty or too long, so it gets the pipeline's.
        ids = torch.tensor([self._tokenize(given) if prompt.is_whole else prompt.ids])
        count = min(TOKENS_TO_VERIFY, self.stored.settings["cache_length"] - len(prompt.ids))
        return Written(
            tokens, text, {"input_ids": ids, "attention_mask": torch.ones_like(ids), "max_new_tokens": count}
        )

    def _tokenize(self, given: Any) -> list[int]:
        if isinstance(given, str):
            return self._tokenizer.encode(self.stored.settings["prefix"] + given)
        return self._apply_chat_template(given)
