"""Depth estimation, with a value for each pixel of the image that was given."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from lowerkit.tasks.checkpoint import Checkpoint, import_transformers
from lowerkit.tasks.depth_estimation.run import DepthRun
from lowerkit.tasks.huggingface.inputs.image_input import ProcessorInput
from lowerkit.tasks.labels import DISTANCE_MEASURE, compare_vectors
from lowerkit.tasks.networks import ImageModel, Network, NetworkRecipe
from lowerkit.tasks.preparation.geometry import Framing, read_sizes
from lowerkit.tasks.preparation.image_input import BOUND
from lowerkit.tasks.recipe import Difference, Limits


class DepthEstimation(NetworkRecipe):
    """`forward` returns the map as [height, width] of the upright photo. The network predicts the same."""

    name, limits = "depth-estimation", ("max_side", "camera")
    run_method = DepthRun
    heads = "MODEL_FOR_DEPTH_ESTIMATION_MAPPING_NAMES"
    measure = f"{DISTANCE_MEASURE} of the map"

    @staticmethod
    def read_checkpoint(checkpoint: Checkpoint, limits: Limits) -> Network:
        hf = import_transformers()
        model, image_input = checkpoint.load_model(hf.AutoModelForDepthEstimation), ProcessorInput(checkpoint, limits)
        for module in model.modules():
            if hasattr(module, "interpolate_pos_encoding"):
                module.interpolate_pos_encoding = partial(_always_interpolate, module.interpolate_pos_encoding)

        def predict(image: Any, pixels: Tensor | None) -> Tensor:
            outputs, sizes = model(**image_input.process(image, pixels), return_dict=True), [image.size[::-1]]
            [result] = image_input.processor.post_process_depth_estimation(outputs, sizes)
            return result["predicted_depth"].reshape(sizes[0])

        def call(model: nn.Module, pixels: Tensor, _framing: Framing) -> Tensor:
            return model(pixel_values=pixels, return_dict=True).predicted_depth

        def decode(depths: Tensor, framing: Framing) -> Tensor:
            sides = read_sizes(framing.sides, [image_input.max_side] * 2)
            return nn.functional.interpolate(depths[None], sides, mode="bicubic")[0, 0]

        return Network(checkpoint.public_name, model, [], image_input, {}, "transformers", predict, call, decode)

    def make_module(self) -> nn.Module:
        return ImageModel(self.network, gives_logits=False)

    def compare(self, handler: Any, given: Any) -> Difference:
        image, network = self.network.input.read(given), self.network
        got = handler.run(image)["predicted_depth"]
        return network.input.compare(image, lambda pixels: compare_vectors(got, network.predict(image, pixels), BOUND))


def _always_interpolate(interpolate: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """A ViT skips the interpolation of its positions at the size that it was trained on, unless TorchScript traces it.

    The result is the same either way, and export cannot follow that branch.
    """
    with patch.object(torch.jit, "is_tracing", lambda: True) if torch.compiler.is_exporting() else nullcontext():
        return interpolate(*args, **kwargs)
