"""Text generation by a causal language model, with its chat template if it has one."""

from typing import Any

import torch

from lowerkit.pipelines.chat import read_messages
from lowerkit.pte.stored_task import CHAT_TEMPLATE, StoredTask
from lowerkit.recipes.causal_lm import causal_lm
from lowerkit.recipes.checkpoint import Checkpoint, import_transformers
from lowerkit.recipes.tasks import samples
from lowerkit.recipes.tasks.generation import TOKENS_TO_VERIFY, Generation
from lowerkit.recipes.tasks.limits import Limits
from lowerkit.recipes.tasks.text_input import count_positions, describe_decoding, load_tokenizer, store_tokenizer
from lowerkit.task import Difference

_DEFAULT_CACHE = 1024


class TextGeneration(Generation):
    name, limits = "text-generation", ("max_length",)

    def __init__(self, checkpoint: Checkpoint, limits: Limits) -> None:
        self._model = model = checkpoint.load_model(import_transformers().AutoModelForCausalLM)
        self._tokenizer = tokenizer = load_tokenizer(checkpoint)
        length = limits.choose_length(count_positions(model), _DEFAULT_CACHE)
        self.methods = causal_lm(model, length)
        per_call = self.methods["forward"].dynamic_shapes[0][1].max
        settings = {"decoder": "forward", "cache_length": length, "max_tokens_per_call": per_call}
        files = store_tokenizer(tokenizer) | self._store_generation_config()
        self.stored = StoredTask(self.name, checkpoint.public_name, settings | describe_decoding(tokenizer), files)
        candidates: dict[str, Any] = {"one word": samples.TEXTS["one word"], "a sentence": samples.SENTENCE}
        if CHAT_TEMPLATE in files:
            candidates["a chat"] = [{"role": "user", "content": "Why is the sea salty?"}]
        self.samples = {label: given for label, given in candidates.items() if len(self._tokenize(given)) < length}
        self.samples = self.samples or {"an empty text": ""}

    def exercise(self, handler: Any, given: Any) -> None:
        handler.run(given, max_new_tokens=TOKENS_TO_VERIFY)

    def compare(self, handler: Any, given: Any) -> Difference:
        length = self.stored.settings["cache_length"]
        ids = self._tokenize(given)
        if not 0 < len(ids) < length:  # transformers has no rule for such a prompt, so it gets the pipeline's.
            ids = handler.make_prompt(given, TOKENS_TO_VERIFY)
        count, prompt = min(TOKENS_TO_VERIFY, length - len(ids)), torch.tensor([ids])
        inputs = {"input_ids": prompt, "attention_mask": torch.ones_like(prompt)}
        return self._compare_with_generate(handler.run(given, max_new_tokens=TOKENS_TO_VERIFY), inputs, count)

    def _tokenize(self, given: Any) -> list[int]:
        if isinstance(given, str):
            return self._tokenizer.encode(given)
        return self._tokenizer.apply_chat_template(read_messages(given), add_generation_prompt=True, return_dict=False)
