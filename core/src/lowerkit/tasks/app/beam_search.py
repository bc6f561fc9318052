"""Beam search as transformers does it: several texts grow side by side, and the likeliest whole one wins."""

import math
from collections.abc import Callable

import numpy as np
import torch

from lowerkit import assembly as asm
from lowerkit.assembly import Array, Number
from lowerkit.tasks.app.token_rules import RoutineRules
from lowerkit.tasks.generation.sampling import NO_TOKEN_LEFT


def search_beams(prompt: Array, predict: Callable[[Array], Array], rules: RoutineRules, width: Number) -> Array:
    """Return the prompt with the best text after it. The prompt has room for the longest text.

    The beams share one cache, and stay in an order in which each has a long start in common with the one before.
    """
    config, room, most = rules.config, prompt.room, rules.config["num_beams"]
    penalty, stopping = config.get("length_penalty", 1), config.get("early_stopping", False)
    divisors = asm.constant(np.arange(room + 1).clip(1) ** float(penalty), torch.float64)
    # There are enough candidates to go on with, even if each beam's best tokens are those that end it.
    per_beam = max(2, 1 + len(rules.ends))
    texts = asm.variable(asm.cat(prompt, asm.full(room, 0)).narrow(0, room, room).reshape(1, room), most)
    sums, length = asm.variable(asm.array([0], torch.float32), most), asm.variable(prompt.size)
    best, finished = asm.variable(prompt), asm.variable(asm.empty(torch.float64), most)

    with asm.loop() as steps:
        scores, tokens, beams = (
            asm.variable(asm.empty(dtype), most * most * per_beam)
            for dtype in (torch.float32, torch.int32, torch.int32)
        )
        for beam in asm.each(sums.size):
            text = texts[beam][:length]
            own = rules.apply(predict(text).log_softmax(), text) + sums[beam]
            values, places = own.topk(asm.smaller(per_beam * width, own.size))
            for gathered, new in ((scores, values), (tokens, places), (beams, places * 0 + beam)):
                gathered.set(asm.cat(gathered, new, room=gathered.room))

        ranked, order = scores.topk(asm.smaller(per_beam * width, scores.size))
        written, is_open = length + 1 - prompt.size, scores > math.inf
        for rank in asm.each(asm.sum_up(ranked > -math.inf)):
            text = asm.cat(texts[beams[order[rank]]][:length], asm.array([tokens[order[rank]]]), room=room)
            has_ended = rules.find_ending(text) > 0
            is_open[order[rank]] = ~has_ended & (asm.sum_up(is_open) < width)
            with asm.when(has_ended & (rank < width)):
                score = asm.array([ranked[rank] / divisors[written]], torch.float64)
                with asm.when(~(finished >= score[0]).any()):
                    best.set(text)
                finished.set(asm.cat(finished, score).topk(asm.smaller(finished.size + 1, width))[0])

        chosen = is_open.positions()
        steps.leave_unless(chosen.size > 0)
        sums.set(scores[chosen])
        with asm.when(finished.size == width):
            longest = rules.max_length - prompt.size if stopping == "never" and penalty > 0 else written
            steps.leave_unless((sums.max() / divisors[longest] > finished[-1]) & (stopping is not True))
        grown = texts[beams[chosen].narrow(0, most, most)].reshape(-1)
        grown[asm.arange(chosen.size, chosen.room) * room + length] = tokens[chosen]
        texts.set(grown.reshape(chosen.size, room))
        length.set(length + 1)
    asm.require(finished.size > 0, NO_TOKEN_LEFT)
    return best
