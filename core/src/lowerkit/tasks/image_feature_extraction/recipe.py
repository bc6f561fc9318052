"""Image embedding, by a model without a head such as DINOv2."""

from typing import Any

from torch import Tensor, nn

from lowerkit.errors import LowerkitError
from lowerkit.tasks.checkpoint import Checkpoint, import_transformers
from lowerkit.tasks.huggingface.inputs.image_input import ProcessorInput
from lowerkit.tasks.image_feature_extraction.run import ImageEmbeddingRun
from lowerkit.tasks.labels import DISTANCE_MEASURE, compare_vectors
from lowerkit.tasks.networks import ImageModel, Network, NetworkRecipe
from lowerkit.tasks.preparation.image_input import BOUND
from lowerkit.tasks.recipe import Difference, Fit, Limits


class ImageEmbedding(NetworkRecipe):
    """`forward` returns the model's pooled result, as [1, width]. The network predicts the same."""

    name, limits = "image-feature-extraction", ("max_side", "camera")
    run_method = ImageEmbeddingRun
    heads = "MODEL_FOR_IMAGE_MAPPING_NAMES"
    measure = DISTANCE_MEASURE

    @classmethod
    def fit(cls, checkpoint: Checkpoint) -> Fit:
        return Fit.HEAD if _has_projection(checkpoint) else min(super().fit(checkpoint), Fit.LIKELY)

    @staticmethod
    def read_checkpoint(checkpoint: Checkpoint, limits: Limits) -> Network:
        model_class, output = import_transformers().AutoModel, "pooler_output"
        if _has_projection(checkpoint):
            model_class, output = checkpoint.architecture, "image_embeds"
        model, image_input = checkpoint.load_model(model_class), ProcessorInput(checkpoint, limits)

        def call(model: nn.Module, pixels: Tensor, _framing: Any) -> Tensor:
            if (pooled := model(pixel_values=pixels, return_dict=True).get(output)) is None:
                raise LowerkitError(f"{checkpoint.name} does not pool an image to one vector. Lower the bare model")
            return pooled.flatten(1)

        def predict(image: Any, pixels: Tensor | None) -> Tensor:
            return model(**image_input.process(image, pixels), return_dict=True)[output].flatten(1)

        return Network(checkpoint.public_name, model, [], image_input, {}, "transformers", predict, call)

    def make_module(self) -> nn.Module:
        return ImageModel(self.network, gives_logits=False)

    def compare(self, handler: Any, given: Any) -> Difference:
        image, network = self.network.input.read(given), self.network
        got = handler.run(image)
        return network.input.compare(image, lambda pixels: compare_vectors(got, network.predict(image, pixels), BOUND))


def _has_projection(checkpoint: Checkpoint) -> bool:
    """Return whether it is CLIP's half for images, with the layer that maps its result into the space of the texts."""
    return getattr(checkpoint.architecture, "__name__", "").endswith("VisionModelWithProjection")
