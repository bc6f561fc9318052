"""Zero-shot labels for images, and embeddings of images and texts in one space, by CLIP or SigLIP."""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lowerkit.errors import LowerkitError
from lowerkit.settings import AUTO, Method, Quantize
from lowerkit.tasks.checkpoint import Checkpoint, import_transformers
from lowerkit.tasks.huggingface import samples
from lowerkit.tasks.huggingface.inputs.image_input import ProcessorInput
from lowerkit.tasks.huggingface.inputs.text_input import TextInput, TextModel, store_tokenizer
from lowerkit.tasks.labels import DISTANCE_MEASURE, LOSSY_SCORE_BOUND, compare_vectors
from lowerkit.tasks.media.text import pad_to_listed_length
from lowerkit.tasks.networks import ImageModel, Network
from lowerkit.tasks.preparation.image_input import BOUND
from lowerkit.tasks.recipe import Difference, Limits, Recipe
from lowerkit.tasks.stored import StoredTask
from lowerkit.tasks.zero_shot_image_classification.run import ImageMatchingRun


class _TextEncoder(TextModel):
    def __init__(self, model: Any) -> None:
        super().__init__(model, "")
        self.normalize = _Normalize()

    def forward(self, input_ids: Tensor) -> Tensor:  # type: ignore[override]
        return self.normalize(self.model.get_text_features(input_ids=input_ids, return_dict=True).pooler_output)


class _Normalize(nn.Module):
    def forward(self, features: Tensor) -> Tensor:
        return features / features.norm(dim=-1, keepdim=True)


class ImageMatching(Recipe):
    """`forward` embeds an image, and `text_encoder` a text. Both give [1, width], with a length of 1."""

    name, limits = "zero-shot-image-classification", ("max_side", "camera")
    run_method = ImageMatchingRun
    heads = "MODEL_FOR_ZERO_SHOT_IMAGE_CLASSIFICATION_MAPPING_NAMES"
    measure, lossy_bound = f"{DISTANCE_MEASURE} of an embedding", LOSSY_SCORE_BOUND

    def __init__(self, checkpoint: Checkpoint, limits: Limits) -> None:
        self._model = model = checkpoint.load_model(import_transformers().AutoModelForZeroShotImageClassification)
        if not hasattr(model, "logit_scale"):
            raise LowerkitError(f"{checkpoint.name} does not score an image and a text by their cosine, as CLIP does")
        self._image, self._text = ProcessorInput(checkpoint, limits), TextInput(checkpoint, model.text_model, limits)
        self._text.names = ["input_ids"]
        # SigLIP was trained on texts that are padded to its limit, and reads the padding.
        self._is_padded = "siglip" in model.config.model_type
        text_method = self._text.make_method(encoder := _TextEncoder(model))
        settings = {
            **self._image.settings,
            **self._text.settings,
            "width": int(encoder(**text_method.inputs).shape[1]),
            "logit_scale": float(model.logit_scale.exp()),
            "logit_bias": float(getattr(model, "logit_bias", 0)),
            "scores": "sigmoid" if self._is_padded else "softmax",
        }
        if self._is_padded:
            settings["lengths"] = [self._text.max_length]
            text_method = Method(encoder, tuple(pad_to_listed_length(settings, [text_method.inputs["input_ids"]])))
        self.stored = StoredTask(self.name, checkpoint.public_name, settings, store_tokenizer(self._text.tokenizer))
        self.samples, self._text_method, self._normalize = self._image.samples, text_method, encoder.normalize
        self._make_methods(self._image)

    def _make_methods(self, image_input: Any) -> None:
        def call(model: Any, pixels: Tensor, _framing: Any) -> Tensor:
            return model.get_image_features(pixel_values=pixels, return_dict=True).pooler_output

        network = Network("", self._model, [], image_input, {}, self.reference, self._predict, call)
        module = ImageModel(replace(network, decode=lambda features, _: _Normalize()(features)), gives_logits=False)
        self.methods = {"forward": image_input.make_method(module), "text_encoder": self._text_method}
        self.in_float = [module.preprocess, module.postprocess, self._normalize]

    def without_sizes_from_data(self) -> "ImageMatching":
        twin = copy.copy(self)
        twin._make_methods(self._image.without_sizes_from_data())
        return twin

    def choose_quantize(self, method: str, settings: Quantize) -> Quantize | None:
        """Calibration has only images, so the text encoder stays in float under a mode that would need its ranges."""
        return None if method == "text_encoder" and (settings.static_mode or settings.mode == AUTO) else settings

    def compare(self, handler: Any, given: Any) -> Difference:
        """Compare the embeddings of the image and of some texts, and their logits as the model itself gives them."""
        image, settings = self._image.read(given), self.stored.settings
        got = [handler.run(image), *(handler.run({"text": text}) for text in samples.TEXTS.values())]

        def compare_on(pixels: Tensor | None) -> Difference:
            outputs = [self._predict(image, pixels, text) for text in samples.TEXTS.values()]
            wanted = [outputs[0].image_embeds, *(one.text_embeds for one in outputs)]
            cosine = (outputs[0].logits_per_image[0, 0] - settings["logit_bias"]) / settings["logit_scale"]
            off = Difference(float((torch.sum(got[0] * got[1]) - cosine).abs()), BOUND)
            distances = [compare_vectors(*pair, BOUND) for pair in zip(got, wanted, strict=True)]
            return max([*distances, off], key=lambda difference: difference.size)

        return self._image.compare(image, compare_on)

    def _predict(self, image: Any, pixels: Tensor | None, text: str) -> Any:
        cutting = {"truncation": True, "max_length": self._text.max_length}
        tokens = self._text.tokenizer([text], padding=self._is_padded and "max_length", return_tensors="pt", **cutting)
        return self._model(input_ids=tokens["input_ids"], **self._image.process(image, pixels), return_dict=True)
