"""Object detection, with the boxes in the pixels of the image that was given."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lowerkit.tasks.checkpoint import Checkpoint, import_transformers
from lowerkit.tasks.huggingface import labels
from lowerkit.tasks.huggingface.inputs.image_input import ProcessorInput
from lowerkit.tasks.media.images import read_image
from lowerkit.tasks.networks import ImageModel, Network, NetworkRecipe
from lowerkit.tasks.object_detection.run import DetectionRun
from lowerkit.tasks.preparation.geometry import Framing, for_each_edge
from lowerkit.tasks.preparation.image_input import BOUND
from lowerkit.tasks.recipe import Difference, Limits

# This number of the library's best detections must be among the program's.
_DETECTIONS_COMPARED = 10


class ObjectDetection(NetworkRecipe):
    """`forward` returns every candidate: `scores` of [boxes, labels], and `boxes` of [boxes, 4] or [boxes, labels, 4].

    The threshold is given with each call, so the pipeline and `run` choose among them. The network predicts the
    `boxes`, `scores` and `labels` that its library keeps at the lowest threshold.
    """

    name, limits = "object-detection", ("max_side", "camera")
    run_method = DetectionRun
    heads = "MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES"
    measure = "largest difference of a score or an edge"

    @staticmethod
    def read_checkpoint(checkpoint: Checkpoint, limits: Limits) -> Network:
        model = checkpoint.load_model(import_transformers().AutoModelForObjectDetection)
        image_input = ProcessorInput(checkpoint, limits)
        if not image_input.preprocess.resize.geometry.fixed_size:
            # Its sizes are then known only when the program runs, and transformers' other attention branches on them.
            model.set_attn_implementation("eager")

        def predict(image: Any, pixels: Tensor | None) -> Any:
            outputs, sizes = model(**image_input.process(image, pixels), return_dict=True), [image.size[::-1]]
            return image_input.processor.post_process_object_detection(outputs, threshold=-1, target_sizes=sizes)[0]

        outputs = model(**image_input.process(read_image(next(iter(image_input.samples.values())))), return_dict=True)
        function = "softmax" if outputs.logits.shape[-1] > model.config.num_labels else "sigmoid"
        # A processor keeps only its best detections, and has their number in its code.
        [everything] = image_input.processor.post_process_object_detection(outputs, threshold=-1)
        settings = {"scores": function, "max_detections": len(everything["scores"])}
        names, decode = labels.list_labels(model.config), partial(_decode_detr, function)
        return Network(
            checkpoint.public_name, model, names, image_input, settings, "transformers", predict, _call, decode
        )

    def make_module(self) -> nn.Module:
        return ImageModel(self.network, gives_logits=False)

    def compare(self, handler: Any, given: Any) -> Difference:
        image, network = self.network.input.read(given), self.network
        scores, boxes = handler.score_boxes(image)
        compare = partial(_compare_boxes, scores, handler.clip_boxes(boxes, image), image.size)
        return network.input.compare(image, lambda pixels: compare(network.predict(image, pixels)))


def _compare_boxes(scores: Tensor, boxes: Tensor, size: tuple[int, int], found: Mapping[str, Tensor]) -> Difference:
    """Find the nearest of the program's boxes to each of the best, since a near tie may put them in any order."""
    best = found["scores"].argsort(descending=True)[:_DETECTIONS_COMPARED]
    if not len(best):
        return Difference(0, BOUND)
    if not len(scores):
        return Difference(float(found["scores"].max()), BOUND, "no object", f"{len(found['scores'])}")
    numbers = found["labels"][best].long()
    by_score = (scores[:, numbers] - found["scores"][best]).abs()
    candidates = boxes[:, numbers] if boxes.dim() == 3 else boxes[:, None]
    by_box = ((candidates - found["boxes"][best]).abs() / torch.tensor(size).repeat(2)).amax(-1)
    # Nor may the program be surer of anything than the library is of its best.
    excess = scores.max() - found["scores"].max()
    return Difference(float(by_score.maximum(by_box).amin(0).max().maximum(excess)), BOUND)


def _call(model: nn.Module, pixels: Tensor, _framing: Framing) -> tuple[Tensor, Tensor]:
    outputs = model(pixel_values=pixels, return_dict=True)
    return outputs.logits[0], outputs.pred_boxes[0]


def _decode_detr(function: str, outputs: tuple[Tensor, Tensor], framing: Framing) -> dict[str, Tensor]:
    """DETR and its kin give a box by its centre and its size, as shares of the image."""
    logits, boxes = outputs
    # The last class of a softmax means that there is no object.
    scores = logits.softmax(-1)[:, :-1] if function == "softmax" else logits.sigmoid()
    return {"scores": scores, "boxes": find_corners(boxes) * for_each_edge(framing.sides)}


def find_corners(boxes: Tensor) -> Tensor:
    """Return xmin, ymin, xmax and ymax for boxes that are given by their centre and their size."""
    centers, halves = boxes[:, :2], boxes[:, 2:] / 2
    return torch.cat([centers - halves, centers + halves], dim=1)
