"""The pipeline of zero-shot classification, which asks whether a text entails a sentence about each label."""

from typing import Any

import torch

from lowerkit.errors import LowerkitError
from lowerkit.tasks.handler import Handler, Methods
from lowerkit.tasks.media.candidates import make_hypotheses, read_candidates
from lowerkit.tasks.media.text import Tokenizer, pad_to_listed_length, read_text, warn_of_cut
from lowerkit.tasks.stored import StoredTask

TEMPLATE = "This example is {}."


class ZeroShotClassifier(Handler):
    def __init__(self, stored: StoredTask, methods: Methods) -> None:
        super().__init__(stored, methods)
        self._tokenizer = Tokenizer(stored)

    def run(
        self,
        given: Any,
        /,
        *,
        candidate_labels: Any = None,
        hypothesis_template: str = TEMPLATE,
        multi_label: bool = False,
    ) -> dict[str, Any]:
        text, labels = read_text(given, "a text or a list of them"), read_candidates(candidate_labels)
        if multi_label not in (True, False):
            raise LowerkitError(f"multi_label must be True or False, not {multi_label!r}")
        logits = torch.stack([self._judge(text, one) for one in make_hypotheses(hypothesis_template, labels)])
        entailment, contradiction = (logits[:, self.stored.settings[name]] for name in ("entailment", "contradiction"))
        scores = (entailment - contradiction).sigmoid() if multi_label or len(labels) == 1 else entailment.softmax(0)
        order = scores.argsort(descending=True, stable=True).tolist()
        return {"sequence": text, "labels": [labels[index] for index in order], "scores": scores[order].tolist()}

    def format_result(self, result: Any, /) -> str:
        return "\n".join(
            f"{score:.4f}  {label}" for label, score in zip(result["labels"], result["scores"], strict=True)
        )

    def _judge(self, text: str, hypothesis: str) -> torch.Tensor:
        """Return the logits for the pair. Only the text is cut, since the label is at the hypothesis' end."""
        settings, backend = self.stored.settings, self._tokenizer.backend
        premise, second = (backend.encode(one, add_special_tokens=False) for one in (text, hypothesis))
        limit, side = settings["max_length"], settings["truncation_side"]
        if (room := limit - backend.num_special_tokens_to_add(True) - len(second)) < 1:
            raise LowerkitError(f"{hypothesis!r} leaves no room for the text in the {limit} tokens of a call")
        if len(premise) > room:
            warn_of_cut("a text with its label", limit, "start" if side == "right" else "end")
            premise.truncate(room + 1, direction=side)  # See `Tokenizer.encode` for why it is cut twice.
            premise.truncate(room, direction=side)
        inputs = self._tokenizer.make_inputs([backend.post_process(premise, second)])
        return self.methods["forward"](*pad_to_listed_length(settings, inputs))[0]
