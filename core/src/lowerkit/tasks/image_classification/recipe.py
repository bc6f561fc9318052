"""Image classification, from the pixels of an image of any size."""

from typing import Any

from torch import Tensor, nn

from lowerkit.protocols import QuantizationHints
from lowerkit.tasks.checkpoint import Checkpoint, import_transformers
from lowerkit.tasks.huggingface import labels
from lowerkit.tasks.huggingface.inputs.image_input import BOUND, ImageInput
from lowerkit.tasks.image_classification.run import ImageClassificationRun
from lowerkit.tasks.recipe import Difference, Fit, Limits, Recipe
from lowerkit.tasks.stored import StoredTask


class _Classifier(nn.Module):
    def __init__(self, preprocess: nn.Module, model: Any) -> None:
        super().__init__()
        self.preprocess, self.model = preprocess, model

    def quantization_hints(self) -> QuantizationHints:
        return QuantizationHints(labels.name_logits(self.model.config))

    def forward(self, image: Tensor) -> Tensor:
        return self.model(pixel_values=self.preprocess(image), return_dict=True).logits


class ImageClassification(Recipe):
    name, limits = "image-classification", ("max_side",)
    run_method = ImageClassificationRun
    heads = "MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES"
    measure, lossy_bound = labels.SCORE_MEASURE, labels.LOSSY_SCORE_BOUND

    @classmethod
    def fit(cls, checkpoint: Checkpoint) -> Fit:
        config = checkpoint.config
        if not checkpoint.architecture and config.model_type == "timm_wrapper" and config.num_labels:
            return Fit.LIKELY  # timm saves no class of transformers'.
        return super().fit(checkpoint)

    def __init__(self, checkpoint: Checkpoint, limits: Limits) -> None:
        hf = import_transformers()
        model = checkpoint.load_model(hf.AutoModelForImageClassification)
        self._image = image = ImageInput(checkpoint, limits)
        self._reference = hf.ImageClassificationPipeline(model=model, image_processor=image.processor, device="cpu")
        settings = {"max_side": image.max_side, "scores": labels.choose_score_function(model.config)}
        files = labels.store_labels(labels.list_labels(model.config))
        self.stored = StoredTask(self.name, checkpoint.public_name, settings, files)
        self.methods = {"forward": image.make_method(_Classifier(image.preprocess, model))}
        self.samples, self.in_float = image.samples, [image.preprocess]

    def compare(self, handler: Any, given: Any) -> Difference:
        got = handler.run(given, top_k=None)

        def compare_on(inputs: Any) -> Difference:
            outputs = self._reference.model(**inputs, return_dict=True)
            return labels.compare_findings(got, self._reference.postprocess(outputs, top_k=len(got)), BOUND)

        return self._image.compare(given, compare_on)
