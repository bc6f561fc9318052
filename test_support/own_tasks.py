"""Helpers for the tests of `as_task`."""

import numpy as np
import torch

from lowerkit.tasks.handler import make_handler


def in_pytorch(task):
    """Return the task's handler on its PyTorch module, which spares a lowering."""
    return make_handler(task.stored, {"forward": task.methods["forward"].module})


def settle(model, images):
    """Give the batch norms of a fresh model the statistics of these inputs. Otherwise all would give one result."""
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        model.train()(images)
    return model.eval().requires_grad_(False)


def as_floats(image):
    return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255
