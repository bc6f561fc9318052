"""Audio classification, from a waveform."""

from typing import Any

from torch import Tensor, nn

from lowerkit.tasks.audio_classification.run import AudioClassificationRun
from lowerkit.tasks.checkpoint import Checkpoint, import_transformers
from lowerkit.tasks.huggingface import labels
from lowerkit.tasks.huggingface.inputs.audio_input import ExtractorInput, compute_logits
from lowerkit.tasks.labels import SCORE_MEASURE, compare_findings
from lowerkit.tasks.networks import AudioModel, Network, NetworkRecipe
from lowerkit.tasks.recipe import Difference, Limits


class AudioClassification(NetworkRecipe):
    """`forward` returns logits of [1, labels]. The network predicts a {"label", "score"} for each label."""

    name, limits = "audio-classification", ("max_seconds",)
    run_method = AudioClassificationRun
    heads = "MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING_NAMES"
    measure = SCORE_MEASURE

    @staticmethod
    def read_checkpoint(checkpoint: Checkpoint, limits: Limits) -> Network:
        hf = import_transformers()
        model = checkpoint.load_model(hf.AutoModelForAudioClassification)
        audio, config = ExtractorInput(checkpoint, limits), model.config
        pipeline = hf.AudioClassificationPipeline(model=model, feature_extractor=audio.extractor, device="cpu")
        # Of transformers' pipelines, only this one takes the softmax of a single label, which is always 1.
        function = "sigmoid" if config.num_labels == 1 and config.problem_type != "regression" else None

        def predict(window: Tensor) -> Any:
            return pipeline(window.numpy(), top_k=None, function_to_apply=function)

        names, settings = labels.list_labels(config), {"scores": labels.choose_score_function(config)}
        return Network(checkpoint.public_name, model, names, audio, settings, "transformers", predict, compute_logits)

    def make_module(self) -> nn.Module:
        network, is_softmax = self.network, self.stored.settings["scores"] == "softmax"
        return AudioModel(network.input.preprocess, network.model, network.call, gives_logits=is_softmax)

    def compare(self, handler: Any, given: Any) -> Difference:
        window = self.network.input.read_first_window(given)
        return compare_findings(handler.run(window, top_k=None), self.network.predict(window), bound=1e-3)
