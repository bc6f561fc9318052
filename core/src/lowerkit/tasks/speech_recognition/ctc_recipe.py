"""Speech recognition by a model with a CTC head, such as wav2vec2, for a clip of any length up to a bound."""

from typing import Any

import torch

from lowerkit.errors import LowerkitError
from lowerkit.tasks.checkpoint import Checkpoint, import_transformers
from lowerkit.tasks.huggingface.inputs.audio_input import ExtractorInput, compute_logits
from lowerkit.tasks.huggingface.inputs.text_input import load_tokenizer
from lowerkit.tasks.huggingface.transcripts import FEWEST_TOKENS, TEXT_MEASURE, compare_texts, is_near_tie, quote_texts
from lowerkit.tasks.labels import store_labels
from lowerkit.tasks.networks import AudioModel
from lowerkit.tasks.recipe import Difference, Limits, Recipe
from lowerkit.tasks.speech_recognition.ctc_run import CtcRun
from lowerkit.tasks.stored import StoredTask


class CtcRecognition(Recipe):
    name, limits = "speech-recognition", ("max_seconds",)
    run_method = CtcRun
    heads = "MODEL_FOR_CTC_MAPPING_NAMES"
    measure, lossy_measure = TEXT_MEASURE, "loss of log-likelihood for each letter"
    # With 4 bits, wav2vec2 loses up to 1.4 nats on a sound that is no speech. Silence or noise for speech loses over 7.
    lossy_bound, is_any_loss_noticed = 2, True

    def __init__(self, checkpoint: Checkpoint, limits: Limits) -> None:
        self._model = model = checkpoint.load_model(import_transformers().AutoModelForCTC)
        self._audio = audio = ExtractorInput(checkpoint, limits)
        self._tokenizer = tokenizer = load_tokenizer(checkpoint)
        if type(tokenizer).__name__ != "Wav2Vec2CTCTokenizer":
            raise LowerkitError(f"lowerkit reads a CTC head by its letters, and not with a {type(tokenizer).__name__}")
        _refuse_language_model(checkpoint)
        settings = {**audio.settings, "decoder": "ctc", "tidy_spaces": bool(tokenizer.clean_up_tokenization_spaces)}
        if language := tokenizer.target_lang:
            _load_adapter(checkpoint, model, language)
            settings["languages"] = {language.lower().replace("_", "-"): None}
        files = store_labels(_spell(tokenizer, index) for index in range(model.config.vocab_size))
        self.stored = StoredTask(self.name, checkpoint.public_name, settings, files)
        self.methods = {
            "forward": audio.make_method(AudioModel(audio.preprocess, model, compute_logits, gives_logits=True))
        }
        self.samples, self.in_float = audio.samples, [audio.preprocess]

    def compare(self, handler: Any, given: Any) -> Difference:
        window = self._audio.read_first_window(given)
        logits = self._model(**self._audio.process(window), return_dict=True).logits[0]
        wanted = self._tokenizer.decode(logits.argmax(-1))
        # A frame in a near tie may give another label, and may part two letters that were one.
        letters_in_doubt = 2 * int(is_near_tie(logits).sum()) * max(map(len, self.stored.read_labels()))
        return compare_texts(handler.run(window), wanted, min(letters_in_doubt / max(len(wanted), 1), 1))

    def compare_lossy(self, handler: Any, given: Any) -> Difference:
        """Compare how likely transformers finds the two texts, since a letter may come a frame earlier or later."""
        window, blank = self._audio.read_first_window(given), self._tokenizer.pad_token_id
        logits = self._model(**self._audio.process(window), return_dict=True).logits[0]
        paths = [scores.argmax(-1).unique_consecutive() for scores in (handler.methods["forward"](window)[0], logits)]
        texts, frames = [path[path != blank] for path in paths], logits.log_softmax(-1)
        loss = torch.nn.CTCLoss(blank, reduction="sum")
        got, wanted = (loss(frames, text, (len(frames),), (len(text),)) for text in texts)
        size = max(float(got - wanted), 0) / max(*map(len, texts), FEWEST_TOKENS)
        return quote_texts(size, handler.run(window), self._tokenizer.decode(logits.argmax(-1)))


def _refuse_language_model(checkpoint: Checkpoint) -> None:
    processor = (checkpoint.read_json("preprocessor_config.json") or {}).get("processor_class") or ""
    if processor.endswith("WithLM"):
        raise LowerkitError(
            f"{checkpoint.name} is decoded with an n-gram language model (processor_class={processor!r}), which a "
            "program cannot do. To go without it, take that setting out of a copy of its preprocessor_config.json"
        )


def _load_adapter(checkpoint: Checkpoint, model: Any, language: str) -> None:
    """Give the model the weights that belong to the tokenizer's letters, if each language has its own, as in MMS."""
    files = (f"adapter.{language}.{suffix}" for suffix in ("safetensors", "bin"))
    if getattr(model.config, "adapter_attn_dim", None) and any(map(checkpoint.find_file, files)):
        model.load_adapter(language)
        model.eval().requires_grad_(False)


def _spell(tokenizer: Any, index: int) -> str:
    """Return what a label adds to the text."""
    token: str = tokenizer.convert_ids_to_tokens(index)
    if token == tokenizer.pad_token:  # That is the blank.
        return ""
    if token == tokenizer.word_delimiter_token:
        return str(tokenizer.replace_word_delimiter_char)
    return token.lower() if tokenizer.do_lower_case else token
