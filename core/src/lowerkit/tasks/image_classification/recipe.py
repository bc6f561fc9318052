"""Image classification, from the pixels of an image of any size."""

from typing import Any

from torch import Tensor, nn

from lowerkit.tasks.checkpoint import Checkpoint, import_transformers
from lowerkit.tasks.huggingface import labels
from lowerkit.tasks.huggingface.inputs.image_input import ProcessorInput
from lowerkit.tasks.image_classification.run import ImageClassificationRun
from lowerkit.tasks.labels import SCORE_MEASURE, compare_findings
from lowerkit.tasks.networks import ImageModel, Network, NetworkRecipe
from lowerkit.tasks.preparation.image_input import BOUND
from lowerkit.tasks.recipe import Difference, Fit, Limits


class ImageClassification(NetworkRecipe):
    """`forward` returns logits of [1, labels]. The network predicts a {"label", "score"} for each label."""

    name, limits = "image-classification", ("max_side", "camera")
    run_method = ImageClassificationRun
    heads = "MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES"
    measure = SCORE_MEASURE

    @classmethod
    def fit(cls, checkpoint: Checkpoint) -> Fit:
        config = checkpoint.config
        if not checkpoint.architecture and config.model_type == "timm_wrapper" and config.num_labels:
            return Fit.LIKELY  # timm saves no class of transformers'.
        return super().fit(checkpoint)

    @staticmethod
    def read_checkpoint(checkpoint: Checkpoint, limits: Limits) -> Network:
        hf = import_transformers()
        model = checkpoint.load_model(hf.AutoModelForImageClassification)
        image_input, names = ProcessorInput(checkpoint, limits), labels.list_labels(model.config)
        pipeline = hf.ImageClassificationPipeline(model=model, image_processor=image_input.processor, device="cpu")

        def predict(image: Any, pixels: Tensor | None) -> Any:
            return pipeline.postprocess(model(**image_input.process(image, pixels), return_dict=True), top_k=len(names))

        def call(model: nn.Module, pixels: Tensor, _placement: Any) -> Tensor:
            return model(pixel_values=pixels, return_dict=True).logits

        settings = {"scores": labels.choose_score_function(model.config)}
        return Network(checkpoint.public_name, model, names, image_input, settings, "transformers", predict, call)

    def make_module(self) -> nn.Module:
        return ImageModel(self.network, gives_logits=self.stored.settings["scores"] == "softmax")

    def compare(self, handler: Any, given: Any) -> Difference:
        image, network = self.network.input.read(given), self.network
        got = handler.run(image, top_k=None)
        return network.input.compare(image, lambda pixels: compare_findings(got, network.predict(image, pixels), BOUND))
