"""The pipeline has only the file: its methods, its settings and what was stored beside them."""

from typing import Any

import torch
from tokenizers import Tokenizer

from lowerkit import LowerkitError
from lowerkit.tasks import Handler, Methods, StoredTask, read_text


class MaskFiller(Handler):
    def __init__(self, stored: StoredTask, methods: Methods) -> None:
        super().__init__(stored, methods)
        self.tokenizer = Tokenizer.from_buffer(stored.files["tokenizer.json"])
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()

    def run(self, given: Any, /, *, top_k: int = 5) -> list[dict[str, Any]]:
        scores, tokens = (values.tolist() for values in self.score(given).topk(top_k))
        words = self.tokenizer.decode_batch([[token] for token in tokens], skip_special_tokens=False)
        return [{"word": word.strip(), "score": score} for word, score in zip(words, scores, strict=True)]

    def score(self, given: Any) -> torch.Tensor:
        ids = self.tokenizer.encode(read_text(given)).ids
        if len(ids) > (limit := self.stored.settings["max_length"]):
            raise LowerkitError(f"the text has {len(ids)} tokens, and the program takes {limit}")
        return self.methods["forward"](torch.tensor([ids]))[0].softmax(-1)

    def format_result(self, result: Any, /) -> str:
        return "\n".join(f"{found['score']:.4f}  {found['word']}" for found in result)
