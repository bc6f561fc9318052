"""Helpers for the tests of `as_task`."""

import numpy as np
import torch

from lowerkit.tasks.handler import make_handler


def in_pytorch(task):
    """Return the task's handler on its PyTorch module, which spares a lowering."""
    return make_handler(task.stored, {"forward": task.methods["forward"].module})


def settle(model, images):
    """Scale the batch norms of a fresh model to these inputs. Otherwise all images would give one result.

    No mean is taken off, since a deep random model would then make much of a pixel that is rounded otherwise.
    """

    def measure(norm, inputs):
        squares = inputs[0].square().mean((0, 2, 3))
        norm.running_var.copy_(squares + squares.mean())

    hooks = [one.register_forward_pre_hook(measure) for one in model.modules() if isinstance(one, torch.nn.BatchNorm2d)]
    model.eval().requires_grad_(False)(images)
    for hook in hooks:
        hook.remove()
    return model


def as_floats(image):
    return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255
