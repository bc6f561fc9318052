"""The tasks that take an image, and the resizing that their programs do."""

import io
import json

import numpy as np
import pytest
import torch
import transformers as hf
from click.testing import CliRunner
from PIL import Image
from torch.export import Dim

import checkpoints
import lowerkit
from bare_app import BareApp
from checkpoints import photo
from harness import Fn
from lowerkit import LowerkitError
from lowerkit.cli.main import main
from lowerkit.tasks.checkpoint import Checkpoint
from lowerkit.tasks.huggingface.inputs.image_input import ProcessorInput
from lowerkit.tasks.limits import Limits
from lowerkit.tasks.media.images import read_image
from lowerkit.tasks.pipeline import load_handler
from lowerkit.tasks.preparation.filters import FILTERS
from lowerkit.tasks.preparation.geometry import Geometry, ScaleLeast, ShortestEdge, Stretch
from lowerkit.tasks.preparation.photo import Photo, Plane
from lowerkit.tasks.preparation.resizing import Resize

ORIENTATION, TURNED_LEFT = 0x112, 6
SIZES = [(160, 120), (97, 230), (64, 64), (20, 31), (333, 334)]


def speckled(width, height):
    """Return noise, in which any error of a filter or a crop shows."""
    return Image.fromarray(np.random.default_rng(width).integers(256, size=(height, width, 3), dtype=np.uint8))


def imitate(processor, folder):
    hf.ResNetConfig().save_pretrained(folder)
    processor.save_pretrained(folder)
    return ProcessorInput(Checkpoint(folder), Limits(None, None, None))


@pytest.mark.parametrize("name", FILTERS)
def test_a_program_resizes_as_pillow_does(name):
    sides = ({0: Dim("height", max=400), 1: Dim("width", max=400)},)

    def forward(m, image):
        return m.resize(whole := Photo([Plane(image)]), m.resize.geometry.place(whole.sides))

    resize = Fn(forward, resize=Resize(Geometry(Stretch((40, 56))), name))
    program = lowerkit.lower(resize, np.array(speckled(90, 70)), dynamic_shapes=(sides,), verify=False)
    for image in (speckled(*size) for size in [(161, 123), (171, 129), (56, 40), (21, 31), (1, 1), (399, 399)]):
        wanted = np.array(image.resize((56, 40), Image.Resampling[name.upper()])).transpose(2, 0, 1)
        levels = np.abs(program(np.array(image)).numpy() - wanted)
        assert levels.max() <= 2 and levels.mean() < 0.05
    # Pillow makes its two passes in the other order for this one, so they round otherwise.
    tall = speckled(97, 229)
    wanted = np.array(tall.resize((56, 40), Image.Resampling[name.upper()])).transpose(2, 0, 1)
    assert np.abs(program(np.array(tall)).numpy() - wanted).mean() < 0.25
    products = [op for op in program.report.to_dict()["ops"] if op["flops"] > 1e5]
    assert products and all(op["backend"] == "xnnpack" for op in products)


@pytest.mark.parametrize(
    "name",
    "Beit Bit CLIP ConvNext DeiT Detr EfficientNet Levit MobileNetV2 MobileViT PoolFormer RTDetr ViT Yolos".split(),
)
def test_a_processor_is_imitated_on_other_images_than_it_was_matched_on(name, tmp_path):
    image_input = imitate(getattr(hf, f"{name}ImageProcessor")(), tmp_path)
    for image in (photo(*size) for size in [(1000, 350), (301, 450), (50, 50)]):
        wanted = image_input.processor(image, return_tensors="pt").pixel_values
        got = image_input.preprocess(torch.tensor(np.array(image))).pixels
        assert (
            got.shape == wanted.shape
            and (got - wanted).abs().mean() < 0.2 * image_input.preprocess.colours.weight.max()
        )


def test_a_processor_that_does_something_else_is_refused(tmp_path):
    padding = hf.DetrImageProcessor(size={"max_height": 64, "max_width": 64}, pad_size={"height": 64, "width": 64})
    with pytest.raises(LowerkitError, match=r"cannot do in a program what this DetrImageProcessor.*pad_size="):
        imitate(padding, tmp_path)
    with pytest.raises(LowerkitError, match="does not know: do_sharpen=True"):
        imitate(hf.ViTImageProcessor(do_sharpen=True, do_blur=False), tmp_path)


def test_a_model_of_grey_images_takes_any_image(tmp_path):
    torch.manual_seed(0)
    config = hf.ViTConfig(**checkpoints.SIZES, image_size=32, patch_size=8, num_channels=1, initializer_range=0.2)
    model, processor = (
        hf.ViTForImageClassification(config),
        hf.ViTImageProcessor(size=32, image_mean=[0.5], image_std=[0.3]),
    )
    for part in (model.eval(), processor):
        part.save_pretrained(tmp_path)
    program = lowerkit.lower(lowerkit.pretrained(tmp_path, max_side=160), verify=False)
    wanted = model(**processor(photo().convert("L"), return_tensors="pt")).logits
    for image in (photo(), photo().convert("L").convert("RGB")):
        torch.testing.assert_close(program(np.array(image)), wanted, atol=1e-2, rtol=0)
    assert program.report.to_dict()["delegated_share"] > 0.9


@pytest.mark.parametrize("size", SIZES)
def test_an_image_of_any_size_is_classified_as_in_transformers(lowered, size):
    model, image = lowered("image_classifier", max_side=400), photo(*size)
    wanted = hf.pipeline("image-classification", str(model.folder))(image)
    got = model.run(image)
    assert [one["label"] for one in got] == [one["label"] for one in wanted]
    assert [one["score"] for one in got] == pytest.approx([one["score"] for one in wanted], abs=1e-3)
    assert model.facts["methods"]["forward"]["inputs"][0]["dtype"] == "uint8"


def test_an_image_beyond_the_bound_is_scaled_down_for_the_program(lowered):
    model, image = lowered("image_classifier", max_side=400), photo(1500, 1000)
    [wanted] = hf.pipeline("image-classification", str(model.folder))(image, top_k=1)
    assert model.run(image, top_k=1) == [{"label": wanted["label"], "score": pytest.approx(wanted["score"], abs=5e-3)}]
    with pytest.raises(LowerkitError, match="400"):
        lowerkit.load(model.path)(np.array(image))


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def without_its_pixels(kind, marker):
    data = saved(photo(), kind)
    return data[: data.index(marker) + len(marker)].ljust(len(data), b"\0")


def test_the_frames_that_are_left_out_are_told_of():
    frames = {"save_all": True, "append_images": [photo(seed=1)]}
    with pytest.warns(lowerkit.LowerkitWarning, match="several frames or pages, and only the first"):
        assert np.array_equal(read_image(saved(photo(), "TIFF", **frames)), photo())
    assert read_image(saved(photo(), "MPO", **frames)).size == photo().size


def test_an_image_is_read_as_a_viewer_shows_it(tmp_path):
    image, grey = photo(), photo().convert("L")
    pixels, exif = np.array(image), Image.Exif()
    exif[ORIENTATION] = TURNED_LEFT
    (tmp_path / "Turned.JPG").write_bytes(
        saved(image.rotate(90, expand=True), "JPEG", exif=exif, quality=98, subsampling=0)
    )
    ink = Image.new("RGBA", image.size)
    ink.putalpha(grey)
    cases = [
        (tmp_path / "Turned.JPG", image),
        (Image.open(tmp_path / "Turned.JPG"), image),
        (saved(image.convert("CMYK"), "JPEG", quality=98), image),
        (saved(image.convert("RGBA")), image),
        (saved(ink), Image.fromarray(255 - np.array(grey))),
        (saved(grey), grey),
        (saved(Image.fromarray(np.array(grey).astype(np.uint16) * 257)), grey),
        (saved(image.quantize()), image.quantize()),
        (pixels[:, ::-1][:, ::-1], image),
        (torch.tensor(pixels).permute(2, 0, 1), image),
        (np.array(grey), grey),
        (io.BytesIO(saved(image)), image),
        (bytearray(saved(image)), image),
        (saved(image.convert("RGBA").quantize()), image.convert("RGBA").quantize()),
        (saved(Image.new("P", (4, 4)), transparency=0), Image.new("L", (4, 4), 255)),
        (saved(Image.merge("LA", [Image.new("L", grey.size), grey])), Image.fromarray(255 - np.array(grey))),
        (saved(image.rotate(90, expand=True), "TIFF", exif=exif), image),
        (saved(Image.fromarray(np.array(grey, np.float32) / 255), "TIFF"), grey),
        (saved(Image.fromarray(np.array(grey, np.float32)), "TIFF"), grey),
        (saved(Image.fromarray(np.array(grey, np.uint16))), grey),
        (Image.fromarray(np.array(grey, np.int32)), grey),
        (Image.fromarray(np.array(grey, np.int32) * 257), grey),
        (Image.fromarray((np.array(grey, np.uint16) * 257).astype(">u2")), grey),
        (pixels / 255, image),
        (pixels.astype(np.int64), image),
        (pixels.astype(np.uint16) * 257, image),
        (torch.tensor(pixels / 255, dtype=torch.bfloat16).permute(2, 0, 1)[None], image),
        (np.ones((4, 4), bool), Image.new("L", (4, 4), 255)),
    ]
    for given, wanted in cases:
        assert np.abs(np.array(read_image(given), int) - np.array(wanted.convert("RGB"))).mean() < 1.5


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("A cat on a mat.", "No such file or directory. This model takes an image"),
        (b"RIFF....WAVE", "takes an image, and the image is none"),
        (saved(photo())[:200], "cannot read the image: .*truncated"),
        (without_its_pixels("AVIF", b"mdat"), "cannot read the image"),
        (without_its_pixels("PNG", b"IDAT"), "cannot read the image"),
        (without_its_pixels("WEBP", b"VP8 "), "cannot read the image|is damaged"),
        (b"P5 11000 11000 255 ", "too large: it has 11000 by 11000 pixels"),
        (np.linspace(-2, 2, 64).reshape(8, 8), "float64 values from -2 to 2"),
        (np.linspace(0, 1.5, 64).reshape(8, 8), "values from 0 to 1.5"),
        (np.full((8, 8), np.nan), "values from nan"),
        (Image.new("I;16", (8, 8), 4095), "whose mode is I;16, has uint16 values from 4095"),
        (Image.new("I", (8, 8), 70_000), "whose mode is I, has int32 values"),
        (np.zeros((8, 8), complex), "not of complex128"),
        (np.zeros((8, 8, 7), np.uint8), r"not \[8, 8, 7\]"),
        (np.zeros((0, 8, 3), np.uint8), "has no pixels"),
        ([photo()], "takes one image, not list"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_what_is_no_image_is_refused(given, message):
    with pytest.raises(LowerkitError, match=message):
        read_image(given)


def detect(folder, image, threshold):
    processor, model = (
        hf.AutoImageProcessor.from_pretrained(folder),
        hf.AutoModelForObjectDetection.from_pretrained(folder),
    )
    with torch.no_grad():
        outputs = model(**processor(image, return_tensors="pt"))
    [found] = processor.post_process_object_detection(outputs, threshold, [(image.height, image.width)])
    rows = zip(found["labels"].tolist(), found["scores"].tolist(), found["boxes"].tolist(), strict=True)
    return [(model.config.id2label[label], score, box) for label, score, box in rows]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("detr", marks=pytest.mark.slow),
        pytest.param("conditional_detr", marks=pytest.mark.long),
        pytest.param("yolos", marks=pytest.mark.long),
    ],
)
def test_boxes_are_those_of_transformers_in_the_images_own_pixels(lowered, name):
    model = lowered(name, max_side=400)
    for image in (photo(*size) for size in [*SIZES, (400, 100), (800, 600)]):
        got, wanted = model.run(image, threshold=0), detect(model.folder, image, 0)
        assert len(got) == len(wanted) >= 10 and got == sorted(got, key=lambda one: -one["score"])
        # A resize by exactly 1.5 puts many pixels halfway between two levels, and a larger image is resized twice.
        tolerance = 2e-2 if image.size in ((64, 64), (800, 600)) else 2e-3
        for label, score, box in wanted:
            edges = dict(zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True))
            near = {
                "score": pytest.approx(score, abs=tolerance),
                "box": pytest.approx(edges, abs=tolerance * max(image.size)),
            }
            assert {"label": label, **near} in got
    middle = got[4]["score"]
    assert model.run(image, threshold=middle) == [one for one in got if one["score"] > middle]


@pytest.mark.slow
def test_pixels_get_the_labels_that_transformers_gives_them(lowered, tmp_path):
    model = lowered("segformer", max_side=400)
    reference, app = hf.pipeline("image-segmentation", str(model.folder)), BareApp(model.path)
    handler = load_handler(model.path, None, None)
    for image in (photo(*size) for size in [*SIZES, (1, 1), (400, 2), (800, 600)]):
        got, wanted = ({one["label"]: one for one in run(image)} for run in (model.run, reference))
        assert all(
            (one["score"], one["mask"].mode, one["mask"].size) == (None, "L", image.size) for one in got.values()
        )
        shared = [
            np.array(got[label]["mask"]) & np.array(wanted[label]["mask"]) for label in got.keys() & wanted.keys()
        ]
        assert np.mean(sum(shared) == 255) > 0.98
        numbers = handler.label_pixels(image)
        assert numbers.dtype == torch.int64 and numbers.shape == image.size[::-1]
        if max(image.size) <= 400:
            assert (app.run(torch.from_numpy(np.array(image)))[0] == numbers).float().mean() > 0.999
    assert len(got) > 3

    image.save(tmp_path / "photo.png")
    command = ["run", str(model.path), str(tmp_path / "photo.png")]
    found = json.loads(CliRunner().invoke(main, [*command, "--json", "-o", str(tmp_path / "out.npz")]).stdout)["result"]
    assert [one["label"] for one in found] == list(got) and sum(one["pixels"] for one in found) == 800 * 600
    assert np.array_equal(np.load(tmp_path / "out.npz")["labels"], numbers)
    assert f"{found[0]['pixels'] / 480_000:.2%}  {found[0]['label']}" in CliRunner().invoke(main, command).stdout


@pytest.mark.long
def test_a_detector_whose_proposals_tie_is_verified_and_says_that_its_result_may_differ(checkpoint):
    program = lowerkit.lower(lowerkit.pretrained(checkpoint("rt_detr"), max_side=256))
    facts = program.report.to_dict()
    assert (facts["verification"]["status"], facts["verdict"]["status"]) == ("passed", "ready with caveats")
    assert any("the task's result differs" in reason for reason in facts["verdict"]["reasons"])
    [best, *_] = lowerkit.pipeline(program.buffer)(photo(), threshold=0)
    label, score, _ = detect(checkpoint("rt_detr"), photo(), 0)[0]
    assert (best["label"], best["score"]) == (label, pytest.approx(score, abs=0.02))


@pytest.mark.parametrize("scaling", [ShortestEdge(96, 160), ShortestEdge(40, 80, 16), ScaleLeast((40, 52), 14, 168)])
def test_no_photo_gets_a_shorter_side_beyond_the_one_for_which_memory_is_planned(scaling):
    sizes = torch.cartesian_prod(*[torch.tensor([*range(1, 200, 7), 96, 160, 1999]).double()] * 2)
    assert max(scaling.resize(sides).amin() for sides in sizes if scaling.takes(sides)) <= scaling.largest_shorter_side
