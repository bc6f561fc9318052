"""What the method `run` costs beside bare calls of the model, and the compiled tokenizers on prose and on hard texts.

Each figure is the median of ratios of CPU time, from rounds in which both sides take turns on one thread.
"""

import argparse
import random
import statistics
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers as hf

import lowerkit
from bare_app import as_tensor
from lowerkit import assembly
from lowerkit.tasks.tokenization import methods
from lowerkit.tasks.tokenization.tokenizer import CompiledTokenizer
from lowerkit.upstream import runtime

PROSE = " ".join(" ".join(topics.values()).split())
QUESTION, NEW_TOKENS = "Tell me a long story about a lighthouse.", 64
SAMPLERS = {
    "greedy": {},
    "top-k 50, top-p 0.9, a penalty": {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.1},
    "top-p 0.95 of all tokens": {"temperature": 1.0, "top_k": 0, "top_p": 0.95},
}
TOKENIZERS = [
    "distilbert/distilbert-base-uncased",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google-t5/t5-small",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
]


def seconds(function, *arguments):
    start = time.process_time()
    function(*arguments)
    return time.process_time() - start


def load(source, quantize):
    """Return a runner, and a function that calls a method on the bare runtime. `source` is a name or a .pte."""
    if source.endswith(".pte"):
        runner = lowerkit.load(Path(source), threads=1)
    else:
        runner = lowerkit.load(lowerkit.lower(lowerkit.pretrained(source), quantize=quantize).buffer, threads=1)
    return runner, lambda method, *inputs: runner._loaded.call(method, inputs)


def measure_embedding(source, quantize):
    _, call = load(source, quantize)
    text = next(x for x in (as_tensor(PROSE[:size]) for size in range(2000)) if len(call("tokenize", x)[0]) >= 128)
    ids = call("tokenize", text)[0][None]
    pairs = [(seconds(call, "run", text), seconds(call, "forward", ids, torch.ones_like(ids))) for _ in range(100)]
    ratio, forward = (statistics.median(values) for values in ([a / b for a, b in pairs], [b for _, b in pairs]))
    print(f"Embedding of {ids.numel()} tokens: run takes {ratio:.3f} times forward's {1e3 * forward:.1f} ms")


def measure_chat(source, quantize):
    runner, call = load(source, quantize)
    names, nothing = runner.contents.signatures["run"].positional[1:], as_tensor("")
    token, first = torch.tensor([[100]]), torch.arange(40)
    for label, options in SAMPLERS.items():
        given, ratios, rates = dict(zip(names, call("defaults"), strict=True)), [], []
        given |= {
            name: given[name].new_tensor([value])
            for name, value in {"reset": 1, "max_draft_tokens": 0, **options}.items()
        }
        for seed in range(3):
            inputs = list((given | {"seed": torch.tensor([seed])}).values())
            _, more, _ = call("run", as_tensor(QUESTION), *inputs)
            call("forward", token.repeat(1, len(first)), first)
            for position in range(len(first), len(first) + NEW_TOKENS):
                start = time.process_time()
                _, more, _ = call("run", nothing, *inputs)  # A piece has at least one token.
                ours, bare = time.process_time() - start, seconds(call, "forward", token, torch.tensor([position]))
                if not more:
                    break
                ratios.append(bare / ours)
                rates.append(1 / bare)
        ratio, rate = statistics.median(ratios), statistics.median(rates)
        print(f"Chat, {label}: run writes {ratio:.3f} times forward's {rate:.0f} tokens a second")


def list_hard_texts(backend):
    letters = "".join(random.Random(0).choices("abcdefghijklmnopqrstuvwxyz", k=65_536))
    longest = max(backend.get_vocab(), key=len).strip("▁Ġ#")
    added = next(iter(backend.get_added_tokens_decoder().values())).content
    units = {"one word": letters, "words of 63 letters": letters[:63] + " ", "its longest token": longest}
    units |= {
        "an added token": added,
        "most of one": added[:-1],
        "marks": "\u0301\u0323",
        "Japanese": "今日は天気がいい",
    }
    return units | {repr(unit): unit for unit in ("a", " ", "\n ", "=", "1", "ab", "é", "😀", "한")}


def measure_tokenizer(name):
    backend = hf.AutoTokenizer.from_pretrained(name).backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    pte = assembly.write_program({"forward": methods.make_tokenize(CompiledTokenizer(backend), 65_536)})
    runner = lowerkit.load(pte, threads=1)

    def measure(unit, size):
        text = (unit.encode() * (size // len(unit.encode()) + 1))[:size].decode(errors="ignore")
        inputs, rounds = [as_tensor(text)], range(3 if size > 10_000 else 9)
        ours = statistics.median(seconds(runner._loaded.call, "forward", inputs) for _ in rounds)
        return ours, statistics.median(seconds(backend.encode, text) for _ in rounds)

    ours, theirs = measure(PROSE, 1000)
    worst = max(
        (measure(unit, size)[0] / prose, label, size)
        for size in (100, 4000, 65_536)
        for prose in [measure(PROSE, size)[0]]
        for label, unit in list_hard_texts(backend).items()
    )
    print(
        f"{name}: {len(pte) / 1e6:.1f} MB. 1,000 bytes of prose take {1e3 * ours:.2f} ms, {ours / theirs:.1f} times "
        f"the library's. The worst text takes {worst[0]:.1f} times as long as prose: {worst[1]}, in {worst[2]:,} bytes"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--embedder", default="sentence-transformers/all-MiniLM-L6-v2", help="a name, or a .pte")
    parser.add_argument("--chat", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name, or a .pte")
    parser.add_argument("--quantize")
    parser.add_argument("--tokenizers", nargs="*", default=TOKENIZERS)
    args = parser.parse_args()
    torch.set_num_threads(1)  # Its idle threads would spin after copying an output, which counts as CPU time.
    print(f"ExecuTorch {runtime.VERSION}")
    measure_embedding(args.embedder, args.quantize)
    measure_chat(args.chat, args.quantize)
    for name in args.tokenizers:
        measure_tokenizer(name)


if __name__ == "__main__":
    main()
