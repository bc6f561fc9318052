"""Audio classification, from a waveform."""

from typing import Any

from lowerkit.tasks.audio_classification.run import AudioClassificationRun
from lowerkit.tasks.checkpoint import Checkpoint, import_transformers
from lowerkit.tasks.huggingface import labels
from lowerkit.tasks.huggingface.inputs.audio_input import AudioInput, AudioModel
from lowerkit.tasks.recipe import Difference, Limits, Recipe
from lowerkit.tasks.stored import StoredTask


class AudioClassification(Recipe):
    name, limits = "audio-classification", ("max_seconds",)
    run_method = AudioClassificationRun
    heads = "MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING_NAMES"
    measure, lossy_bound = labels.SCORE_MEASURE, labels.LOSSY_SCORE_BOUND

    def __init__(self, checkpoint: Checkpoint, limits: Limits) -> None:
        hf = import_transformers()
        model = checkpoint.load_model(hf.AutoModelForAudioClassification)
        self._audio = audio = AudioInput(checkpoint, limits)
        self._reference = hf.AudioClassificationPipeline(model=model, feature_extractor=audio.extractor, device="cpu")
        settings = {**audio.settings, "scores": labels.choose_score_function(model.config)}
        files = labels.store_labels(labels.list_labels(model.config))
        self.stored = StoredTask(self.name, checkpoint.public_name, settings, files)
        self.methods = {"forward": audio.make_method(AudioModel(audio.preprocess, model))}
        self.samples, self.in_float = audio.samples, [audio.preprocess]

    def compare(self, handler: Any, given: Any) -> Difference:
        window, config = self._audio.read_first_window(given), self._reference.model.config
        # Of transformers' pipelines, only this one takes the softmax of a single label, which is always 1.
        function = "sigmoid" if config.num_labels == 1 and config.problem_type != "regression" else None
        wanted = self._reference(window.numpy(), top_k=None, function_to_apply=function)
        return labels.compare_findings(handler.run(window, top_k=None), wanted, bound=1e-3)
