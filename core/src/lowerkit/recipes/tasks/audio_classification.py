"""Audio classification, from a waveform."""

from typing import Any

from lowerkit.pte.stored_task import StoredTask
from lowerkit.recipes.checkpoint import Checkpoint, import_transformers
from lowerkit.recipes.tasks import labels
from lowerkit.recipes.tasks.audio_input import AudioInput, AudioModel
from lowerkit.recipes.tasks.limits import Limits
from lowerkit.task import Difference, Task


class AudioClassification(Task):
    name, limits = "audio-classification", ("max_seconds",)
    measure, lossy_bound = labels.SCORE_MEASURE, labels.LOSSY_SCORE_BOUND

    def __init__(self, checkpoint: Checkpoint, limits: Limits) -> None:
        self._model = model = checkpoint.load_model(import_transformers().AutoModelForAudioClassification)
        self._audio = audio = AudioInput(checkpoint, limits)
        settings = {**audio.settings, "scores": labels.choose_score_function(model.config)}
        files = labels.store_labels(labels.list_labels(model.config))
        self.stored = StoredTask(self.name, checkpoint.public_name, settings, files)
        self.methods = {"forward": audio.make_method(AudioModel(audio.preprocess, model))}
        self.samples, self.in_float = audio.samples, [audio.preprocess]

    def compare(self, handler: Any, given: Any) -> Difference:
        window, logits = self._audio.ask(self._model, given)
        return labels.compare_with_logits(handler.score(window), logits, self.stored, bound=1e-3)
