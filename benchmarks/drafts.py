"""How much faster a request is answered with drafts than without, by the pipeline and by the method `run`.

Each figure is a ratio of CPU time on one thread, from the request to the last piece of its answer. Both answers are
written at once, by two copies of the program that take turns after each piece.
"""

import argparse
import time
from functools import partial
from pathlib import Path

import torch

import lowerkit
from bare_app import BareApp
from lowerkit.upstream import runtime

PASSAGE = (
    "The lighthouse stood on a rock two miles from the harbour. Every evening Martha climbed its ninety steps, trimmed "
    "the wick and wound the clockwork that turned the lens. In winter the supply boat came only once a month, so she "
    "kept hens in the boathouse and grew onions in old barrels. Sailors who had never met her knew the colour of her "
    "lamp, and several of them owed it their lives. When the light was at last made automatic, she moved to a cottage "
    "on the cliff, from where she could still see it."
)
CODE = '''def count_words(path, minimum=1):
    """Return how often each word occurs in a file."""
    counts = {}
    with open(path, encoding="utf-8") as file:
        for line in file:
            for word in line.lower().split():
                counts[word] = counts.get(word, 0) + 1
    return {word: count for word, count in counts.items() if count >= minimum}
'''
# To these, so small a model answers with a rough copy. To many other wordings it does not.
COPYING = [
    f'Rewrite the following text, replacing "Martha" with "Helen":\n\n"{PASSAGE}"',
    f'Here is a passage:\n\n"{PASSAGE}"\n\nWrite the same passage again with "Helen" instead of "Martha".',
    f"Correct the spelling mistake in this text:\n\n{PASSAGE.replace('evening', 'evning')}",
    f"Here is a Python function:\n```python\n{CODE}```\n"
    "Change the default of minimum to 2 and show the whole function.",
]
WRITING = [
    "Tell me a story about a fox.",
    "Why is the sea salty?",
    "Write a poem about the first day of spring.",
    "What should I see on a weekend in Lisbon?",
    "Write a letter that thanks a neighbour for her help.",
]
GREEDY, SAMPLED = {"temperature": 0}, {"temperature": 0.8, "top_p": 0.9, "seed": 0}
CASES = {
    "Copying with one change": (COPYING, GREEDY),
    "Free writing, greedy": (WRITING, GREEDY),
    "Free writing, sampled": (WRITING, SAMPLED),
}
NEW_TOKENS = 160


def open_pipeline(pte):
    pipeline = lowerkit.pipeline(pte, threads=1)
    return lambda request, **options: pipeline.stream([{"role": "user", "content": request}], **options)


def open_app(pte):
    return partial(BareApp(pte).stream, reset=1)


def take_turns(streams):
    """Return the text of each stream, and the seconds that it took."""
    texts, seconds, waiting = [""] * len(streams), [0.0] * len(streams), dict(enumerate(streams))
    while waiting:
        for number, stream in list(waiting.items()):
            start = time.process_time()
            piece = next(stream, None)
            seconds[number] += time.process_time() - start
            texts[number] += piece or ""
            if piece is None:
                del waiting[number]
    return texts, seconds


def measure(name, open_one, pte):
    copies = [open_one(pte), open_one(pte)]
    take_turns([ask("Hello", max_new_tokens=8) for ask in copies])
    for label, (requests, options) in CASES.items():
        # One copy may be faster for where its memory lies, so each has each role once.
        rounds = [
            take_turns(
                [
                    plain(request, max_new_tokens=NEW_TOKENS, max_draft_tokens=0, **options),
                    drafting(request, max_new_tokens=NEW_TOKENS, **options),
                ]
            )
            for plain, drafting in (copies, copies[::-1])
            for request in requests
        ]
        ratios = [without / with_drafts for _, (without, with_drafts) in rounds]
        total = sum(seconds[0] for _, seconds in rounds) / sum(seconds[1] for _, seconds in rounds)
        same = sum(first == second for (first, second), _ in rounds)
        print(
            f"{label}, {name}: {total:.2f} times as fast with drafts ({min(ratios):.2f} to {max(ratios):.2f}). "
            f"{same} of {len(rounds)} pairs of texts are the same"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name, or a .pte")
    parser.add_argument("--rounding", default="nearest")
    args = parser.parse_args()
    torch.set_num_threads(1)  # Its idle threads would spin after copying an output, which counts as CPU time.
    print(f"ExecuTorch {runtime.VERSION}")
    if args.model.endswith(".pte"):
        pte = Path(args.model).read_bytes()
    else:
        quantize = lowerkit.Quantize("int4", rounding=args.rounding)
        pte = lowerkit.lower(lowerkit.pretrained(args.model), quantize=quantize).buffer
    measure("the pipeline", open_pipeline, pte)
    measure("run", open_app, pte)


if __name__ == "__main__":
    main()
