"""Object detection by DETR and its kin, with the boxes in the pixels of the image that was given."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lowerkit.tasks.checkpoint import Checkpoint, import_transformers
from lowerkit.tasks.huggingface import labels
from lowerkit.tasks.huggingface.inputs.image_input import BOUND, ImageInput
from lowerkit.tasks.huggingface.inputs.resizing import measure_sides
from lowerkit.tasks.media.images import read_image
from lowerkit.tasks.object_detection.run import DetectionRun
from lowerkit.tasks.recipe import Difference, Limits, Recipe
from lowerkit.tasks.stored import StoredTask

# This number of transformers' best detections must be among the program's.
_DETECTIONS_COMPARED = 10


class _Postprocess(nn.Module):
    def __init__(self, function: str) -> None:
        super().__init__()
        self._function = function

    def forward(self, logits: Tensor, boxes: Tensor, image: Tensor) -> dict[str, Tensor]:
        """A model gives a box by its centre and its size, as shares of the image."""
        # The last class of a softmax means that there is no object.
        scores = logits.softmax(-1)[:, :-1] if self._function == "softmax" else logits.sigmoid()
        centers, halves, scale = boxes[:, :2], boxes[:, 2:] / 2, measure_sides(image).flip(0).float()
        return {"scores": scores, "boxes": torch.cat([(centers - halves) * scale, (centers + halves) * scale], dim=1)}


class _Detector(nn.Module):
    def __init__(self, preprocess: nn.Module, model: Any, postprocess: nn.Module) -> None:
        super().__init__()
        self.preprocess, self.model, self.postprocess = preprocess, model, postprocess

    def forward(self, image: Tensor) -> dict[str, Tensor]:
        outputs = self.model(pixel_values=self.preprocess(image), return_dict=True)
        return self.postprocess(outputs.logits[0], outputs.pred_boxes[0], image)


class ObjectDetection(Recipe):
    name, limits = "object-detection", ("max_side",)
    run_method = DetectionRun
    heads = "MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES"
    measure, lossy_bound = "largest difference of a score or an edge", labels.LOSSY_SCORE_BOUND

    def __init__(self, checkpoint: Checkpoint, limits: Limits) -> None:
        self._model = model = checkpoint.load_model(import_transformers().AutoModelForObjectDetection)
        self._image = image = ImageInput(checkpoint, limits)
        if image.preprocess.resize.geometry.longest_edge:
            # Its sizes are then known only when the program runs, and transformers' other attention branches on them.
            model.set_attn_implementation("eager")
        outputs = model(**image.process(next(iter(image.samples.values()))), return_dict=True)
        function = "softmax" if outputs.logits.shape[-1] > model.config.num_labels else "sigmoid"
        # A processor keeps only its best detections, and has their number in its code.
        [everything] = image.processor.post_process_object_detection(outputs, threshold=-1)
        settings = {"max_side": image.max_side, "scores": function, "max_detections": len(everything["scores"])}
        files = labels.store_labels(labels.list_labels(model.config))
        self.stored = StoredTask(self.name, checkpoint.public_name, settings, files)
        postprocess = _Postprocess(function)
        self.methods = {"forward": image.make_method(_Detector(image.preprocess, model, postprocess))}
        self.samples, self.in_float = image.samples, [image.preprocess, postprocess]

    def compare(self, handler: Any, given: Any) -> Difference:
        image = read_image(given)
        scores, boxes = handler.score_boxes(image)
        return self._image.compare(image, partial(self._compare_boxes, scores, boxes, image))

    def _compare_boxes(self, scores: Tensor, boxes: Tensor, image: Any, inputs: Any) -> Difference:
        """Find the nearest of the program's boxes to each of the best, since a near tie may put them in any order."""
        outputs, sizes = self._model(**inputs, return_dict=True), [(image.height, image.width)]
        [found] = self._image.processor.post_process_object_detection(outputs, threshold=-1, target_sizes=sizes)
        best = found["scores"].argsort(descending=True)[:_DETECTIONS_COMPARED]
        by_score = (scores[:, found["labels"][best]] - found["scores"][best]).abs()
        by_box = ((boxes[:, None] - found["boxes"][best]).abs() / torch.tensor(image.size).repeat(2)).amax(-1)
        return Difference(float(by_score.maximum(by_box).amin(0).max()), BOUND)
