"""Programs that take a camera's frames. FFmpeg says what a frame shows, and Pillow how that is turned and resized."""

import itertools
import random

import av
import numpy as np
import pytest
import torch
import transformers as hf
from click.testing import CliRunner
from PIL import Image
from torch import nn

import lowerkit
from bare_app import BareApp
from checkpoints import photo
from harness import Fn, ops_on, partitions
from lowerkit import Camera, LowerkitError, LowerkitWarning
from lowerkit.cli.main import main
from lowerkit.tasks.media.camera import COLOR_SPACES, PACKED, YUV
from lowerkit.tasks.preparation.geometry import Geometry, KeepShape, ShortestEdge, Stretch
from lowerkit.tasks.preparation.image_input import Preprocess
from lowerkit.tasks.preparation.resizing import Resize

ROTATIONS = (0, 90, 180, 270)
FFMPEG_FORMATS = {"rgb": "rgb24", "bgr": "bgr24", "nv21": "nv12", "i420": "yuv420p"}


def capture(upright, camera, rotation):
    """Return the frame that a camera gives of a picture, and the upright picture that this frame shows."""
    space = camera.color_space or "bt601-full"
    standard, levels = "ITU709" if "709" in space else "ITU601", "JPEG" if "full" in space else "MPEG"
    frame = av.VideoFrame.from_image(upright.rotate(rotation, expand=True))  # Pillow turns it anticlockwise.
    colours = {"dst_colorspace": standard, "dst_color_range": levels} if camera.is_yuv else {}
    frame = frame.reformat(format=FFMPEG_FORMATS.get(camera.format, camera.format), **colours)
    pixels = frame.to_ndarray().copy()
    if camera.is_yuv:  # FFmpeg is exact only where U and V have the whole resolution.
        planes = frame.reformat(format="yuv420p", src_color_range=levels, dst_color_range=levels).to_ndarray()
        luma, chroma = planes[: frame.height], planes[frame.height :].reshape(2, frame.height // 2, -1)
        whole = av.VideoFrame.from_ndarray(np.stack([luma, *chroma.repeat(2, 1).repeat(2, 2)]), format="yuv444p")
        frame = whole.reformat(format="rgb24", src_colorspace=standard, src_color_range=levels)
    if camera.format == "nv21":
        pixels[frame.height :] = pixels[frame.height :].reshape(-1, 2)[:, ::-1].reshape(frame.height // 2, -1)
    return torch.from_numpy(pixels), frame.to_image().rotate(-rotation, expand=True)


def grainy(width, height):
    """Return a photo without saturated colours. Its grain shows a filter that is misplaced."""
    grain = np.random.default_rng(width).integers(-25, 25, size=(height, width, 1))
    return Image.fromarray((np.array(photo(width, height)) * 0.5 + 64 + grain).astype(np.uint8))


def make_preprocess(geometry, camera, name="bilinear", *, has_bands=True, **way):
    colours = nn.Conv2d(3, 3, 1).requires_grad_(False)
    colours.load_state_dict({"weight": torch.eye(3)[..., None, None], "bias": torch.zeros(3)})
    resize = Resize(geometry, name, **way)
    resize.has_bands = has_bands
    return Preprocess(resize, colours, camera)


def measure_levels(got, wanted):
    return np.abs(got[0].permute(1, 2, 0).numpy() - np.array(wanted)).mean()


def letterbox(image):
    factor = min(96 / image.width, 64 / image.height)
    scaled = image.resize((round(image.width * factor), round(image.height * factor)), Image.Resampling.BILINEAR)
    canvas = Image.new("RGB", (96, 64), (114, 0, 200))
    canvas.paste(scaled, ((96 - scaled.width) // 2, (64 - scaled.height) // 2))
    return canvas


def crop(image):
    scaled = image.resize((image.width * 72 // image.height, 72), Image.Resampling.BILINEAR)
    left = (scaled.width - 50) // 2
    return scaled.crop((left, 6, left + 50, 66))


GEOMETRIES = {
    "stretch": (Geometry(Stretch((40, 56))), lambda image: image.resize((56, 40), Image.Resampling.BILINEAR)),
    "crop": (Geometry(ShortestEdge(72), (60, 50)), crop),
    "letterbox": (Geometry(KeepShape((64, 96)), (64, 96), margins="round", fill=(114, 0, 200)), letterbox),
}


@pytest.mark.parametrize("format", [*PACKED, *YUV])
@pytest.mark.parametrize("fit", GEOMETRIES)
def test_a_frame_gives_the_input_of_the_upright_picture(format, fit):
    geometry, prepare = GEOMETRIES[fit]
    for rotation, is_given, has_bands in itertools.product(ROTATIONS, (False, True), (False, True)):
        camera = Camera(format, rotation="any" if is_given else rotation)
        frame, shown = capture(grainy(842, 430), camera, rotation)
        got = make_preprocess(geometry, camera, has_bands=has_bands)(frame, torch.tensor([rotation])).pixels
        assert measure_levels(got, prepare(shown)) < 0.4  # Pillow's own rounding is 0.25.


@pytest.mark.parametrize("space", COLOR_SPACES)
def test_each_colour_space_has_the_colours_of_ffmpeg(space):
    camera = Camera("nv12", color_space=space)
    frame, shown = capture(photo(56, 40), camera, 0)
    assert measure_levels(make_preprocess(GEOMETRIES["stretch"][0], camera)(frame).pixels, shown) < 0.4


@pytest.mark.parametrize("name", ["nearest", "bilinear", "lanczos"])
def test_the_bands_hold_every_weight_whatever_the_shape(name):
    scalings = [Stretch((40, 8)), ShortestEdge(48, 80, 16), KeepShape((64, 64)), KeepShape((30, 64), covers=True)]
    sides = [1, 2, 3, 31, 161, 163, 401, 799, 1500]
    for scaling, _ in itertools.product(scalings, range(12)):
        geometry = Geometry(scaling, random.choice([(48, 48), None]) if scaling.largest else (30, 64))
        pixels = torch.randint(256, (random.choice(sides), random.choice(sides), 3), dtype=torch.uint8)
        way = {"antialias": random.random() < 0.7, "rounds": False}
        banded, whole = (make_preprocess(geometry, None, name, has_bands=x, **way)(pixels)[0] for x in (True, False))
        torch.testing.assert_close(banded, whole, atol=0.1, rtol=0)


@pytest.fixture(scope="module")
def classifier(lowered):
    return lowered("image_classifier", max_side=400, camera=Camera("nv21", rotation="any"))


@pytest.mark.parametrize("rotation", ROTATIONS)
def test_an_app_classifies_a_frame_as_transformers_does_the_picture(classifier, rotation):
    frame, shown = capture(photo(390, 222), Camera("nv21"), rotation)
    wanted = hf.pipeline("image-classification", str(classifier.folder))(shown, top_k=99)
    app = BareApp(classifier.path)
    scores = dict(zip(app.labels, app.run(frame, rotation=rotation)[0].tolist(), strict=True))
    assert scores == pytest.approx({one["label"]: one["score"] for one in wanted}, abs=5e-3)
    # The pipeline makes a frame of a picture.
    assert classifier.run(shown, top_k=1)[0]["score"] == pytest.approx(wanted[0]["score"], abs=5e-3)


def test_the_products_of_resizing_are_delegated(classifier):
    products = [op for op in classifier.facts["ops"] if op["op"].startswith(("aten.mm", "aten.matmul", "aten.linear"))]
    assert len(products) > 4 and all(op["backend"] == "xnnpack" for op in products)


@pytest.mark.parametrize(
    ("shape", "rotation", "message"),
    [
        ((90, 80), 45, "must be 0, 90"),
        ((90, 80), -90, "must be 0, 90"),
        ((91, 80), 0, "half_height"),
        ((90, 81), 0, "half_width"),
    ],
)
def test_the_file_refuses_what_is_no_frame(classifier, shape, rotation, message):
    with pytest.raises(LowerkitError, match=message):
        lowerkit.load(classifier.path)["run"](torch.zeros(shape, dtype=torch.uint8), torch.tensor([rotation]))
    with pytest.raises(RuntimeError):
        BareApp(classifier.path).run(torch.zeros(shape, dtype=torch.uint8), rotation=rotation)


def test_boxes_are_in_the_pixels_of_the_upright_picture(lowered):
    camera = Camera("bgra", rotation=270, width=120, height=200)
    model, (frame, shown) = lowered("yolos", camera=camera), capture(photo(200, 120), camera, 270)
    processor = hf.AutoImageProcessor.from_pretrained(model.folder)
    outputs = hf.AutoModelForObjectDetection.from_pretrained(model.folder)(**processor(shown, return_tensors="pt"))
    [wanted] = processor.post_process_object_detection(outputs, threshold=0, target_sizes=[(120, 200)])
    _, _, boxes = BareApp(model.path).run(frame, threshold=0)
    assert len(boxes) == len(wanted["boxes"]) and torch.cdist(boxes, wanted["boxes"]).amin(1).max() < 1
    with pytest.warns(LowerkitWarning, match="stretched, since the program takes only 200 by 120"):
        model.run(photo(90, 90))


def test_a_segmenter_labels_the_pixels_of_the_upright_picture(checkpoint, tmp_path):
    folder, path = checkpoint("segformer"), tmp_path / "m.pte"
    flags = ["--task", "auto", "--max-side", "120", "--camera", "I420:rotation=any,color-space=bt709", "-o", path]
    result = CliRunner().invoke(main, list(map(str, ["lower", folder, *flags])), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    frame, shown = capture(photo(120, 90), Camera("i420", color_space="bt709"), 90)
    processor = hf.AutoImageProcessor.from_pretrained(folder)
    outputs = hf.AutoModelForSemanticSegmentation.from_pretrained(folder)(**processor(shown, return_tensors="pt"))
    [wanted] = processor.post_process_semantic_segmentation(outputs, target_sizes=[(90, 120)])
    [got] = BareApp(path).run(frame, rotation=90)
    assert got.shape == wanted.shape and (got != wanted).double().mean() < 0.02


def make_network():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, 2), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3)
    ).eval()


def as_task(network, camera):
    return lowerkit.as_task(network, labels=[*"abc"], preprocess={"size": 32, "mean": 0.5, "std": 0.1}, camera=camera)


def assert_scores_agree(program, network, camera):
    size = (camera.height, camera.width) if camera.rotation % 180 else (camera.width, camera.height)
    frame, shown = capture(photo(*size, seed=9), camera, camera.rotation)
    pixels = torch.tensor(np.array(shown.resize((32, 32), Image.Resampling.BILINEAR))).permute(2, 0, 1)[None]
    torch.testing.assert_close(program["forward"](frame), network((pixels / 255 - 0.5) / 0.1), atol=0.05, rtol=0)


@pytest.mark.parametrize("camera", [Camera(width=32, height=32), Camera("nv12", width=80, height=60)], ids=str)
def test_on_nxp_no_float_op_comes_before_the_npu(camera):
    network, pictures = make_network(), [photo(camera.width, camera.height, seed) for seed in range(8)]
    program = lowerkit.lower(as_task(network, camera), backends=["nxp"], quantize="int8", calibration=pictures)
    # The last three make floats of the logits.
    assert ops_on(program, "portable") == ["bitwise_xor", "_to_copy", "_to_copy", "sub", "mul"]
    assert len(partitions(program)) == 1
    assert_scores_agree(lowerkit.load(program.buffer), network, camera)


def test_the_bytes_of_a_bare_model_reach_the_npu_as_integers_too():
    model = Fn(lambda m, x: m.network((x.float().permute(0, 3, 1, 2) / 255 - 0.5) / 0.1), network=make_network())
    images = [torch.tensor(np.array(photo(32, 32, seed)))[None] for seed in range(9)]
    program = lowerkit.lower(model, images[0], ["nxp"], quantize="int8", calibration=images[:8])
    assert ops_on(program, "portable") == ["bitwise_xor", "_to_copy", "_to_copy", "sub", "mul"]
    torch.testing.assert_close(program(images[8]), model(images[8]), atol=0.05, rtol=0)


def test_on_core_ml_a_fixed_frame_leaves_nothing_outside_the_delegate():
    network, camera = make_network(), Camera("bgra", rotation=90, width=320, height=240)
    program = lowerkit.lower(as_task(network, camera), backends=["coreml"])
    assert len(partitions(program)) == 1 and not ops_on(program, "portable")
    assert_scores_agree(lowerkit.load(program.buffer), network, camera)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"format": "yuyv"}, "no camera format 'yuyv'"),
        ({"rotation": 45}, "no rotation"),
        ({"rotation": -90}, "clockwise"),
        ({"width": 640}, "both a width and a height"),
        ({"format": "NV21", "width": 641, "height": 480}, "an even width"),
        ({"format": "rgba", "color_space": "bt709"}, "is for YUV"),
    ],
    ids=str,
)
def test_a_camera_that_makes_no_sense_is_refused(settings, message):
    with pytest.raises(LowerkitError, match=message):
        Camera(**settings)


def test_a_camera_is_only_for_images_and_has_one_size(checkpoint):
    with pytest.raises(LowerkitError, match="camera does not apply"):
        lowerkit.pretrained(checkpoint("text_classifier"), camera="nv21")
    with pytest.raises(LowerkitError, match="max_side does not apply"):
        lowerkit.pretrained(checkpoint("image_classifier"), max_side=99, camera=Camera(width=64, height=64))
