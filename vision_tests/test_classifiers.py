"""Classifiers of torchvision and timm, as bare models."""

import pytest
import timm
import torch
import torchvision

import lowerkit

MODELS = {
    "torchvision": lambda: torchvision.models.squeezenet1_1(num_classes=5),
    "timm": lambda: timm.create_model("test_resnet", num_classes=5),
}


@pytest.mark.parametrize("library", MODELS)
def test_a_classifier_runs_in_the_delegate(library):
    model, image = MODELS[library]().eval(), torch.rand(1, 3, 64, 64)
    program = lowerkit.lower(model, torch.rand_like(image), verify=False)
    assert program.report.to_dict()["delegated_share"] > 0.99
    torch.testing.assert_close(program(image), model(image), rtol=1e-4, atol=1e-4)
