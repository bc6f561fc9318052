"""lowerkit's own tasks. Each has a package beside this file, with its recipe and its pipeline."""

from lowerkit.runtime.extensions import hookimpl
from lowerkit.tasks.hookspecs import TaskSpec


@hookimpl
def lowerkit_tasks() -> list[TaskSpec]:
    """Of the recipes that fit a checkpoint equally well, the first in this list is used."""
    return [
        TaskSpec(
            "speech-recognition",
            "audio",
            [
                "lowerkit.tasks.speech_recognition.whisper_recipe:WhisperRecognition",
                "lowerkit.tasks.speech_recognition.ctc_recipe:CtcRecognition",
            ],
            "lowerkit.tasks.speech_recognition.pipeline:make_transcriber",
        ),
        TaskSpec(
            "audio-classification",
            "audio",
            ["lowerkit.tasks.audio_classification.recipe:AudioClassification"],
            "lowerkit.tasks.audio_classification.pipeline:AudioClassifier",
        ),
        TaskSpec(
            "image-classification",
            "image",
            ["lowerkit.tasks.image_classification.recipe:ImageClassification"],
            "lowerkit.tasks.image_classification.pipeline:ImageClassifier",
        ),
        TaskSpec(
            "object-detection",
            "image",
            ["lowerkit.tasks.object_detection.recipe:ObjectDetection"],
            "lowerkit.tasks.object_detection.pipeline:Detector",
        ),
        TaskSpec(
            "text2text-generation",
            "text",
            ["lowerkit.tasks.text_to_text.recipe:TextToText"],
            "lowerkit.tasks.text_to_text.pipeline:TextToTextGenerator",
        ),
        TaskSpec(
            "text-generation",
            "text",
            ["lowerkit.tasks.text_generation.recipe:TextGeneration"],
            "lowerkit.tasks.text_generation.pipeline:TextGenerator",
        ),
        TaskSpec(
            "token-classification",
            "text",
            ["lowerkit.tasks.token_classification.recipe:TokenClassification"],
            "lowerkit.tasks.token_classification.pipeline:Tagger",
        ),
        TaskSpec(
            "text-classification",
            "text",
            [
                "lowerkit.tasks.text_classification.recipe:TextClassification",
                "lowerkit.tasks.text_classification.recipe:CrossEncoding",
            ],
            "lowerkit.tasks.text_classification.pipeline:TextClassifier",
            takes_pairs=True,
        ),
        TaskSpec(
            "embedding",
            "text",
            ["lowerkit.tasks.embedding.recipe:Embedding"],
            "lowerkit.tasks.embedding.pipeline:Embedder",
        ),
    ]
