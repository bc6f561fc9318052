"""The method `run` of question answering. It reads the same windows as the pipeline, and finds the same span."""

from collections.abc import Mapping
from typing import Any

import torch

from lowerkit import assembly as asm
from lowerkit.assembly import Array, Number
from lowerkit.tasks.app import texts
from lowerkit.tasks.app.run_method import App, Option, RunMethod
from lowerkit.tasks.media.text import describe_splitting
from lowerkit.tasks.question_answering import pipeline
from lowerkit.tasks.stored import StoredTask
from lowerkit.tasks.tokenization import utf8
from lowerkit.tasks.tokenization.methods import read_with_places
from lowerkit.tasks.tokenization.tokenizer import Encoding


class AnsweringRun(RunMethod):
    result, reads_text = "answer", True

    def __init__(self, stored: StoredTask) -> None:
        super().__init__(stored)
        self.options = [
            Option("context", "", "The text in which the answer is.", self.most_bytes, is_raw=True),
            Option("max_answer_len", pipeline.LONGEST_ANSWER, "The most tokens of an answer."),
        ]

    def write(self, given: Array, options: Mapping[str, Any]) -> list[Array]:
        asm.require(options["max_answer_len"] >= 1, "max_answer_len must be at least 1")
        question, (codes, byte_places) = self.tokenizer.encode(utf8.read(given)), read_with_places(options["context"])
        most = pipeline.find_longest_question(self.settings["max_length"])
        asm.require(question.ids.size <= most, f"the question has more than the {most} tokens that it may have")
        context, start, end, score = self.tokenizer.encode(codes), asm.variable(0), asm.variable(0), asm.variable(0.0)
        with asm.when(context.ids.size > 0):
            best, first, last = self._find_tokens(question.ids, context.ids, options["max_answer_len"])
            score.set(best)
            for variable, place in zip((start, end), self._find_characters(context, codes, first, last), strict=True):
                variable.set(place)
        span = asm.array([byte_places[start], byte_places[end]], torch.int64)
        return [utf8.write(codes[start:end]), asm.array([score], torch.float32), span]

    def _find_tokens(self, question: Array, context: Array, longest: Number) -> tuple[Number, Number, Number]:
        """Return the best score in any window, and the first and the last token of that answer."""
        frame, limit = self.tokenizer.find_frame(2), self.settings["max_length"]
        room = limit - frame.special_count - question.size
        before = question.size + frame.count_before(1)
        step = room - asm.smaller(room // 2, pipeline.MOST_OVERLAP)
        score, first, last, start = asm.variable(-1.0), asm.variable(0), asm.variable(0), asm.variable(0)
        with asm.loop() as windows:
            own = context.narrow(start, start + room, limit)
            logits = asm.call("forward", *texts.make_inputs(self.tokenizer, self.settings, [question, own]))[0][0]
            rows = asm.cat(asm.array([0]), asm.arange(own.size, limit) + before)
            starts, ends = (logits.reshape(-1)[rows * 2 + side].softmax()[1:] for side in (0, 1))
            for extra in asm.each(asm.smaller(longest, own.size)):
                products = starts[: own.size - extra] * ends[extra:]
                with asm.when((best := products.max()) > score):
                    score.set(best)
                    first.set(start + products.argmax())
                    last.set(first + extra)
            windows.leave_unless(start + room < context.size)
            start.set(start + step)
        return score, first, last

    def _find_characters(self, tokens: Encoding, codes: Array, first: Number, last: Number) -> tuple[Number, Number]:
        """Return the span of the words that those tokens are in, without the spaces around it."""
        if describe_splitting(self.tokenizer.backend)[0]:
            first = (tokens.words == tokens.words[first]).positions()[0]
            last = (tokens.words == tokens.words[last]).positions()[-1]
        start, end = tokens.starts[first], tokens.ends[last]
        shown = (~texts.find_spaces()[codes[start:end]]).positions() + start
        return asm.cat(shown, asm.array([end]))[0], asm.cat(asm.array([end - 1]), shown)[-1] + 1

    def compare(self, app: App, handler: Any, given: Any) -> tuple[Any, Any]:
        question, context = pipeline.read_question(given)
        (answer, score, span), wanted = app(question, context=context), handler.run(given)
        places = [len(context[: wanted[side]].encode()) for side in ("start", "end")]
        return [utf8.as_text(answer), score[0], span], [wanted["answer"], wanted["score"], torch.tensor(places)]
