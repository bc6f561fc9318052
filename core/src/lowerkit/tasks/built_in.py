"""lowerkit's own tasks. Each has a package of its name beside this file, with its recipe and its pipeline."""

from lowerkit.runtime.extensions import hookimpl
from lowerkit.tasks.hookspecs import MeasureName, Medium, TaskSpec


@hookimpl
def lowerkit_tasks() -> list[TaskSpec]:
    """Of the recipes that fit a checkpoint equally well, the first in this list is used."""
    recognizers = [
        "moonshine_recipe:MoonshineRecognition",
        "whisper_recipe:WhisperRecognition",
        "ctc_recipe:CtcRecognition",
    ]
    text_classifiers = ["recipe:TextClassification", "recipe:CrossEncoding"]
    return [
        _in_its_package("speech-recognition", "audio", recognizers, "make_transcriber", "WER"),
        _in_its_package("audio-classification", "audio", ["recipe:AudioClassification"], "AudioClassifier", "top-1"),
        _in_its_package("image-classification", "image", ["recipe:ImageClassification"], "ImageClassifier", "top-1"),
        _in_its_package("object-detection", "image", ["recipe:ObjectDetection"], "Detector", "mAP"),
        _in_its_package("image-segmentation", "image", ["recipe:ImageSegmentation"], "Segmenter", "mIoU"),
        _in_its_package("depth-estimation", "image", ["recipe:DepthEstimation"], "DepthEstimator"),
        _in_its_package("image-to-text", "image", ["recipe:ImageToText"], "ImageReader"),
        _in_its_package("image-text-to-text", "image", ["recipe:ImageTextToText"], "PhotoChat"),
        _in_its_package("zero-shot-image-classification", "image", ["recipe:ImageMatching"], "ImageMatcher"),
        _in_its_package("image-feature-extraction", "image", ["recipe:ImageEmbedding"], "ImageEmbedder"),
        _in_its_package("text-to-speech", "text", ["recipe:TextToSpeech"], "Speaker"),
        _in_its_package("text2text-generation", "text", ["recipe:TextToText"], "TextToTextGenerator"),
        _in_its_package("text-generation", "text", ["recipe:TextGeneration"], "TextGenerator", "perplexity"),
        _in_its_package("token-classification", "text", ["recipe:TokenClassification"], "Tagger"),
        _in_its_package("text-classification", "text", text_classifiers, "TextClassifier", "top-1", takes_pairs=True),
        _in_its_package("zero-shot-classification", "text", ["recipe:ZeroShotClassification"], "ZeroShotClassifier"),
        _in_its_package("question-answering", "text", ["recipe:QuestionAnswering"], "Answerer", takes_pairs=True),
        _in_its_package("embedding", "text", ["recipe:Embedding"], "Embedder"),
    ]


def _in_its_package(
    name: str,
    medium: Medium,
    recipes: list[str],
    handler: str,
    measure: MeasureName | None = None,
    takes_pairs: bool = False,
) -> TaskSpec:
    package = f"lowerkit.tasks.{name.replace('-', '_')}"
    places = [f"{package}.{one}" for one in recipes]
    return TaskSpec(name, medium, places, f"{package}.pipeline:{handler}", takes_pairs, measure)
