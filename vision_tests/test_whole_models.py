"""Whole models of the vision libraries, with random weights. Each is verified, and then compared on a new image."""

from functools import partial

import pytest
import timm
import torch
import torchvision
from torch import nn
from torch.export import Dim
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves
from torchvision.transforms import v2
from ultralytics import YOLO
from ultralytics.utils.nms import non_max_suppression

import lowerkit
from harness import Fn

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")]


def draw_image(height=96, width=None):
    """Return smooth patches with some grain. All images have the same brightness and contrast."""
    patches = F.interpolate(torch.randn(1, 3, 8, 8), (height, width or height), mode="bilinear")
    return 0.5 + 0.15 * F.instance_norm(patches + 0.3 * torch.randn_like(patches))


def settle(model, *inputs):
    """Give the norms the statistics of these inputs, so that the signal neither fades nor grows, as after training."""

    def measure(norm, given):
        rows = given[0].transpose(0, 1).flatten(1)
        norm.running_mean.zero_()
        norm.running_var.copy_(rows.square().mean(1) + rows.square().mean())

    norms = (nn.modules.batchnorm._BatchNorm, torchvision.ops.FrozenBatchNorm2d)
    hooks = [part.register_forward_pre_hook(measure) for part in model.modules() if isinstance(part, norms)]
    with torch.no_grad():
        model.eval()(*inputs)
    for hook in hooks:
        hook.remove()
    return model


def assert_lowers(model, draw, *, share=0.95, tolerance=2e-3, is_ranked=False, fresh=None, **options):
    """If the results are ranked, those with nearly equal scores may swap, and a few near a threshold may differ."""
    program = lowerkit.lower(model, draw(), **options)
    report = program.report.to_dict()
    assert not report["verification"]["demoted"]
    assert report["delegated_share"] >= share
    inputs = fresh or draw()
    with torch.no_grad():
        pairs = list(zip(tree_leaves(program(*inputs)), tree_leaves(model(*inputs)), strict=True))
    for got, wanted in pairs:
        allowed = tolerance * float(wanted.abs().max())
        if is_ranked:
            distances = torch.cdist(
                wanted.reshape(len(wanted), -1).double(), got.reshape(len(got), -1).double(), torch.inf
            )
            assert (distances.amin(1) <= allowed).float().mean() >= 0.8
        else:
            torch.testing.assert_close(got, wanted, rtol=0, atol=allowed)


def one_image(side=96):
    return lambda: (draw_image(side),)


SMALL = {"min_size": 96, "max_size": 96}
FEW = SMALL | {"rpn_post_nms_top_n_test": 30, "box_detections_per_img": 10, "box_score_thresh": 0}
DETECTORS = {
    "ssdlite320_mobilenet_v3_large": {},
    "fasterrcnn_mobilenet_v3_large_320_fpn": {"box_score_thresh": 0},
    "maskrcnn_resnet50_fpn": FEW,
    "keypointrcnn_resnet50_fpn": FEW,
    "retinanet_resnet50_fpn_v2": SMALL | {"score_thresh": 0.01},
    "fcos_resnet50_fpn": SMALL | {"score_thresh": 0.01},
}


@pytest.mark.parametrize("name", DETECTORS)
def test_a_detector_of_torchvision_with_all_its_classes(name):
    def draw():
        return ([draw_image()[0]],)

    model = torchvision.models.get_model(name, weights=None, weights_backbone=None, **DETECTORS[name])
    assert_lowers(settle(model, *draw()), draw, is_ranked=True, tolerance=1e-2)


@pytest.mark.parametrize("name", ["shufflenet_v2_x0_5", "swin_t", "lraspp_mobilenet_v3_large"])
def test_another_model_of_torchvision(name):
    model = torchvision.models.get_model(name, **({"weights_backbone": None} if "lraspp" in name else {}))
    assert_lowers(settle(model, draw_image()), one_image())


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v3_large"])
def test_a_model_that_torchvision_has_quantized(name):
    model = settle(getattr(torchvision.models.quantization, name)(num_classes=10), draw_image())
    model.fuse_model(is_qat=False)
    model.qconfig = torch.ao.quantization.get_default_qconfig("x86")
    torch.ao.quantization.prepare(model, inplace=True)(torch.cat([draw_image() for _ in range(8)]))
    assert_lowers(torch.ao.quantization.convert(model), one_image(), tolerance=0.3)


def test_the_transforms_of_torchvision_on_bytes():
    steps = nn.Sequential(v2.Resize(40), v2.CenterCrop(32), v2.ToDtype(torch.float32, scale=True))
    assert_lowers(steps.eval(), lambda: ((draw_image(60, 90).clamp(0, 1) * 255).byte(),), share=0, tolerance=0.02)


@pytest.mark.parametrize("name", ["mobilenetv4_conv_small", "edgenext_xx_small", "efficientvit_b0", "mobilevit_xxs"])
def test_a_model_of_timm(name):
    assert_lowers(settle(timm.create_model(name), draw_image(128)), one_image(128))


def test_a_model_of_timm_with_same_padding_takes_any_size():
    model = settle(timm.create_model("tf_mobilenetv3_small_minimal_100"), draw_image())
    shapes = ({2: Dim("height", min=64, max=256), 3: Dim("width", min=64, max=256)},)
    assert_lowers(model, one_image(), fresh=(draw_image(77, 150),), dynamic_shapes=shapes)


def make_yolo(name):
    """Return the network, with scores that are spread around the threshold."""
    model = YOLO(f"{name}.yaml").model
    for branch in model.model[-1].cv3:
        branch[-1].bias.data.fill_(-1.5)
    return settle(model, draw_image())


@pytest.mark.parametrize("name", ["yolo11n-seg", "yolov8n-pose", "yolo11n-obb", "yolov10n"])
def test_a_head_of_yolo(name):
    model = Fn(lambda m, x: tree_leaves(m.yolo(x))[0][0], yolo=make_yolo(name))
    assert_lowers(model.eval(), one_image(), is_ranked=name == "yolov10n")


def test_a_yolo_with_its_own_nms():
    model = Fn(lambda m, x: non_max_suppression(m.yolo(x), max_time_img=1e6)[0], yolo=make_yolo("yolov8n"))
    assert_lowers(model.eval(), one_image(), is_ranked=True)


@pytest.mark.filterwarnings("ignore:quantization leaves output:lowerkit.LowerkitWarning")
def test_no_op_is_blamed_for_what_int8_does_to_a_random_yolo():
    """So deep a random network makes noise of any rounding. The tests of tasks measure a trained one."""
    model = Fn(lambda m, x: m.yolo(x)[0], yolo=make_yolo("yolo11n")).eval()
    program = lowerkit.lower(model, draw_image(), quantize="int8", calibration=[draw_image() for _ in range(8)])
    report = program.report.to_dict()
    assert not report["verification"]["demoted"]
    assert len(report["partitions"]) == 1


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_traced_yolo():
    model = Fn(lambda m, x: m.yolo(x)[0], yolo=make_yolo("yolov8n")).eval()
    assert_lowers(torch.jit.trace(model, draw_image(), check_trace=False), one_image())


def make_unet(library):
    return library.Unet("mobilenet_v2", encoder_weights=None, classes=2)


def make_lora(library):
    base = timm.create_model("vit_tiny_patch16_224", img_size=96, depth=2)
    return library.get_peft_model(base, library.LoraConfig(target_modules=["qkv"], init_lora_weights=False))


def make_lightning_module(library):
    class Classifier(library.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torchvision.models.squeezenet1_1()

        def forward(self, x):
            return self.net(x)

    return Classifier()


OTHERS = {
    "segmentation_models_pytorch": make_unet,
    "peft": make_lora,
    "lightning": make_lightning_module,
    "diffusers": lambda library: Fn(lambda m, x: m.vae(x).sample, vae=library.AutoencoderKL(block_out_channels=(32,))),
    "kornia": lambda library: Fn(partial(library.filters.gaussian_blur2d, kernel_size=5, sigma=(1.5, 1.5))),
}


@pytest.mark.parametrize("library", OTHERS)
def test_a_model_of_another_library(library):
    model = OTHERS[library](pytest.importorskip(library))
    side = 32 if library == "diffusers" else 96
    assert_lowers(settle(model, draw_image(side)), one_image(side), share=0.9)
