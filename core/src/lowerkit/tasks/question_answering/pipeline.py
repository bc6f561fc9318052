"""The pipeline of question answering, which finds the answer as a span of its context."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from lowerkit.errors import LowerkitError
from lowerkit.tasks.handler import Handler, Methods
from lowerkit.tasks.media.options import read_count
from lowerkit.tasks.media.text import Tokenizer, describe_splitting, pad_to_listed_length, read_text, split_texts
from lowerkit.tasks.stored import StoredTask

# The windows of a long context overlap by half, up to this number of tokens.
MOST_OVERLAP = 128
# By default, an answer has at most this number of tokens.
LONGEST_ANSWER = 15


class ContextWindow(NamedTuple):
    """A part of the context, with the probability that the answer starts at each of its tokens, and that it ends."""

    first: int
    starts: Tensor
    ends: Tensor


def find_longest_question(max_length: int) -> int:
    """Return the most tokens of a question. The rest of each window is for the context."""
    return max_length // 2


def read_question(given: Any, context: Any = None) -> tuple[str, str]:
    """Return the question and its context."""
    if isinstance(given, Mapping) and {"question", "context"} <= given.keys():
        given = given["question"], given["context"]
    texts = [*(split_texts(given) or [given]), *([] if context is None else [context])]
    if len(texts) != 2:
        raise LowerkitError("give a question and one context, as in run(question, context=text)")
    return read_text(texts[0], "a question"), read_text(texts[1], "a context")


class Answerer(Handler):
    takes_several = True

    def __init__(self, stored: StoredTask, methods: Methods) -> None:
        super().__init__(stored, methods)
        self._tokenizer = Tokenizer(stored)
        self._finds_words, _ = describe_splitting(self._tokenizer.backend)

    def split_batch(self, given: Any, /) -> list[Any] | None:
        """A tuple of texts is a question with its context, and a list is a batch."""
        return None if isinstance(given, tuple) and given and isinstance(given[0], str) else split_texts(given)

    def run(self, given: Any, /, *, context: Any = None, max_answer_len: int = LONGEST_ANSWER) -> dict[str, Any]:
        question, text = read_question(given, context)
        longest = read_count("max_answer_len", max_answer_len)
        encoding = self._tokenizer.backend.encode(question, text)
        own = [place for place, sequence in enumerate(encoding.sequence_ids) if sequence == 1]
        score, first, last = 0.0, None, 0
        for window in self._score_windows(encoding):
            for extra in range(min(longest, len(window.starts))):
                best, place = (window.starts[: len(window.starts) - extra] * window.ends[extra:]).max(0)
                if first is None or best > score:
                    score, first, last = float(best), window.first + int(place), window.first + int(place) + extra
        if first is None:
            return {"answer": "", "score": 0.0, "start": 0, "end": 0}
        words, offsets = ([values[place] for place in own] for values in (encoding.word_ids, encoding.offsets))
        if self._finds_words:  # An answer is made of whole words.
            first, last = words.index(words[first]), len(words) - 1 - words[::-1].index(words[last])
        covered = text[offsets[first][0] : offsets[last][1]]
        answer, start = covered.strip(), offsets[last][1] - len(covered.lstrip())
        return {"answer": answer, "score": score, "start": start, "end": start + len(answer)}

    def score_windows(self, question: str, context: str) -> list[ContextWindow]:
        return list(self._score_windows(self._tokenizer.backend.encode(question, context)))

    def format_result(self, result: Any, /) -> str:
        if isinstance(result, list):
            return "\n".join(map(self.format_result, result))
        return f"{result['score']:.4f}  {result['answer']}  (characters {result['start']} to {result['end']})"

    def _score_windows(self, encoding: Any) -> Iterator[ContextWindow]:
        settings, sequences = self.stored.settings, encoding.sequence_ids
        if (asked := sequences.count(0)) > (most := find_longest_question(settings["max_length"])):
            raise LowerkitError(f"the question has {asked} tokens, and may have {most}. Is it the context?")
        if not (count := sequences.count(1)):
            return
        before, total = sequences.index(1), len(sequences)
        inputs, room = self._tokenizer.make_inputs([encoding]), settings["max_length"] - (total - count)
        step = room - min(room // 2, MOST_OVERLAP)
        for first in range(0, max(count - room, 0) + step, step):
            own = range(before + first, before + min(first + room, count))
            columns = [*range(before), *own, *range(before + count, total)]
            logits = self.methods["forward"](*pad_to_listed_length(settings, [one[:, columns] for one in inputs]))[0]
            # The first token stands for no answer. With it, a window that lacks the answer gives its best a low score.
            shares = logits[[0, *range(before, before + len(own))]].softmax(0)[1:]
            yield ContextWindow(first, shares[:, 0], shares[:, 1])
