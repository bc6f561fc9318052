"""An embedder or a cross-encoder: the method that its description asks for, and the result that it should give."""

import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from lowerkit.errors import LowerkitError, LowerkitWarning
from lowerkit.logs import log
from lowerkit.tasks.checkpoint import Checkpoint, import_transformers
from lowerkit.tasks.huggingface.inputs.text_input import DEFAULT_LENGTH, TextInput, load_tokenizer, store_tokenizer
from lowerkit.tasks.huggingface.positions import count_positions
from lowerkit.tasks.huggingface.samples import SENTENCE
from lowerkit.tasks.huggingface.sentences.pooling import Normalize, PooledModel, PooledModelWithOwnMask
from lowerkit.tasks.huggingface.sentences.sentence_transformers import CROSS_ENCODER, EMBEDDER, Description
from lowerkit.tasks.limits import Limits
from lowerkit.tasks.media.extras import import_extra
from lowerkit.tasks.media.text import POOLING_MASK, choose_prompt

# Memory is planned for a batch of the longest texts, and attention needs it for each pair of their tokens.
_MOST_TEXTS, _MOST_TOKENS = 8, 4096
# A tokenizer that has no limit has a larger number than this in its place.
_NO_LIMIT = 1e20


class SentenceModel:
    """A transformer with the prompts, the pooling and the layers that a `Description` gives it.

    Attributes:
        width: The number of values in the result for one text or pair.
        has_sigmoid: A sigmoid makes scores of that result. The method itself applies any other activation.
        reference: What `compute_reference` asks.
    """

    def __init__(self, checkpoint: Checkpoint, limits: Limits, description: Description, kind: str | None) -> None:
        """`kind` is None for a bare encoder, which sentence-transformers did not save."""
        self._description, self._kind, pooling = description, kind, description.pooling
        model = _load_model(checkpoint, is_pooled=pooling is not None)
        tokenizer = load_tokenizer(checkpoint)
        own_limit = _find_own_limit(checkpoint, limits, description, tokenizer, model) if kind else None
        self.text = text = TextInput(
            checkpoint, model, limits, tokenizer=tokenizer, own_limit=own_limit, takes_pairs=kind == CROSS_ENCODER
        )
        if kind != CROSS_ENCODER:
            text.max_batch = min(max(_MOST_TOKENS // text.max_length, 1), _MOST_TEXTS)
        self._has_own_mask = pooling is not None and not pooling.includes_prompt
        if pooling is not None:
            text.add_masks(*[POOLING_MASK] if self._has_own_mask else [])
        if description.lower_case:
            _add_lower_casing(tokenizer)
        self.files = store_tokenizer(tokenizer)
        activation, head = description.activation, description.head
        if activation is not None and not isinstance(activation, nn.Sigmoid | nn.Identity):
            head = nn.Sequential(*head, activation)
        module_class = PooledModelWithOwnMask if self._has_own_mask else PooledModel
        self._module = module_class(model, pooling, head)
        self.method = text.make_method(self._module)
        self.width = int(self._module(**self.method.inputs).shape[1])
        is_one_score = kind == CROSS_ENCODER and self.width == 1
        self.has_sigmoid = is_one_score if activation is None else isinstance(activation, nn.Sigmoid)
        self._original = _load_original(checkpoint, kind, text.max_length) if kind else None
        is_original = self._original is not None
        self.reference = "sentence-transformers" if is_original else "transformers and lowerkit's own head"

    @property
    def settings(self) -> dict[str, Any]:
        prompts = self._description.prompts
        settings = {**self.text.settings, "prompt": self._description.prompt, "prompts": dict(prompts)}
        if self._has_own_mask:
            settings["prompt_lengths"] = {prompt: self._count_tokens(prompt) for prompt in prompts.values() if prompt}
        return settings

    @property
    def in_float(self) -> list[nn.Module]:
        pooling, head = self._description.pooling, self._description.head
        poolings = [] if pooling is None else [pooling]
        # As in sentence-transformers, the first of these holds the transformer as its `model`.
        modules = nn.ModuleList([self._module, *poolings, *head])
        named = [modules.get_submodule(name) for name in self._description.in_float]
        return [*poolings, *(layer for layer in head if isinstance(layer, Normalize)), *named]

    def list_prompt_names(self, texts: Sequence[str | None]) -> list[str | None]:
        """Return the prompts with which an input is verified. One sample is tried with all, and None is the default."""
        names = {prompt: name for name, prompt in self._description.prompts.items()} if SENTENCE in texts else {}
        return [None, *(name for prompt, name in names.items() if prompt != self._description.prompt)]

    def compute_reference(self, text: str, second: str | None, prompt_name: str | None) -> Tensor:
        """Return the embedding of a text by itself, with no padding, or the scores of a pair."""
        if self._original is None:
            return self._compute_with_own_head(text, second, choose_prompt(self.settings, prompt_name))
        options = {"prompt_name": prompt_name, "convert_to_tensor": True, "show_progress_bar": False}
        if self._kind == EMBEDDER:
            return self._original.encode([text], **options).flatten()
        if second is None:  # `predict` would take a list of texts for one pair, and so the text itself is given.
            return self._original.predict(text, **options).flatten()
        return self._original.predict([(text, second)], **options).flatten()

    def _compute_with_own_head(self, text: str, second: str | None, prompt: str) -> Tensor:
        tokens = self.text.tokenize(prompt + text, second)
        tokens["attention_mask"] = torch.ones_like(tokens["input_ids"])
        tokens[POOLING_MASK] = tokens["attention_mask"].clone()
        tokens[POOLING_MASK][:, : self._count_tokens(prompt) if prompt else 0] = 0
        result = self._module(*(tokens[name] for name in self.text.names))[0]
        return result.sigmoid() if self.has_sigmoid else result

    def _count_tokens(self, prompt: str) -> int:
        """Return the number of tokens before a text that follows this prompt."""
        ids = self.text.tokenizer.encode(prompt)
        return len(ids) - 1 if ids and ids[-1] in self.text.tokenizer.all_special_ids else len(ids)


def _load_model(checkpoint: Checkpoint, *, is_pooled: bool) -> Any:
    hf = import_transformers()
    if not is_pooled:
        return checkpoint.load_model(hf.AutoModelForSequenceClassification)
    # Of a T5, only the encoder is wanted, and sentence-transformers saves only that.
    has_encoder_class = type(checkpoint.config) in hf.MODEL_FOR_TEXT_ENCODING_MAPPING
    model = checkpoint.load_model(
        hf.AutoModelForTextEncoding if has_encoder_class else hf.AutoModel, may_lack=["pooler."]
    )
    if model.main_input_name != "input_ids":
        raise LowerkitError(f"embedding takes texts, and {checkpoint.name} takes {model.main_input_name}")
    return model


def _find_own_limit(
    checkpoint: Checkpoint, limits: Limits, description: Description, tokenizer: Any, model: Any
) -> int:
    """Return the length at which sentence-transformers cuts a text, if memory can be planned for that."""
    limit = min(description.max_length or tokenizer.model_max_length, count_positions(model))
    if limit <= _MOST_TOKENS:
        return int(limit)
    if limit < _NO_LIMIT and limits.max_length is None:
        warnings.warn(
            f"{checkpoint.name} reads up to {limit:,} tokens, for which a program would need gigabytes of memory. "
            f"This one takes {DEFAULT_LENGTH}, and tells of each text that it cuts. Set max_length for more",
            LowerkitWarning,
            stacklevel=1,
        )
    return DEFAULT_LENGTH


def _add_lower_casing(tokenizer: Any) -> None:
    """Make it the tokenizer's first step, so that an app has it in tokenizer.json."""
    normalizers, backend = import_extra("tokenizers").normalizers, tokenizer.backend_tokenizer
    later = [] if backend.normalizer is None else [backend.normalizer]
    backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *later])


def _load_original(checkpoint: Checkpoint, kind: str, max_length: int) -> Any:
    """Return the checkpoint as sentence-transformers loads it, or None if that is not installed or cannot load it."""
    try:
        original = getattr(import_module("sentence_transformers"), kind)(
            str(checkpoint.folder), device="cpu", local_files_only=True, model_kwargs={"dtype": torch.float32}
        )
    except Exception:
        log.debug("sentence-transformers cannot load %s", checkpoint.name, exc_info=True)
        return None
    original.max_seq_length, tokenizer = max_length, original.tokenizer
    if tokenizer.pad_token is None:  # It asks for one, though it is given one text at a time.
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(0)
    return original
