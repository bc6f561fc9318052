"""lowerkit's own tasks. Each has a package of its name beside this file, with its recipe and its pipeline."""

from lowerkit.runtime.extensions import hookimpl
from lowerkit.tasks.hookspecs import Medium, TaskSpec


@hookimpl
def lowerkit_tasks() -> list[TaskSpec]:
    """Of the recipes that fit a checkpoint equally well, the first in this list is used."""
    recognizers = ["whisper_recipe:WhisperRecognition", "ctc_recipe:CtcRecognition"]
    text_classifiers = ["recipe:TextClassification", "recipe:CrossEncoding"]
    return [
        _in_its_package("speech-recognition", "audio", recognizers, "make_transcriber"),
        _in_its_package("audio-classification", "audio", ["recipe:AudioClassification"], "AudioClassifier"),
        _in_its_package("image-classification", "image", ["recipe:ImageClassification"], "ImageClassifier"),
        _in_its_package("object-detection", "image", ["recipe:ObjectDetection"], "Detector"),
        _in_its_package("image-segmentation", "image", ["recipe:ImageSegmentation"], "Segmenter"),
        _in_its_package("text2text-generation", "text", ["recipe:TextToText"], "TextToTextGenerator"),
        _in_its_package("text-generation", "text", ["recipe:TextGeneration"], "TextGenerator"),
        _in_its_package("token-classification", "text", ["recipe:TokenClassification"], "Tagger"),
        _in_its_package("text-classification", "text", text_classifiers, "TextClassifier", takes_pairs=True),
        _in_its_package("embedding", "text", ["recipe:Embedding"], "Embedder"),
    ]


def _in_its_package(name: str, medium: Medium, recipes: list[str], handler: str, takes_pairs: bool = False) -> TaskSpec:
    package = f"lowerkit.tasks.{name.replace('-', '_')}"
    return TaskSpec(name, medium, [f"{package}.{one}" for one in recipes], f"{package}.pipeline:{handler}", takes_pairs)
