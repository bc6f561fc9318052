"""`as_task` on modules that come from no library."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from PIL import Image, ImageOps
from torch import nn

import lowerkit
from bare_app import BareApp
from checkpoints import photo, sound
from detections import DetectorFile, as_rows, list_backends_of_convolutions
from harness import Fn
from lowerkit import LowerkitError
from lowerkit.cli.main import main
from own_tasks import as_floats, in_pytorch

PETS = ["cat", "dog", "émeu"]
LETTERBOX = {"size": 64, "fit": "letterbox"}
BILINEAR = Image.Resampling.BILINEAR


def classifier(channels=3):
    layers = [nn.Conv2d(channels, 8, 3, 2), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(8, len(PETS)))


def constant(*outputs):
    """Return a module that gives these for every image. They depend on it all the same, as a program needs."""
    return Fn(lambda x: tuple(one + (x.mean() * 0).to(one.dtype) for one in outputs)).eval()


def test_a_classifier_takes_photos_and_is_left_as_it_was():
    model, preprocess = classifier().double(), {"size": (32, 48), "mean": (0.4, 0.5, 0.6), "std": 0.05}
    program = lowerkit.lower(lowerkit.as_task(model, labels=PETS, preprocess=preprocess, max_side=200))
    assert model.training and model[0].weight.dtype == torch.float64 and not model[1].num_batches_tracked
    assert list_backends_of_convolutions(program.report.to_dict()) == {"xnnpack"}
    app, run = BareApp(program.buffer), lowerkit.pipeline(program.buffer)
    for image in (photo(160, 120), photo(21, 77, seed=1)):
        pixels = (as_floats(image.resize((48, 32), BILINEAR)) - torch.tensor([0.4, 0.5, 0.6])[:, None, None]) / 0.05
        wanted = model.eval()(pixels[None].double())[0].softmax(0).float()
        torch.testing.assert_close(app.run(torch.from_numpy(np.array(image)))[0], wanted, atol=2e-3, rtol=0)
        assert [one["label"] for one in run(image)] == [PETS[number] for number in wanted.argsort(descending=True)]
    assert app.labels == PETS and run.task == "image-classification"


@pytest.mark.parametrize(
    ("settings", "prepare"),
    [
        (
            {"size": 40, "fit": "crop", "crop_pct": 0.8},
            lambda image: image.resize((100, 50), BILINEAR).crop((30, 5, 70, 45)),
        ),
        ({"size": (30, 40), "fit": "crop"}, lambda image: image.resize((60, 30), BILINEAR).crop((10, 0, 50, 30))),
        ({**LETTERBOX, "fill": (9, 99, 199)}, lambda image: ImageOps.pad(image, (64, 64), BILINEAR, (9, 99, 199))),
        ({"size": 96, "fit": "letterbox", "stride": 32}, lambda image: ImageOps.pad(image, (96, 64), BILINEAR)),
        ({"size": 50, "interpolation": "lanczos"}, lambda image: image.resize((50, 50), Image.Resampling.LANCZOS)),
        ({"size": (50, 100), "antialias": False}, lambda image: image.reduce(2)),
        ({"size": (100, 200), "channels": "bgr"}, lambda image: Image.merge("RGB", image.split()[::-1])),
        ({"size": (100, 200), "channels": "grey"}, lambda image: image.convert("L")),
    ],
    ids=["crop", "oblong", "letterbox", "stride", "lanczos", "plain", "bgr", "grey"],
)
def test_each_setting_gives_the_pixels_that_it_names(settings, prepare):
    noise = np.random.default_rng(0).integers(256, size=(100, 200, 3), dtype=np.uint8)
    wanted = torch.from_numpy(np.atleast_3d(np.array(prepare(Image.fromarray(noise))))).permute(2, 0, 1)
    task = lowerkit.as_task(classifier(len(wanted)), labels=PETS, preprocess=settings)
    levels = 255 * task.methods["forward"].module.preprocess(torch.from_numpy(noise)).pixels[0]
    assert levels.shape == wanted.shape and (levels - wanted).abs().mean() < 0.1


def test_a_model_that_gives_probabilities_gets_no_second_activation():
    model = classifier().eval().requires_grad_(False)
    tasks = [
        lowerkit.as_task(one, labels=PETS, preprocess={"size": 8})
        for one in (model, model + nn.Sequential(nn.Softmax(1)))
    ]
    assert in_pytorch(tasks[0]).run(photo()) == in_pytorch(tasks[1]).run(photo())
    red = Fn(lambda pixels: pixels[:, :1])
    task = lowerkit.as_task(red, labels=PETS[:2], preprocess={"size": (120, 160)}, postprocess={"threshold": 0.5})
    assert np.array_equal(in_pytorch(task).label_pixels(photo()), np.array(photo())[..., 0] > 127)


# In the pixels of the model's input: two boxes that overlap by 0.6, a third that juts out, and a twin of that.
BOXES = torch.tensor([[0.0, 16, 20, 36], [5, 16, 25, 36], [40, 30, 70, 60], [40, 30, 70, 60]])
SCORES = torch.tensor([[0.9, 0.0, 0.0], [0.8, 0.7, 0.0], [0.0, 0.0, 0.6], [0.0, 0.002, 0.6]])


def test_a_detector_suppresses_overlaps_and_gives_boxes_in_the_photos_pixels():
    task = lowerkit.as_task(constant(BOXES, SCORES), labels=PETS, preprocess=LETTERBOX, max_side=300)
    file = DetectorFile(lowerkit.lower(task))
    # The photo is scaled by 1/4, and has 16 rows of padding above it.
    wanted = [
        [0, 0.9, 0, 0, 80, 80],
        [1, 0.7, 20, 0, 100, 80],
        [2, 0.6, 160, 56, 256, 128],
        [1, 0.002, 160, 56, 256, 128],
    ]
    for options, count in [({}, 3), ({"threshold": 0.001}, 4), ({"threshold": 0.85}, 1), ({"threshold": 0.95}, 0)]:
        torch.testing.assert_close(file.detect(photo(256, 128), **options), torch.tensor(wanted)[:count])
    [best, *_] = file.pipeline(photo(1200, 600))  # This is beyond max_side.
    assert best["box"] == pytest.approx({"xmin": 0, "ymin": 0, "xmax": 375, "ymax": 375})


@pytest.mark.parametrize(
    ("outputs", "postprocess", "scores"),
    [
        ((BOXES, SCORES), {"iou": 0.7}, [0.9, 0.8, 0.7, 0.6]),
        ((BOXES, SCORES), {"iou": None}, [0.9, 0.8, 0.7, 0.6, 0.6]),
        ((BOXES, SCORES), {"agnostic": True}, [0.9, 0.6]),
        ((BOXES, SCORES), {"best_label_only": True}, [0.9, 0.6]),
        ((BOXES, SCORES), {"max_detections": 2}, [0.9, 0.7]),
        ((BOXES, SCORES), {"threshold": 0.65, "background": 0}, [0.7]),
        ((BOXES[None], SCORES.logit(1e-6)[None]), {"scores": "sigmoid"}, [0.9, 0.7, 0.6]),
        ((BOXES, *SCORES.max(1)), {}, [0.9, 0.8, 0.6, 0.6]),
    ],
    ids=["iou", "no-nms", "agnostic", "best-label", "most", "background", "logits", "chosen"],
)
def test_each_setting_of_a_detector_keeps_what_it_names(outputs, postprocess, scores):
    task = lowerkit.as_task(constant(*outputs), labels=PETS, preprocess=LETTERBOX, postprocess=postprocess)
    assert [one["score"] for one in in_pytorch(task).run(photo())] == pytest.approx(scores)


def test_boxes_may_be_centres_and_sizes_in_shares_of_the_input():
    model = constant(torch.tensor([[0.5, 0.25, 0.2, 0.1]]), torch.tensor([[0.0, 3, 0]]))
    postprocess = {"boxes": "cxcywh", "normalized": True, "scores": "softmax"}
    task = lowerkit.as_task(model, labels=PETS, preprocess={"size": (32, 64)}, postprocess=postprocess)
    wanted = torch.tensor([[1, np.exp(3) / (np.exp(3) + 2), 80, 20, 120, 30]]).float()
    torch.testing.assert_close(as_rows(*in_pytorch(task).find_objects(photo(200, 100), 0)), wanted)


@pytest.mark.slow
def test_a_detector_that_chooses_its_own_boxes_may_find_none():
    def choose(pixels):
        kept = SCORES.amax(1) < pixels.amax()
        return [{"boxes": BOXES[kept], "scores": SCORES.amax(1)[kept], "labels": SCORES.argmax(1)[kept]}]

    task = lowerkit.as_task(Fn(choose), labels=PETS, preprocess={"size": 64}, postprocess={"iou": 0.5}, max_side=99)
    file = DetectorFile(lowerkit.lower(task))
    assert file.detect(Image.new("RGB", (64, 64), "white"))[:, 0].tolist() == [0, 2]
    assert not len(file.detect(Image.new("RGB", (64, 64))))


@pytest.mark.slow
def test_in_int8_the_few_objects_among_many_candidates_keep_their_scores():
    def score_each_pixel(model, pixels):
        logits = model.head(model.stem(pixels))[0].flatten(1).T
        return torch.tensor([0.0, 0, 9, 9]).expand(len(logits), 4), logits

    model = Fn(score_each_pixel, stem=nn.Conv2d(3, 3, 1), head=nn.Conv2d(3, 80, 1)).eval().requires_grad_(False)
    model.stem.load_state_dict({"weight": torch.eye(3)[..., None, None], "bias": torch.zeros(3)})
    model.head.bias.normal_(-15, 2)
    model.head.weight[0, 0], model.head.bias[0] = 19, -15  # Only a red pixel is an object, with a logit near 4.
    photos = [np.random.default_rng(seed).integers(256, size=(64, 64, 3), dtype=np.uint8) for seed in range(4)]
    for pixels in photos:
        pixels[..., 0], pixels[0, 0] = 0, (255, 0, 0)
    settings = {"labels": list(map(str, range(80))), "preprocess": {"size": 64}, "postprocess": {"scores": "sigmoid"}}
    task = lowerkit.as_task(model, **settings, max_side=64)
    program = lowerkit.lower(task, quantize="int8", calibration=photos, verify=False)
    assert "2 int8" in str(program.report) and lowerkit.pipeline(program.buffer)(photos[0])[0]["score"] > 0.9


@pytest.mark.slow
def test_a_segmenter_labels_the_photo_and_not_the_padding():
    model = nn.Sequential(nn.AvgPool2d(2), nn.Conv2d(3, 1, 1))  # It tells red from blue, at half the resolution.
    model[1].load_state_dict({"weight": torch.tensor([1.0, 0, -1]).view(1, 3, 1, 1), "bias": torch.zeros(1)})
    program = lowerkit.lower(lowerkit.as_task(model, labels=["blue", "red"], preprocess=LETTERBOX, max_side=300))
    for width, height in [(300, 110), (90, 200)]:
        image = Image.new("RGB", (width, height), "blue")
        image.paste("red", (0, 0, width // 2, height // 3))
        wanted = torch.from_numpy(np.array(image)[..., 0] > 0)
        assert (BareApp(program.buffer).run(torch.from_numpy(np.array(image)))[0] == wanted).float().mean() > 0.97
        blue, red = lowerkit.pipeline(program.buffer)(image)
        assert (blue["label"], red["label"]) == ("blue", "red") and np.mean(
            (np.array(red["mask"]) > 0) == wanted.numpy()
        ) > 0.97


@pytest.mark.parametrize("settings", [{"normalize": True}, {"seconds": 0.5}], ids=["any-length", "window"])
def test_a_classifier_of_audio_takes_a_waveform(settings):
    layers = [nn.Conv1d(1, 8, 40, 20), nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(8, 3)]
    model, preprocess = nn.Sequential(*layers), {"sampling_rate": 8000, "features": nn.Unflatten(0, (1, 1)), **settings}
    task = lowerkit.as_task(model, labels=PETS, preprocess=preprocess, postprocess={"scores": "sigmoid"})
    program, clip = lowerkit.lower(task), torch.from_numpy(sound(0.3, 8000))
    prepared = nn.functional.pad(clip, (0, 1600)) if "seconds" in settings else (clip - clip.mean()) / clip.std()
    wanted = model(prepared[None, None])[0].sigmoid().detach()
    torch.testing.assert_close(BareApp(program.buffer).run(clip)[0], wanted, atol=1e-4, rtol=0)
    assert lowerkit.pipeline(program.buffer)((sound(0.3), 16_000))[0]["label"] == PETS[wanted.argmax()]
    assert list_backends_of_convolutions(program.report.to_dict()) == {"xnnpack"}


REFUSALS = {
    "takes a module, not str": {"model": "resnet18"},
    "no task for a module 'embedding'": {"task": "embedding"},
    "does not say how its input is prepared": {"preprocess": None},
    "gives 3 scores, and does not name its labels": {"labels": None},
    "labels has 2 names, and the model gives scores for 3": {"labels": PETS[:2]},
    "labels must be a list": {"labels": "abc"},
    "a mapping to names from the numbers": {"labels": {"cat": 0, "dog": 1, "hen": 2}},
    "no setting 'sharpen' for an image": {"preprocess": {"size": 8, "sharpen": True}},
    "needs the setting 'size'": {"preprocess": {"mean": 0.5}},
    "size must be a whole number": {"preprocess": {"size": 0}},
    "'fill' is for fit='letterbox'": {"preprocess": {"size": 8, "fill": 114}},
    "mean must be a number": {"preprocess": {"size": 8, "mean": [1, 2]}},
    "nor std may be 0": {"preprocess": {"size": 8, "std": 0}},
    "a multiple of the stride": {"preprocess": {**LETTERBOX, "stride": 48}},
    "cannot do the transform <lambda>": {"preprocess": lambda image: image},
    r"the model, on an input of \[1, 1, 8, 8\], raised": {"preprocess": {"size": 8, "channels": "grey"}},
    "no setting 'iou' for a classifier": {"postprocess": {"iou": 0.5}},
    r"returns float32\[1, 3\].*for object-detection, boxes of": {"task": "object-detection"},
    "max_seconds does not apply": {"max_seconds": 3},
    "needs its rate": {"task": "audio-classification", "preprocess": None},
    "a segmenter must see all": {"model": nn.Conv2d(3, 3, 1), "preprocess": {"size": 8, "fit": "crop"}},
    "may be a probability": {"model": Fn(lambda pixels: pixels[:, :1])},
    "scores are not from 0 to 1": {"model": constant(BOXES, SCORES * 9)},
    "labels has no name": {"model": constant(BOXES, SCORES[:, 0], torch.tensor([0, 1, 2, 3]))},
}


@pytest.mark.parametrize("message", REFUSALS)
def test_what_cannot_be_followed_is_refused(message):
    arguments = {"model": classifier(), "labels": PETS, "preprocess": {"size": 8}} | REFUSALS[message]
    with pytest.raises(LowerkitError, match=message):
        lowerkit.lower(lowerkit.as_task(**arguments))


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_the_command_line_unpickles_nothing_without_permission(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save({"model": MakesAFolder()}, "best.pt")
    torch.save(classifier().state_dict(), "weights.pt")
    Path("short.pt").write_bytes(Path("best.pt").read_bytes()[:99])

    def complain(*arguments):
        result = CliRunner().invoke(main, ["lower", *arguments, "-o", "out.pte"])
        assert result.exit_code == 1
        return result.stderr

    assert "pass --allow-pickle" in complain("best.pt", "--task", "auto")
    assert "add --task auto --allow-pickle" in complain("best.pt")
    assert "holds only weights" in complain("weights.pt", "--task", "auto")
    assert "truncated" in complain("short.pt", "--task", "auto", "--allow-pickle")
    assert "No such file" in complain("missing.pt", "--task", "auto", "--allow-pickle")
    assert not Path("unpickled").exists()
    assert "holds a dict, and not a model" in complain("best.pt", "--task", "auto", "--allow-pickle")
    assert Path("unpickled").exists()


@pytest.mark.long
def test_the_command_line_calibrates_the_task_that_a_function_returns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("pets.py").write_text(
        "import lowerkit\nfrom torch import nn\n\ndef build():\n"
        "    model = nn.Sequential(nn.Conv2d(3, 2, 8), nn.Flatten())\n"
        "    return lowerkit.as_task(model, labels=['cat', 'dog'], preprocess={'size': 8}, max_side=200)\n"
    )
    Path("photos").mkdir()
    for seed in range(4):
        photo(seed=seed).save(f"photos/{seed}.png")
    lower = ["lower", "pets.py:build", "-o", "pets.pte", "--task"]
    assert "set its limits there" in CliRunner().invoke(main, [*lower, "auto", "--max-side", "99"]).stderr
    assert "The choices: auto, image-classification" in CliRunner().invoke(main, [*lower, "embedding"]).stderr
    assert "1 int8" in CliRunner().invoke(main, [*lower, "auto", "-q", "int8", "--calibration", "photos"]).stdout
    assert "cat" in CliRunner().invoke(main, ["run", "pets.pte", "photos/0.png"]).stdout
