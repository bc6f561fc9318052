"""Semantic segmentation, with a label for each pixel of the image that was given."""

from typing import Any

import torch
from torch import Tensor, nn

from lowerkit.tasks.checkpoint import Checkpoint, import_transformers
from lowerkit.tasks.huggingface import labels
from lowerkit.tasks.huggingface.inputs.image_input import ProcessorInput
from lowerkit.tasks.image_segmentation.run import SegmentationRun
from lowerkit.tasks.networks import ImageModel, Network, NetworkRecipe
from lowerkit.tasks.preparation.geometry import Framing, Geometry, read_sizes
from lowerkit.tasks.preparation.image_input import BOUND
from lowerkit.tasks.recipe import Difference, Limits


class ImageSegmentation(NetworkRecipe):
    """`forward` returns logits of [rows, columns, labels], on a grid of the model's own that spans the image.

    The pipeline and `run` interpolate them, since memory could not be planned for each label at each pixel of a photo.
    The network predicts the labels' numbers, as [height, width].
    """

    name, limits = "image-segmentation", ("max_side", "camera")
    run_method = SegmentationRun
    heads = "MODEL_FOR_SEMANTIC_SEGMENTATION_MAPPING_NAMES"
    measure = "share of pixels with another label"

    @staticmethod
    def read_checkpoint(checkpoint: Checkpoint, limits: Limits) -> Network:
        model = checkpoint.load_model(import_transformers().AutoModelForSemanticSegmentation)
        image_input, names = ProcessorInput(checkpoint, limits), labels.list_labels(model.config)

        def predict(image: Any, pixels: Tensor | None) -> Tensor:
            outputs, sizes = model(**image_input.process(image, pixels), return_dict=True), [image.size[::-1]]
            return image_input.processor.post_process_semantic_segmentation(outputs, target_sizes=sizes)[0]

        def call(model: nn.Module, pixels: Tensor, _framing: Framing) -> Tensor:
            return model(pixel_values=pixels, return_dict=True).logits[0].permute(1, 2, 0)

        return Network(checkpoint.public_name, model, names, image_input, {}, "transformers", predict, call)

    def make_module(self) -> nn.Module:
        return ImageModel(self.network, gives_logits=True)

    def compare(self, handler: Any, given: Any) -> Difference:
        image, network = self.network.input.read(given), self.network
        got = handler.label_pixels(image)

        def compare_on(pixels: Tensor | None) -> Difference:
            return Difference(float((got != network.predict(image, pixels)).double().mean()), BOUND)

        return network.input.compare(image, compare_on)


def decode_logits(geometry: Geometry, logits: Tensor, framing: Framing, threshold: float = 0) -> Tensor:
    """Return the result of `forward` for logits of [1, labels, rows, columns] that span the model's input.

    A single channel stands for two labels, of which a pixel has the second if it is above the threshold.
    """
    if geometry.window or geometry.stride > 1:  # The padding is cut off, at the resolution of the input.
        logits = nn.functional.interpolate(logits, geometry.read_window(framing), mode="bilinear")
        for axis, size in enumerate(read_sizes(framing.resized, geometry.scaling.largest)):
            logits = logits.index_select(2 + axis, torch.arange(size) - framing.starts[axis].long())
    if logits.shape[1] == 1:
        logits = torch.cat([torch.full_like(logits, threshold), logits], dim=1)
    return logits[0].permute(1, 2, 0)
