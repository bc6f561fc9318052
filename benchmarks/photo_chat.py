"""SmolVLM in int4 beside transformers in float32: size, memory, time to the first token, and agreement.

python photo_chat.py [--program FILE]
"""

import argparse
import platform
import statistics
import tempfile
import time
from contextlib import closing
from pathlib import Path

import psutil
import skimage
import torch
import transformers as hf
from compare import in_a_new_process, timed

import lowerkit
from lowerkit.devices import toolchain
from lowerkit.devices.link import Link
from lowerkit.runtime.plugins import choose_options
from lowerkit.tasks.stored import require_task
from lowerkit.tasks.tokenization.utf8 import as_tensor

NAME, THREADS, TURNS, TOKENS = "HuggingFaceTB/SmolVLM-256M-Instruct", 2, 3, 48
PHOTOS, QUESTION = ("coffee", "chelsea", "rocket", "astronaut"), "Describe this picture."


def read_photo(name):
    return torch.from_numpy(getattr(skimage.data, name)())


def load_transformers():
    torch.set_num_threads(THREADS)
    return hf.AutoProcessor.from_pretrained(NAME), hf.AutoModelForImageTextToText.from_pretrained(NAME, dtype="float32")


def process(processor, photo):
    content = [{"type": "image"}, {"type": "text", "text": QUESTION}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    return processor(text=text, images=[photo.numpy()], return_tensors="pt")


def start_transformers():
    """Return the seconds to the first token, the MB that loading and that call add to the process, and the model's."""
    before = psutil.Process().memory_info().rss / 2**20
    processor, model = load_transformers()
    seconds, peak = timed(lambda: model.generate(**process(processor, read_photo(PHOTOS[0])), max_new_tokens=1))
    return seconds, (peak - before) * 2**20 / 1e6, model.get_memory_footprint() / 1e6


def start_app(path):
    """Return the same for the method `run` in a C++ process."""
    pte, runner = path.read_bytes(), toolchain.build_runner(platform.machine()) / "runner"
    names = [option["name"] for option in require_task(pte, path.name).settings["run"]["options"]]
    with closing(Link([str(runner), str(path.parent)])) as app:
        app.begin(600, THREADS, choose_options())
        app.load(pte)
        options = dict(zip(names, app.call("defaults", []), strict=True)) | {"image": read_photo(PHOTOS[0])}
        app.call(
            "run",
            [
                as_tensor(""),
                *(options | {"image": torch.zeros(1, 1, 3).byte(), "continues": torch.tensor([1])}).values(),
            ],
        )
        start = time.perf_counter()  # That call has only loaded the method.
        app.call("run", [as_tensor(QUESTION), *options.values()])
        return time.perf_counter() - start, app.end() / 1e6, len(pte) / 1e6


def predict(runner, photo, ids, image_id, answer):
    """Return the program's logits before each token of an answer."""
    is_image = ids == image_id
    rows = torch.cat([runner["token_embedding"](some) for some in ids.split(256, 1)], dim=1)
    rows[is_image] = torch.cat([runner["encode_tile"](tile)[0] for tile in runner["tile_image"](photo)[0]])
    logits, start = [], 0
    for some in [*rows.split(256, 1), *runner["token_embedding"](answer[None, :-1]).split(1, 1)]:
        logits.append(runner["text_decoder"](some, torch.arange(start, start := start + some.shape[1]))[0])
    return torch.stack(logits[-len(answer) :])


def print_agreement(path):
    (processor, model), runner = load_transformers(), lowerkit.load(path, threads=THREADS)
    got, wanted = [], []
    for photo in map(read_photo, PHOTOS):
        inputs = process(processor, photo)
        own = model.generate(**inputs, max_new_tokens=TOKENS, output_logits=True, return_dict_in_generate=True)
        answer = own.sequences[0, inputs["input_ids"].shape[1] :]
        got.append(predict(runner, photo, inputs["input_ids"], model.config.image_token_id, answer))
        wanted.append(torch.cat(own.logits))
    got, wanted = torch.cat(got).log_softmax(1), torch.cat(wanted).log_softmax(1)
    same, divergence = (got.argmax(1) == wanted.argmax(1)).float().mean(), (wanted.exp() * (wanted - got)).sum(1).mean()
    print(f"Of {len(got)} tokens, {same:.1%} are the float model's, and the mean KL divergence is {divergence:.3f}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--program", type=Path, help="a file of this model that has been lowered already")
    with tempfile.TemporaryDirectory() as folder:
        if not (path := parser.parse_args().program):
            lowerkit.lower(lowerkit.pretrained(NAME), quantize="int4").save(path := Path(folder, "smolvlm.pte"))
        turns = [(in_a_new_process(start_transformers), start_app(path)) for _ in range(TURNS)]
        print("| | first token, s | memory, MB | size, MB |\n|---|---:|---:|---:|")
        for name, rows in zip(("transformers, float32", "lowerkit"), zip(*turns, strict=True), strict=True):
            seconds, memory, size = map(statistics.median, zip(*rows, strict=True))
            print(f"| {name} | {seconds:.1f} | {memory:.0f} | {size:.0f} |")
        print_agreement(path)


if __name__ == "__main__":
    main()
