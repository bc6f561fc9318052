"""The models of torchvision and timm as tasks, against those libraries' own transforms and predictions."""

import numpy as np
import pytest
import timm
import torch
import transformers as hf
from PIL import Image
from torch import nn
from torchvision import models, transforms
from torchvision.models import detection
from torchvision.transforms import v2
from ultralytics.utils import ASSETS

import lowerkit
from bare_app import BareApp
from detections import DetectorFile, as_rows, list_backends_of_convolutions, share_matched
from drawn_shapes import draw
from lowerkit import LowerkitError
from own_tasks import as_floats, in_pytorch, settle

PETS = ["cat", "dog", "émeu", "fox"]
SIZES = [(160, 120), (97, 230), (64, 64), (41, 57), (500, 203)]
IMAGES = torch.stack([as_floats(draw(128, 128, seed)[0]) for seed in range(4)]) * 4 - 2


def timm_transform(config):
    return timm.data.create_transform(**timm.data.resolve_data_config(pretrained_cfg=config))


def real_photos():
    bus, people = (Image.open(ASSETS / name) for name in ("bus.jpg", "zidane.jpg"))
    return [bus, people, bus.resize((203, 270)), people.crop((500, 0, 1200, 700))]


def test_a_timm_classifier_has_its_own_labels_and_timms_transform():
    model = settle(timm.create_model("test_resnet", num_classes=len(PETS)), IMAGES)
    model.fc.weight *= 20
    program = lowerkit.lower(lowerkit.as_task(model, labels=PETS, max_side=500))
    app, run = BareApp(program.buffer), lowerkit.pipeline(program.buffer)
    for image in (draw(*size, seed)[0] for seed, size in enumerate(SIZES)):
        wanted = model(timm_transform(model.pretrained_cfg)(image)[None])[0].softmax(0)
        torch.testing.assert_close(app.run(torch.from_numpy(np.array(image)))[0], wanted, atol=5e-3, rtol=0)
        assert {one["label"]: one["score"] for one in run(image)} == pytest.approx(
            dict(zip(PETS, wanted.tolist(), strict=True)), abs=5e-3
        )
    assert app.labels == PETS and list_backends_of_convolutions(program.report.to_dict()) == {"xnnpack"}


@pytest.mark.parametrize("way", ["as_task", pytest.param("pretrained", marks=pytest.mark.long)])
def test_a_pretrained_resnet_of_timm_names_what_a_photo_shows(way):
    model = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True).eval().requires_grad_(False)
    task = lowerkit.as_task(model) if way == "as_task" else lowerkit.pretrained("timm/resnet18.a1_in1k")
    program = lowerkit.lower(task)
    app = BareApp(program.buffer)
    for image in real_photos():
        wanted = model(timm_transform(model.pretrained_cfg)(image)[None])[0].softmax(0)
        torch.testing.assert_close(app.run(torch.from_numpy(np.array(image)))[0], wanted, atol=5e-3, rtol=0)
    assert "minibus" in [one["label"] for one in lowerkit.pipeline(program.buffer)(ASSETS / "bus.jpg")]
    assert list_backends_of_convolutions(program.report.to_dict()) == {"xnnpack"}


@pytest.mark.long
def test_a_pretrained_detr_finds_what_it_does_in_transformers():
    name = "facebook/detr-resnet-50"
    file, reference = DetectorFile(lowerkit.lower(lowerkit.pretrained(name))), hf.pipeline("object-detection", name)
    for image in real_photos()[:3]:
        got, wanted = (
            torch.tensor([[file.app.labels.index(x["label"]), x["score"], *x["box"].values()] for x in found])
            for found in (file.pipeline(image, threshold=0.9), reference(image, threshold=0.9))
        )
        assert share_matched(got, wanted, 0.02, 3) > 0.85
    assert {"bus", "person"} <= {file.app.labels[int(row[0])] for row in file.detect(real_photos()[2])}
    assert list_backends_of_convolutions(file.facts) == {"xnnpack"}


CONFIG = {"input_size": (3, 64, 64), "crop_pct": 0.9}
PREPROCESSING = {
    "timm": CONFIG,
    "timm-squash": {**CONFIG, "crop_mode": "squash", "interpolation": "bilinear"},
    "timm-border": {**CONFIG, "crop_mode": "border"},
    "timm-oblong": {**CONFIG, "input_size": (3, 48, 80), "mean": (0.1, 0.2, 0.3)},
    "weights": models.EfficientNet_B0_Weights.DEFAULT,
    "compose": transforms.Compose([transforms.Resize(70), transforms.CenterCrop(61), transforms.ToTensor()]),
    "floats-first": transforms.Compose([transforms.ToTensor(), transforms.Resize((50, 60), antialias=False)]),
    "bounded": transforms.Compose([transforms.Resize(50, max_size=90), transforms.ToTensor()]),
    "v2": v2.Compose(
        [v2.ToImage(), v2.Resize((40, 56)), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5], [0.3])]
    ),
}


@pytest.mark.parametrize("name", PREPROCESSING)
def test_a_transform_is_imitated_on_other_images_than_it_was_matched_on(name):
    given, model = PREPROCESSING[name], nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    transform = timm_transform(given) if "timm" in name else given.transforms() if name == "weights" else given
    preprocess = lowerkit.as_task(model, labels=PETS[:3], preprocess=given).methods["forward"].module.preprocess
    for width, height in [*SIZES, (333, 334)]:
        noise = np.random.default_rng(width).integers(256, size=(height, width, 3), dtype=np.uint8)
        got, wanted = preprocess(torch.from_numpy(noise)).pixels[0], transform(Image.fromarray(noise))
        # For some shapes Pillow makes its passes in the other order. A crop that is one pixel off differs by 10 levels.
        assert got.shape == wanted.shape and (got - wanted).abs().mean() < preprocess.colours.weight.max()


@pytest.mark.parametrize(
    ("preprocess", "message"),
    [
        ({**CONFIG, "sharpen": 1}, "does not know: sharpen"),
        ({**CONFIG, "crop_mode": "tiles"}, "crop_mode='tiles'"),
        (transforms.Compose([transforms.Resize(8), transforms.RandomHorizontalFlip()]), "RandomHorizontalFlip"),
        (transforms.Compose([transforms.ToTensor()]), "must resize once"),
        (transforms.Compose([transforms.Resize((8, 8), Image.Resampling.BOX), transforms.ToTensor()]), "box"),
        (models.video.R3D_18_Weights.DEFAULT, "VideoClassification"),
        (models.ResNet18_Weights.DEFAULT, "gives 3 scores, and does not name its labels"),
    ],
    ids=["key", "mode", "random", "no-resize", "filter", "video", "other-head"],
)
def test_what_a_program_cannot_do_is_refused(preprocess, message):
    with pytest.raises(LowerkitError, match=message):
        lowerkit.as_task(nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()), preprocess=preprocess)


def tiny_detector(family, **options):
    """Return one of torchvision's classes on a backbone of three layers."""
    layers = [
        nn.Sequential(nn.Conv2d(a, b, 3, 2, 1), nn.BatchNorm2d(b), nn.ReLU()) for a, b in [(3, 8), (8, 16), (16, 32)]
    ]
    backbone = settle(nn.Sequential(*layers), IMAGES)
    backbone.out_channels = 32
    anchors = detection.anchor_utils.AnchorGenerator([(24,)], [(1.0,) if family == "FCOS" else (0.5, 2.0)])
    options |= {"rpn_anchor_generator" if "RCNN" in family else "anchor_generator": anchors}
    model = getattr(detection, family)(backbone, len(PETS), min_size=96, max_size=160, **options)
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d) and layer.in_channels == 32:
            nn.init.normal_(layer.weight, std=0.06)
    return model.eval().requires_grad_(False)


def ssdlite():
    model = detection.ssdlite320_mobilenet_v3_large(num_classes=len(PETS), weights_backbone=None, topk_candidates=40)
    settle(model.backbone, nn.functional.interpolate(IMAGES, 320))
    return model.eval().requires_grad_(False)


DETECTORS = {
    "ssdlite": ssdlite,
    "retinanet": lambda: tiny_detector("RetinaNet", score_thresh=0.005, topk_candidates=60),
    "fcos": lambda: tiny_detector("FCOS", score_thresh=0.05, topk_candidates=60),
    "faster-rcnn": lambda: tiny_detector("FasterRCNN", rpn_post_nms_top_n_test=20, box_detections_per_img=30),
}


def check_detections(model, detect):
    for image in (draw(*size)[0] for size in SIZES):
        [wanted] = model([as_floats(image)])
        wanted = as_rows(wanted["labels"], wanted["scores"], wanted["boxes"])
        assert len(wanted) >= 10 and share_matched(detect(image), wanted, 1e-3, 0.1) > 0.85


@pytest.mark.parametrize(
    "name", [name if name == "fcos" else pytest.param(name, marks=pytest.mark.long) for name in DETECTORS]
)
def test_the_file_of_a_torchvision_detector_finds_what_the_model_does(name):
    model = DETECTORS[name]()
    file = DetectorFile(lowerkit.lower(lowerkit.as_task(model, labels=PETS, max_side=500)))
    check_detections(model, file.detect)
    assert file.facts["verdict"]["status"] == "ready" and list_backends_of_convolutions(file.facts) == {"xnnpack"}


@pytest.mark.parametrize("name", [name for name in DETECTORS if name != "fcos"])
def test_the_other_families_are_decoded_as_torchvision_does(name):
    model = DETECTORS[name]()
    handler = in_pytorch(lowerkit.as_task(model, labels=PETS))
    check_detections(model, lambda image: as_rows(*handler.find_objects(image)))


def test_a_detector_takes_its_labels_from_its_weights_and_drops_masks_only_on_request():
    model = detection.ssdlite320_mobilenet_v3_large(weights_backbone=None)
    weights = detection.SSDLite320_MobileNet_V3_Large_Weights.DEFAULT
    assert lowerkit.as_task(model, preprocess=weights).stored.read_labels() == weights.meta["categories"]
    with pytest.raises(LowerkitError, match="prepares its images itself"):
        lowerkit.as_task(model, preprocess={"size": 320})
    with pytest.raises(LowerkitError, match="also gives masks"):
        lowerkit.as_task(tiny_detector("MaskRCNN"), labels=PETS)


@pytest.mark.long
def test_a_torchvision_segmenter_labels_the_pixels_of_the_photo():
    weights = models.segmentation.LRASPP_MobileNet_V3_Large_Weights.DEFAULT
    model = settle(models.segmentation.lraspp_mobilenet_v3_large(weights_backbone=None), IMAGES)
    program = lowerkit.lower(lowerkit.as_task(model, preprocess=weights, max_side=500))
    app = BareApp(program.buffer)
    for image in (draw(*size)[0] for size in SIZES):
        logits = model(weights.transforms()(image)[None])["out"]
        wanted = nn.functional.interpolate(logits, image.size[::-1], mode="bilinear")[0].argmax(0)
        assert (
            len(wanted.unique()) > 2 and (app.run(torch.from_numpy(np.array(image)))[0] == wanted).float().mean() > 0.98
        )
    assert app.labels == weights.meta["categories"]
    assert list_backends_of_convolutions(program.report.to_dict()) == {"xnnpack"}
