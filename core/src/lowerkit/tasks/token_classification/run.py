"""The method `run` of a tagger. It finds the words and the entities as the pipeline does."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch

from lowerkit import assembly as asm
from lowerkit.assembly import Array
from lowerkit.tasks.app import texts
from lowerkit.tasks.app.run_method import App, RunMethod
from lowerkit.tasks.media.text import describe_splitting
from lowerkit.tasks.token_classification import pipeline
from lowerkit.tasks.tokenization.methods import pair_up, read_with_places
from lowerkit.tasks.tokenization.tables import CODE_POINTS, CodeTable
from lowerkit.tasks.tokenization.tokenizer import Encoding


class TaggingRun(RunMethod):
    result, reads_text = "entities", True

    @property
    def labels(self) -> Sequence[str]:
        """The kinds of entity, such as "PER" for the model's "B-PER" and "I-PER"."""
        return list(dict.fromkeys(map(pipeline.find_kind, self.stored.read_labels())))

    def write(self, given: Array, _options: Mapping[str, Any]) -> list[Array]:
        codes, byte_places = read_with_places(given)
        tokens, names = self.tokenizer.encode(codes), self.stored.read_labels()
        labels, scores = self._label_tokens(tokens.ids)
        words, word_ends = self._find_words(tokens, codes)
        labels, sums = labels[words], asm.cat(asm.array([0], torch.float64), scores[words]).cumsum()

        def has_mark(marks: tuple[str, ...]) -> Array:
            return asm.constant([name.startswith(marks) for name in names], torch.bool)[labels]

        kinds = asm.constant([self.labels.index(pipeline.find_kind(name)) for name in names])[labels]
        is_first = (kinds != asm.shift(kinds, -1, -1)) | has_mark(pipeline.OPENING)
        is_first |= asm.shift(has_mark(pipeline.CLOSING), -1, False)
        firsts = (is_first & asm.constant([name != pipeline.OUTSIDE for name in names], torch.bool)[labels]).positions()
        afters = asm.nearest_after(is_first)[firsts]
        means = (sums[afters] - sums[firsts]) / (afters - firsts)
        # Some tokenizers count the space before a word as part of it, and some have a token for it.
        is_shown = asm.cat(asm.array([False], torch.bool), ~texts.find_spaces()[codes])
        starts = asm.nearest_after(is_shown)[tokens.starts[words[firsts]]] - 1
        ends = asm.nearest_before(is_shown)[word_ends[afters - 1]]
        kept = (starts < ends).positions()
        spans = pair_up(byte_places[starts[kept]], byte_places[ends[kept]])
        return [kinds[firsts[kept]].to(torch.int64), means[kept].to(torch.float32), spans]

    def _label_tokens(self, ids: Array) -> tuple[Array, Array]:
        """Return the best label of each token, and its score. A long text is read in the windows of `plan_windows`."""
        frame, count = self.tokenizer.find_frame(), ids.size
        room = self.settings["max_length"] - frame.special_count
        labels, scores = asm.full(count, 0, room=ids.room), asm.full(count, 0, torch.float32, ids.room)
        start, done, last = asm.variable(0), asm.variable(0), asm.larger(count - room, 0)
        with asm.loop() as windows:
            windows.leave_unless(done < count)
            inputs = texts.make_inputs(self.tokenizer, self.settings, [ids.narrow(start, start + room, room)])
            following = asm.smaller(start + room - min(room // 2, pipeline.MOST_OVERLAP), last)
            end = asm.where(start == last, count, (start + room + following) // 2)
            places = asm.arange(end - done, room) + done
            shares = asm.call("forward", *inputs)[0][0][places - start + frame.count_before(0)].softmax()
            labels[places], scores[places] = shares.argmax(), shares.max()
            start.set(following)
            done.set(end)
        return labels, scores

    def _find_words(self, tokens: Encoding, codes: Array) -> tuple[Array, Array]:
        """Return the first token of each word, and the place after its last character."""
        finds_words, marks_pieces = describe_splitting(self.tokenizer.backend)
        count, room = tokens.ids.size, tokens.ids.room
        is_first, ends = asm.full(count, True, torch.bool, room), asm.variable(tokens.ends)
        if not marks_pieces:
            padded = asm.cat(asm.array([0]), codes, asm.array([0]))
            is_space, parts_words = texts.find_spaces()[padded], _find_parting_characters()[padded]
        first = asm.variable(0)
        for token in asm.each(count, 1):
            is_inside = (tokens.words[token] == tokens.words[first]) | (not finds_words)
            if not marks_pieces:
                start, word_start, word_end = tokens.starts[token], tokens.starts[first], ends[first]
                # A tokenizer that finds words may give the space before one as its first token.
                is_blank = (word_end <= word_start) | ((word_end == word_start + 1) & is_space[word_start + 1])
                may_part = (start >= word_end) & ~(is_blank & finds_words)
                is_inside &= ~(may_part & (parts_words[start] | parts_words[start + 1]))
            first.set(asm.where(is_inside, first, token))
            is_first[token], ends[first] = ~is_inside, asm.larger(ends[first], tokens.ends[token])
        words = is_first.positions()
        return words, ends[words]

    def compare(self, app: App, handler: Any, given: Any) -> tuple[Any, Any]:
        labels, scores, spans = (output.tolist() for output in app(given))
        words = [given.encode()[start:end].decode() for start, end in spans]
        got = list(zip([self.labels[label] for label in labels], scores, words, strict=True))
        return got, [(found["label"], found["score"], found["word"]) for found in handler.run(given)]


@cache
def _find_parting_characters() -> CodeTable:
    return CodeTable([pipeline.parts_words(chr(code)) for code in range(CODE_POINTS)])
