"""Chat about images, held against transformers: in Python, as an app gets it, and under ExecuTorch's own runner."""

import base64
import io
import json
import shutil
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import torch
import transformers as hf
from click.testing import CliRunner

import lowerkit
from bare_app import BareApp, as_tensor
from checkpoints import photo
from lowerkit import LowerkitError, LowerkitWarning
from lowerkit.cli.main import main
from lowerkit.runtime import reading
from lowerkit.tasks.handler import make_handler
from lowerkit.tasks.pipeline import Pipeline
from lowerkit.tasks.plan import list_modules
from lowerkit.upstream.file_outline import STATE_MEMORY

WIDE, TALL, BRIEFLY = photo(200, 70), photo(90, 140, seed=1), {"max_new_tokens": 8}
MODELS = ["smolvlm", "gemma3", "llava"]
LOWERED = ["smolvlm", *(pytest.param(name, marks=pytest.mark.long) for name in MODELS[1:])]


def say(*parts, role="user"):
    content = [
        {"type": "text", "text": one} if isinstance(one, str) else {"type": "image", "image": one} for one in parts
    ]
    return {"role": role, "content": content}


def ask_transformers(folder, messages):
    processor, model = hf.AutoProcessor.from_pretrained(folder), hf.AutoModelForImageTextToText.from_pretrained(folder)
    inputs = processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    ids = model.generate(**inputs, **BRIEFLY, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    return processor.decode(ids, skip_special_tokens=True)


def pixels(image):
    return torch.from_numpy(np.array(image))


@pytest.mark.parametrize("name", MODELS)
def test_several_images_and_turns_are_answered_as_in_transformers_and_each_is_encoded_once(checkpoint, name):
    task, calls = lowerkit.pretrained(checkpoint(name)), Counter()
    modules = list_modules(task.methods)
    modules["tile_image"].register_forward_hook(lambda _module, args, _: calls.update([args[0].shape]))
    run, messages, answers = Pipeline(make_handler(task.stored, modules)), [say("Be brief.", role="system")], set()
    assert run.task == "image-text-to-text"
    for message in (say(WIDE, "What?"), say("Why?"), say("This", TALL, "or this?", WIDE)):
        messages.append(message)
        answers.add(answer := run(messages, **BRIEFLY))
        assert answer == ask_transformers(checkpoint(name), messages)
        messages.append(say("Yes", role="assistant"))
    assert list(calls.values()) == [1, 1] and len(answers) > 1
    # The cache must not take one image for another of the same size.
    for image in (WIDE, photo(200, 70, seed=2), WIDE):
        assert run(image, "What?", **BRIEFLY) == ask_transformers(checkpoint(name), [say(image, "What?")])


@pytest.mark.parametrize("size", [(200, 70), (256, 31), (140, 200), (90, 90), (1, 1), (256, 171)])
def test_a_programs_tiles_are_the_very_pixels_of_the_processor(lowered, size):
    task = lowered("smolvlm", max_side=256)
    processor = hf.Idefics3ImageProcessorPil.from_pretrained(task.folder, do_rescale=False, do_normalize=False)
    wanted = processor(photo(*size), return_tensors="pt", return_row_col_info=True)
    tiles, grid = BareApp(task.path).call("tile_image", pixels(photo(*size)))
    assert torch.equal(tiles, wanted["pixel_values"][0].byte()) and grid.tolist() == [
        wanted["rows"][0][0],
        wanted["cols"][0][0],
    ]


def test_an_image_may_come_in_any_usual_form(in_pytorch, tmp_path):
    run = in_pytorch("llava")
    WIDE.save(path := tmp_path / "wide.png")
    WIDE.save(data := io.BytesIO(), "PNG")
    address = "data:image/png;base64," + base64.b64encode(data.getvalue()).decode()
    parts = [{"type": "image", "path": str(path)}, {"type": "image_url", "image_url": {"url": address}}]
    forms = [[{"role": "user", "content": [part, {"type": "text", "text": "What?"}]}] for part in parts]
    assert run(forms, **BRIEFLY) == [run(path, "What?", **BRIEFLY)] * 2 == [run(np.array(WIDE), "What?", **BRIEFLY)] * 2
    for given, cause in [
        ((str(path),), "Give a question after it"),
        (
            (
                [
                    say("https://example.org/a.png", "What?")
                    | {"content": [{"type": "image", "url": "https://example.org/a.png"}]}
                ],
            ),
            "downloads nothing",
        ),
        (([say(WIDE, role="system"), say("What?")],), "can hold no image"),
        ((*[WIDE] * 40, "What?"), "Give fewer images"),
    ]:
        with pytest.raises(LowerkitError, match=cause):
            run(*given)


@pytest.mark.parametrize("name", LOWERED)
def test_an_app_holds_a_conversation_about_images(lowered, name):
    task = lowered(name, max_side=256)
    app, messages = BareApp(task.path), []
    for *images, text in ([WIDE, "What?"], ["Why?"], [TALL, WIDE, "Which?"]):
        for image in images[:-1]:
            assert app.write("", image=pixels(image), continues=1) == ""
        pieces = [app.run(text, **BRIEFLY, **({"image": pixels(images[-1])} if images else {}))]
        while pieces[-1][1]:
            pieces.append(app.run("", **BRIEFLY))
        answer = b"".join(bytes(piece.tolist()).rstrip(b"\0") for piece, *_ in pieces).decode()
        messages.append(say(*images, text))
        assert (
            answer
            == task.run(messages, **BRIEFLY).replace("\0", "")
            == ask_transformers(task.folder, messages).replace("\0", "")
        )
        messages.append(say(answer, role="assistant"))
    assert app.write("Hi", image=pixels(TALL), reset=1, **BRIEFLY) == task.run(TALL, "Hi", **BRIEFLY)


def test_old_images_make_room_in_an_app_and_a_message_with_too_many_is_refused(lowered):
    task = lowered("smolvlm", max_side=256)
    app, messages, images = BareApp(task.path), [], [photo(90, 90, seed) for seed in range(30)]
    for image in images:  # Their tiles go round the ring that holds them.
        messages += [say(image, "a"), say(app.write("a", image=pixels(image), max_new_tokens=0), role="assistant")]
    with pytest.warns(LowerkitWarning, match="left out"):
        assert app.write("b", **BRIEFLY) == task.run([*messages, say("b")], **BRIEFLY)
    runner, inputs = (
        lowerkit.load(task.path),
        app.defaults | {"image": pixels(images[0]), "continues": torch.tensor([1])},
    )
    with pytest.raises(LowerkitError, match="too many images"):
        for _ in images:
            runner["run"](as_tensor(""), *inputs.values())
    inputs = app.defaults | {"max_new_tokens": torch.tensor([0])}
    with pytest.raises(LowerkitError, match="tokens"):
        runner["run"](as_tensor("Too much"), *inputs.values())
    assert not runner["run"](as_tensor("Less"), *inputs.values())[1]


def test_a_users_text_cannot_pose_as_an_image(lowered):
    task = lowered("smolvlm", max_side=256)
    wanted = BareApp(task.path).write("An <image> tag", image=pixels(WIDE), **BRIEFLY)
    assert task.run(WIDE, "An <image> tag", sanitize_control_tokens=True, **BRIEFLY) == wanted
    with pytest.raises(LowerkitError, match="holds <image>, which stands for an image"):
        task.run(WIDE, "An <image> tag")


def test_the_command_takes_images_and_a_question(lowered, tmp_path):
    task = lowered("smolvlm", max_side=256)
    WIDE.save(tmp_path / "wide.png")
    done = CliRunner().invoke(
        main, ["run", str(task.path), str(tmp_path / "wide.png"), "What?", "--max-new-tokens", "8", "--json"]
    )
    assert json.loads(done.stdout)["result"] == task.run(WIDE, "What?", **BRIEFLY)


RUNNER = """
import sys, torch
from executorch.extension.pybindings import portable_lib
from executorch.extension.llm import runner
path, tokenizer, image, before, after = sys.argv[1:]
inputs = [runner.make_text_input(before), runner.make_image_input(torch.load(image)), runner.make_text_input(after)]
pieces, config = [], runner.GenerationConfig(echo=False, max_new_tokens=8, temperature=0)
runner.MultimodalRunner(path, tokenizer).generate(inputs, config, pieces.append)
print("answer:", "".join(pieces).encode().hex())
"""


@pytest.mark.long
def test_executorchs_multimodal_runner_answers_with_smolvlm(tmp_path):
    name, question = "HuggingFaceTB/SmolVLM-256M-Instruct", "What colours are there?"
    folder, image = tmp_path / "smolvlm", photo(400, 100)
    processor = hf.AutoProcessor.from_pretrained(name, size={"longest_edge": 1024})
    for part in (processor, hf.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)):
        part.save_pretrained(folder)
    lowerkit.lower(lowerkit.pretrained(folder, max_length=512, max_side=512), verify=False).save(
        path := tmp_path / "a.pte"
    )
    torch.save(pixels(image).permute(2, 0, 1).contiguous(), tmp_path / "image.pt")
    around = processor.apply_chat_template([say(image, question)], add_generation_prompt=True).split("<image>")
    command = [sys.executable, "-c", RUNNER, path, folder / "tokenizer.json", tmp_path / "image.pt", *around]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    wanted = ask_transformers(folder, [say(image, question)])
    assert bytes.fromhex(printed.partition("answer:")[2].split()[0]).decode().startswith(wanted)
    assert lowerkit.pipeline(path)(image, question, **BRIEFLY).strip() == wanted.strip()


@pytest.mark.parametrize("name", LOWERED)
def test_the_methods_of_executorchs_runner_give_the_logits_of_transformers(lowered, name):
    task = lowered(name, max_side=256)
    app, processor = BareApp(task.path), hf.AutoProcessor.from_pretrained(task.folder)
    ids = processor(
        text="a" + processor.image_token + "b", images=[WIDE], add_special_tokens=False, return_tensors="pt"
    )
    image, start = app.call("vision_encoder", pixels(WIDE).permute(2, 0, 1).contiguous())[0], 0
    count = (ids["input_ids"].shape[1] - image.shape[1]) // 2
    before, after = (
        app.call("token_embedding", one)[0] for one in (ids["input_ids"][:, :count], ids["input_ids"][:, -count:])
    )
    for rows in (before, image, after):
        [logits] = app.call("text_decoder", rows, torch.arange(start, start := start + rows.shape[1]))
    wanted = hf.AutoModelForImageTextToText.from_pretrained(task.folder)(**ids).logits[:, -1]
    torch.testing.assert_close(logits, wanted, atol=1e-3, rtol=0)


def test_the_encoder_has_eight_bits_under_int4_unless_it_is_given_its_own(checkpoint):
    task = lowerkit.pretrained(checkpoint("llava"))

    def plan(task, **arguments):
        methods = task.plan(lowerkit.Method(task, **arguments), False).arguments.module
        return {
            name: (one.quantize and one.quantize.mode, one.backends)
            for name, one in methods.items()
            if name in list_modules(task.methods)
        }

    wanted = {
        "tile_image": (False, None),
        "encode_tile": ("int8-dynamic", None),
        "token_embedding": ("int4", None),
        "text_decoder": ("int4", None),
    }
    own = task.with_method("encode_tile", backends=["coreml"]).with_method("Encode_Tile", quantize=False)
    assert plan(own, quantize="int4") == wanted | {"encode_tile": (False, ["coreml"])}
    assert plan(task, quantize="int4") == wanted
    with pytest.raises(LowerkitError, match="int8 needs calibration"):
        plan(task.with_method("encode_tile", quantize="int8"))
    for name, cause in (("encoder", "encode_tile"), ("tile_image", "stays in float")):
        with pytest.raises(LowerkitError, match=cause):
            task.with_method(name, quantize="int4")


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "flags", "quantized"),
    [
        ("gemma3", ["-q", "int4"], {"encode_tile", "token_embedding", "text_decoder"}),
        ("llava", ["-q", "int8", "--method-quantize", "text_decoder=float"], {"encode_tile", "token_embedding"}),
        (
            "smolvlm",
            ["--method-quantize", "text_decoder=int8-dynamic", "--method-backend", "encode_tile=coreml"],
            {"text_decoder"},
        ),
    ],
)
def test_the_encoder_and_the_decoder_have_their_own_backend_and_precision(checkpoint, tmp_path, name, flags, quantized):
    for seed in range(3):
        photo(seed=seed).save(tmp_path / f"{seed}.png")
    command = ["lower", str(checkpoint(name)), "--task", "auto", "--max-side", "256", "--max-length", "256", "--json"]
    done = CliRunner().invoke(
        main,
        [
            *command,
            *flags,
            "--calibration",
            str(tmp_path),
            "-o",
            str(tmp_path / "a.pte"),
            "--report",
            str(tmp_path / "a.json"),
        ],
    )
    assert (tmp_path / "a.json").exists(), done.output
    facts = json.loads((tmp_path / "a.json").read_text())
    assert set(facts["quantization"]) == quantized and not facts["verification"]["demoted"]
    assert (b"CoreMLBackend" in (tmp_path / "a.pte").read_bytes()) == (name == "smolvlm")


def test_only_the_decoder_has_memory_for_the_cache(lowered):
    plans = reading.parse(lowered("smolvlm", max_side=256).path.read_bytes())[0].execution_plan
    having = {plan.name for plan in plans if any(plan.non_const_buffer_sizes[STATE_MEMORY:])}
    assert having == {"text_decoder", "run"}


def test_a_grid_by_another_rule_is_refused(checkpoint, tmp_path):
    llava, grids = hf.AutoProcessor.from_pretrained(checkpoint("llava")), {"image_grid_pinpoints": [[32, 64], [64, 32]]}
    images = hf.LlavaNextImageProcessor(size={"shortest_edge": 32}, crop_size=32, **grids)
    hf.LlavaNextProcessor(images, llava.tokenizer).save_pretrained(tmp_path)
    hf.LlavaNextConfig(architectures=["LlavaNextForConditionalGeneration"], **grids).save_pretrained(tmp_path)
    with pytest.raises(LowerkitError, match="cannot do in a program what this LlavaNextImageProcessor"):
        lowerkit.pretrained(tmp_path)


def test_auto_tells_when_a_model_of_another_kind_loses_its_eyes(checkpoint, monkeypatch):
    monkeypatch.setattr("lowerkit.tasks.image_text_to_text.recipe._KNOWN_TYPES", ())
    with pytest.warns(LowerkitWarning, match="also reads images, and is lowered for text-generation without"):
        lowerkit.pretrained(checkpoint("gemma3"), max_length=32)


def test_gemma_keeps_its_eyes_unless_the_task_is_named(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("gemma3"), tmp_path / "gemma3")
    assert lowerkit.pretrained(folder, "text-generation", max_length=32).stored.name == "text-generation"
    (folder / "processor_config.json").unlink()
    with pytest.raises(LowerkitError, match=r"processor.*name the task 'text-generation'"):
        lowerkit.pretrained(folder)
