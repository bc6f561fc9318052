"""`pretrained`: from a name on the hub to a task that `lower` takes."""

from typing import Any

import torch

from lowerkit import files
from lowerkit.errors import LowerkitError, blamed_on, one_of
from lowerkit.logs import quiet
from lowerkit.tasks.audio_classification.recipe import AudioClassification
from lowerkit.tasks.embedding.recipe import Embedding
from lowerkit.tasks.huggingface.checkpoint import Checkpoint, import_transformers
from lowerkit.tasks.huggingface.sentences.sentence_transformers import CROSS_ENCODER, find_kind
from lowerkit.tasks.image_classification.recipe import ImageClassification
from lowerkit.tasks.limits import Limits
from lowerkit.tasks.object_detection.recipe import ObjectDetection
from lowerkit.tasks.recipe import Task
from lowerkit.tasks.speech_recognition.ctc import CtcRecognition
from lowerkit.tasks.speech_recognition.whisper import WhisperRecognition
from lowerkit.tasks.text_classification.recipe import CrossEncoding, TextClassification
from lowerkit.tasks.text_generation.recipe import TextGeneration
from lowerkit.tasks.text_to_text.recipe import TextToText
from lowerkit.tasks.token_classification.recipe import TokenClassification
from lowerkit.upstream.random_numbers import random_state_kept

# Each task with the table in which transformers lists the classes that have its head. The first that fits counts.
_BY_HEAD: list[tuple[Any, str]] = [
    (WhisperRecognition, "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES"),
    (CtcRecognition, "MODEL_FOR_CTC_MAPPING_NAMES"),
    (AudioClassification, "MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING_NAMES"),
    (ImageClassification, "MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES"),
    (ObjectDetection, "MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES"),
    (TextToText, "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES"),
    (TextGeneration, "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES"),
    (TokenClassification, "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES"),
    (TextClassification, "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES"),
]
TASK_NAMES = sorted({Embedding.name, *(task.name for task, _ in _BY_HEAD)})


def pretrained(
    name: files.AnyPath,
    task: str = "auto",
    *,
    max_length: int | None = None,
    max_side: int | None = None,
    max_seconds: float | None = None,
) -> Task:
    """Load a Hugging Face checkpoint for `lower`, which then makes a file that `pipeline` runs by itself.

    Args:
        name: Its name on the hub, or its folder.
        task: One of those in docs/tasks.md. "auto" takes the one that the checkpoint's head is for.
        max_length: The most tokens of a text, and of a cache. By default it is the model's own limit, up to 512 for
            a text and 1,024 for a language model's cache. That of sentence-transformers is followed up to 4,096.
        max_side: The most pixels along either side of an image. The default is 2,048.
        max_seconds: The longest clip in one call, for a model that has no window of its own. The default is 30.

    Raises:
        LowerkitError: If the checkpoint cannot be loaded, or does not fit the task.
    """
    chosen, limits = one_of("task", task, ["auto", *TASK_NAMES]), Limits(max_length, max_side, max_seconds)
    with quiet(), random_state_kept(), torch.inference_mode(False), torch.no_grad():
        checkpoint = Checkpoint(name)
        task_class = _guess_task(checkpoint) if chosen == "auto" else _find_task(checkpoint, chosen)
        limits.refuse_others(task_class.limits, task_class.name)
        with blamed_on(f"{checkpoint.name}, as a model for {task_class.name},"):
            made: Task = task_class(checkpoint, limits)
        made.folder = checkpoint.folder
    return made


def _guess_task(checkpoint: Checkpoint) -> Any:
    config, architecture = checkpoint.config, checkpoint.architecture
    if kind := find_kind(checkpoint):
        return CrossEncoding if kind == CROSS_ENCODER else Embedding
    for task, table in _BY_HEAD:
        heads = _list_heads(table, config.model_type)
        if architecture and architecture.__name__ in heads:
            return task
    if not architecture:  # It was saved by timm, or with a class that transformers has since renamed.
        if config.model_type == "timm_wrapper" and config.num_labels:
            return ImageClassification
        if config.is_encoder_decoder and _list_heads(dict(_BY_HEAD)[TextToText], config.model_type):
            return TextToText
    elif architecture.main_input_name == "input_ids":
        has_no_head = architecture.__name__ in _list_heads("MODEL_MAPPING_NAMES", config.model_type)
        if has_no_head:
            return Embedding
    saved_as = f"is a {config.architectures[0]}" if config.architectures else "does not say what it is for"
    raise LowerkitError(
        f"{checkpoint.name} {saved_as}, for which lowerkit has no task. Name one that fits it, or lower the bare "
        f"model. The tasks: {', '.join(TASK_NAMES)}"
    )


def _find_task(checkpoint: Checkpoint, name: str) -> Any:
    if name == Embedding.name:
        return Embedding
    if name == CrossEncoding.name and find_kind(checkpoint) == CROSS_ENCODER:
        return CrossEncoding
    for task, table in _BY_HEAD:
        if task.name == name and _list_heads(table, checkpoint.config.model_type):
            return task
    raise LowerkitError(f"{checkpoint.name} is a {checkpoint.config.model_type} model, which cannot do {name}")


def _list_heads(table: str, model_type: str) -> list[str]:
    heads = getattr(import_transformers().models.auto.modeling_auto, table).get(model_type, ())
    return [heads] if isinstance(heads, str) else list(heads)
