"""The ops of torchvision.ops, against torchvision's own kernels."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.export import Dim
from torchvision import ops
from torchvision.models.detection import roi_heads
from torchvision.ops import batched_nms

import lowerkit
from harness import Fn, check, ops_on

XNNPACK = ["xnnpack"]


def draw_boxes(count, side=100, reach=0.3):
    """Some of them jut out of a square with this side."""
    corners = (torch.rand(count, 2) * 1.1 - 0.2) * side
    return torch.cat([corners, corners + torch.rand(count, 2) * side * reach], 1)


def draw_rois(count):
    boxes = draw_boxes(count, 36, reach=0.9)
    boxes[:1] = torch.tensor([-30.0, -9, 80, 60])
    boxes[1:2] = torch.tensor([60.0, 70, 64, 77])
    return torch.cat([torch.randint(2, (count, 1)), boxes], 1)


POOLS = {
    "roi_align": partial(ops.roi_align, sampling_ratio=2),
    "roi_align, adaptive": partial(ops.roi_align, aligned=True),
    "ps_roi_align": partial(ops.ps_roi_align, sampling_ratio=3),
    "ps_roi_align, adaptive": ops.ps_roi_align,
    "roi_pool": ops.roi_pool,
    "ps_roi_pool": ops.ps_roi_pool,
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.long) if name.startswith("ps_") else name for name in POOLS]
)
def test_a_pool_takes_any_number_of_regions(name):
    def pool(x, rois, scores):
        return POOLS[name](x, rois[scores > 0], (2, 3), 0.5)

    image, signs = (2, 12, 15, 18), [torch.randn(20), torch.ones(20), -torch.ones(20), torch.arange(20.0) - 18.5]
    first, *more = [(image, draw_rois(20), scores) for scores in signs]
    program = check(pool, *first, more=more, backends=XNNPACK)
    assert {"bmm", "maximum", "div"} & set(ops_on(program, "xnnpack"))


@pytest.mark.parametrize("name", ["roi_align", pytest.param("roi_pool", marks=pytest.mark.long)])
def test_a_pool_takes_images_of_any_size(name):
    shapes = ({2: Dim("height", min=4, max=40), 3: Dim("width", min=4, max=40)}, {0: Dim("boxes", max=30)})
    more = [((2, 4, 40, 7), draw_rois(30)), ((2, 4, 4, 31), draw_rois(1))]
    pool = partial(POOLS[name], output_size=3, spatial_scale=0.5)
    check(pool, (2, 4, 15, 18), draw_rois(5), more=more, backends=[], dynamic_shapes=(shapes,))


@pytest.mark.parametrize(
    ("settings", "offset_groups", "has_mask"),
    [({"padding": 1}, 1, False), ({"stride": (2, 1), "padding": (0, 2), "dilation": (1, 2), "groups": 2}, 3, True)],
    ids=["plain", "with every setting"],
)
def test_a_deformable_convolution_multiplies_in_the_delegate(settings, offset_groups, has_mask):
    def convolve(model, x):
        offsets, masks = model.shifts(x).split(12 * offset_groups, 1)
        return model.conv(x, offsets * 6, masks.sigmoid() if has_mask else None)

    conv = ops.DeformConv2d(12, 4, (3, 2), bias=has_mask, **settings)
    model = Fn(convolve, conv=conv, shifts=nn.Conv2d(12, 18 * offset_groups, (3, 2), **settings))
    shapes = (({0: Dim("batch", max=3), 2: Dim("height", min=6, max=20)},),) if has_mask else None
    more = [((3, 12, 20, 9),), ((1, 12, 7, 9),)] if has_mask else []
    program = check(model, (2, 12, 10, 9), more=more, backends=XNNPACK, dynamic_shapes=shapes)
    assert ops_on(program, "xnnpack").count("convolution") == 2


@pytest.mark.parametrize("wanted", [pytest.param(None, marks=pytest.mark.long), 100])
def test_batched_nms_keeps_torchvisions_boxes_on_both_sides_of_a_thousand(wanted):
    def detect(boxes, scores, classes):
        is_likely = scores > 0
        return batched_nms(boxes[is_likely], scores[is_likely], classes[is_likely], 0.3)[:wanted]

    def draw(count):  # With whole pixels, many an overlap is right on the threshold.
        return draw_boxes(1500).round(), count - torch.randperm(1500).float(), torch.randint(4, (1500,))

    program = check(detect, *draw(300), more=map(draw, (0, 1, 256, 257, 1000, 1001, 1500)), backends=XNNPACK)
    assert {"minimum", "maximum", "div"} <= set(ops_on(program, "xnnpack"))


def test_verification_allows_for_another_order_of_tied_boxes():
    inputs = draw_boxes(1200), torch.randint(20, (1200,)).float(), torch.randint(4, (1200,))
    program = lowerkit.lower(Fn(lambda *given: batched_nms(*given, 0.3)).eval(), inputs)
    kept, wanted = program(*inputs), batched_nms(*inputs, 0.3)
    assert set(kept.tolist()) == set(wanted.tolist())
    assert torch.equal(inputs[1][kept], inputs[1][wanted])
    assert not program.report.to_dict()["verification"]["demoted"]


@pytest.mark.parametrize("backends", [[], XNNPACK], ids=["portable", "xnnpack"])
def test_nms_takes_odd_boxes_as_torchvision_does(backends):
    chain = torch.tensor([0.0, 0, 10, 1]) + torch.arange(300.0)[:, None] * torch.tensor([2.0, 0, 2, 0])
    odd = draw_boxes(300)
    odd[::7, 2], odd[1::7, 0], odd[2::7, 3], odd[3::7] = -50, torch.nan, torch.inf, 5
    on_the_threshold = torch.tensor([[0.0, 0, 5, 1], [0, 0, 3, 1]]).repeat(150, 1)
    falling = torch.linspace(1, 0, 300)
    more = [(boxes, falling) for boxes in (chain, odd, on_the_threshold)]
    check(lambda *given: ops.nms(*given, 0.6), draw_boxes(300), torch.rand(300), more=more, backends=backends)


def test_nms_may_keep_no_box_or_one():
    def detect(boxes, scores):
        return ops.nms(boxes[scores > 0], scores[scores > 0], 0.5)

    more = [(draw_boxes(9), scores) for scores in (-torch.ones(9), torch.arange(9.0) - 7.5)]
    check(detect, draw_boxes(9), torch.randn(9), more=more, backends=[])


def test_scores_that_are_tied_in_pytorch_are_tied_in_the_program():
    boxes, logits = draw_boxes(300, reach=0.9), 15 + 2 * torch.rand(300)
    program = check(lambda boxes, logits: ops.nms(boxes, logits.sigmoid(), 0.2), boxes, logits, backends=XNNPACK)
    assert "exp" in ops_on(program, "xnnpack")


def test_nms_does_not_stop_early_if_the_model_counts_what_it_keeps():
    def detect(boxes, scores):
        kept = ops.nms(boxes, scores, 0.5)
        return kept[:3], torch.full((), kept.shape[0])

    check(detect, draw_boxes(300), torch.rand(300), backends=[])


def test_masks_are_pasted_into_their_boxes():
    def paste(masks, boxes, scores):
        return roi_heads.paste_masks_in_image(masks[scores > 0], boxes[scores > 0], (30, 41))

    first, *more = [((6, 1, 7, 7), draw_boxes(6, 30, 0.9).clamp(0, 30), torch.randn(6) + shift) for shift in (0, 9, -9)]
    program = check(paste, *first, more=more, backends=XNNPACK)
    assert ops_on(program, "xnnpack").count("bmm") + ops_on(program, "xnnpack").count("matmul") == 2


def test_keypoints_are_found_in_boxes_of_any_size():
    def find(maps, boxes, scores):
        return roi_heads.heatmaps_to_keypoints(maps[scores > 0], boxes[scores > 0])

    first, *more = [((6, 3, 8, 8), draw_boxes(6, 100, 0.9), torch.randn(6) + shift) for shift in (0, 9, -9)]
    check(find, *first, more=more, backends=XNNPACK)
    assert roi_heads.heatmaps_to_keypoints.__code__.co_name == "heatmaps_to_keypoints"
