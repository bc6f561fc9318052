"""Networks of ultralytics as bare models, with its own NMS, and in int8."""

import pytest
import torch
from torch import nn
from ultralytics import YOLO
from ultralytics.nn.modules import Conv, Detect
from ultralytics.utils.nms import TorchNMS, non_max_suppression

import lowerkit
from harness import Fn, check, ops_on
from lowerkit import LowerkitError
from lowerkit.quantize.metrics.loss import overall_sqnr
from lowerkit.tasks.media.images import read_image


def predict(share=0.5, classes=5, extra=0):
    """Return a head's result for 200 anchors, of which this share is likely."""
    scores = torch.rand(1, classes, 200) * (torch.rand(200) < share)
    boxes = torch.cat([torch.rand(1, 2, 200) * 100, 20 + torch.rand(1, 2, 200) * 40], 1)
    return torch.cat([boxes, scores, torch.rand(1, extra, 200)], 1)


SETTINGS = {
    "defaults": {},
    "several labels, more than max_nms": {"multi_label": True, "max_nms": 100, "max_det": 50},
    "chosen classes": {"classes": [1, 3], "agnostic": True, "return_idxs": True},
}


@pytest.mark.parametrize(
    "name", ["defaults", *(pytest.param(name, marks=pytest.mark.long) for name in list(SETTINGS)[1:])]
)
def test_its_own_nms_keeps_the_same_boxes(name):
    def choose(prediction):
        return non_max_suppression(prediction, max_time_img=1e6, **SETTINGS[name])

    program = check(choose, predict(), more=[[predict(share)] for share in (0.05, 1)], backends=["xnnpack"])
    assert ("cond" in ops_on(program, "portable")) == ("max_nms" in SETTINGS[name])
    assert not torch.utils._pytree.tree_leaves(program(predict(0)))[0].numel()


def test_its_loop_for_when_torchvision_is_not_imported_lowers():
    corners = torch.rand(40, 2) * 50
    boxes = torch.cat([corners, corners + 30], 1)
    check(lambda boxes, scores: TorchNMS.nms(boxes, scores, 0.5), boxes, torch.rand(40), backends=[])


@pytest.mark.parametrize("backend", ["xnnpack", "nxp"])
def test_in_int8_the_scores_keep_their_own_scale(backend):
    head = Detect(nc=3, ch=(8,))
    head.stride = torch.tensor([32.0])
    model = Fn(lambda m, x: m.head([m.stem(x)])[0], stem=Conv(3, 8, 3, 2), head=head).eval()
    for conv in (one for one in model.modules() if isinstance(one, nn.Conv2d) and one.weight.requires_grad):
        nn.init.kaiming_normal_(conv.weight)
    images = [torch.randn(1, 3, 24, 24) for _ in range(9)]
    wanted = model(images[0])  # This makes the anchors.
    program = lowerkit.lower(model, images[0], [backend], quantize="int8", calibration=images[1:])
    report = program.report.to_dict()
    assert not report["verification"]["demoted"]
    assert "convolution" not in ops_on(program, "portable")
    precisions = {op["module"]: op["precision"] for op in report["ops"] if op["op"] == "aten.convolution.default"}
    if backend == "xnnpack":  # It has float, and decodes the boxes in that.
        assert not ops_on(program, "portable") and precisions.pop("head.dfl.conv") == "float32"
    assert set(precisions.values()) == {"int8"}
    got = program(images[0])
    assert overall_sqnr(got[:, :4], wanted[:, :4]) > 30
    assert overall_sqnr(got[:, 4:], wanted[:, 4:]) > 25


def test_its_patch_of_pillow_leaves_the_message_for_what_is_no_image():
    with pytest.raises(LowerkitError, match="takes an image, and the image is none"):
        read_image(b"RIFF....WAVE")


def test_the_trainer_is_refused_with_what_to_pass():
    with pytest.raises(LowerkitError, match=r"pass lowerkit.as_task\(yolo\).*pass yolo.model"):
        lowerkit.lower(YOLO("yolov8n.yaml"), torch.rand(1, 3, 64, 64))
