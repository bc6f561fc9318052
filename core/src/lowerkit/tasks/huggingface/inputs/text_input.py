"""How a task's program reads text: its tokenizer as files, its bound on the length, and its arguments."""

import inspect
import json
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from lowerkit.errors import LowerkitError
from lowerkit.protocols import QuantizationHints
from lowerkit.settings import Method
from lowerkit.tasks.checkpoint import Checkpoint
from lowerkit.tasks.huggingface.inputs.sentencepiece_tokenizers import CONVERTERS, count_marian_ids
from lowerkit.tasks.huggingface.labels import name_logits
from lowerkit.tasks.huggingface.positions import count_positions
from lowerkit.tasks.huggingface.samples import SENTENCE, TEXTS
from lowerkit.tasks.limits import Limits
from lowerkit.tasks.media.text import load_backend
from lowerkit.tasks.stored import CHAT_TEMPLATE, TOKENIZER, TOKENIZER_CONFIG

DEFAULT_LENGTH = 512
# These settings change how a text is split, and tokenizer.json has no place for them.
_SWITCHES = ("split_special_tokens", "sanitize_control_tokens")
# A checkpoint has its vocabulary in one of these files, or in one that its tokenizer's class names.
_VOCABULARY_FILES = (TOKENIZER, "tekken.json")


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    tokenizer = checkpoint.load_part("AutoTokenizer", "a tokenizer")
    # For a folder with no such file, transformers makes up a tokenizer that knows only its special tokens.
    names = [*_VOCABULARY_FILES, *tokenizer.vocab_files_names.values()]
    if not any(map(checkpoint.find_file, names)) and tokenizer.vocab_files_names:
        raise LowerkitError(f"{checkpoint.name} has no tokenizer. Save it beside the model, with save_pretrained")
    return tokenizer


def store_tokenizer(tokenizer: Any) -> dict[str, bytes]:
    """Return the files that lowerkit's pipelines and ExecuTorch's runners read."""
    plain = _copy_backend(tokenizer)
    config = tokenizer.special_tokens_map | {name: True for name in _SWITCHES if getattr(tokenizer, name, False)}
    if getattr(tokenizer, "chat_control_tokens", None) is not None:
        config["chat_control_tokens"] = list(tokenizer.chat_control_tokens)
    files = {TOKENIZER: plain.to_str().encode()}
    default = templates = tokenizer.chat_template
    if isinstance(templates, dict):
        default = templates.get("default")
        templates = [{"name": name, "template": template} for name, template in templates.items()]
    if templates:  # Some runtimes look for the template here, and others in a file of its own.
        config["chat_template"] = templates
    files[TOKENIZER_CONFIG] = json.dumps(config).encode()
    if default:
        files[CHAT_TEMPLATE] = default.encode()
    return files


def _find_backend(tokenizer: Any) -> Any:
    if hasattr(tokenizer, "backend_tokenizer"):
        return tokenizer.backend_tokenizer
    if (name := type(tokenizer).__name__) not in CONVERTERS:
        raise LowerkitError(f"{name} has no form as a tokenizer.json, so no file can hold it")
    return CONVERTERS[name](tokenizer)


def _copy_backend(tokenizer: Any) -> Any:
    """Return what tokenizer.json holds of a tokenizer, once that is seen to split texts as the whole of it does.

    transformers has by now applied the settings of the checkpoint's other files, such as `add_prefix_space`. But a
    tokenizer's class may also do some of its work in Python.
    """
    probes = [*TEXTS.values(), " Two  spaces,\ta tab\nand a line. "]
    if type(tokenizer).__name__ != "SiglipTokenizer":  # `convert_siglip` tells how that differs.
        probes.append(f"a {tokenizer.eos_token or ''} b")
    # This comes first, since a call also puts the token of `src_lang` into the backend.
    wanted = [tokenizer(probe)["input_ids"] for probe in probes]
    plain = load_backend(_find_backend(tokenizer).to_str().encode())
    plain.no_truncation()
    plain.no_padding()
    plain.encode_special_tokens = tokenizer.split_special_tokens
    if getattr(plain.model, "dropout", None):
        raise LowerkitError("the tokenizer has a dropout, so it splits a text at random. Set that to null")
    for probe, ids in zip(probes, wanted, strict=True):
        if _encode_as_the_model_reads(plain, tokenizer, probe) != ids:
            raise LowerkitError(
                f"{type(tokenizer).__name__} splits {probe!r} otherwise than its tokenizer.json, so no file can hold it"
            )
    return plain


def _encode_as_the_model_reads(plain: Any, tokenizer: Any, text: str) -> list[int]:
    """Marian's encoder takes an id beyond its vocabulary for the unknown token. Any other model reads each as it is."""
    ids: list[int] = plain.encode(text).ids
    if type(tokenizer).__name__ != "MarianTokenizer":
        return ids
    count = count_marian_ids(tokenizer)
    return [one if one < count else tokenizer.unk_token_id for one in ids]


def describe_decoding(tokenizer: Any) -> dict[str, Any]:
    """Return the settings for turning tokens into text. Whether spaces are tidied is found by trying."""
    # A WordPiece decoder tidies each token by itself, but not the spaces on both sides of an apostrophe.
    ids = tokenizer.encode("Yes , it ' s so .", add_special_tokens=False)
    plain = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
    return {"tidy_spaces": tokenizer.decode(ids) != plain}


class TextInput:
    """The tokens that one method takes.

    Attributes:
        names: The method's arguments. Each is int64, of [texts, length].
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        model: Any,
        limits: Limits,
        *,
        tokenizer: Any = None,
        own_limit: int | None = None,
        takes_pairs: bool = False,
    ) -> None:
        """`own_limit` is the default of `max_length`, in the place of the tokenizer's limit up to `DEFAULT_LENGTH`."""
        self.tokenizer = load_tokenizer(checkpoint) if tokenizer is None else tokenizer
        default = own_limit or min(self.tokenizer.model_max_length, DEFAULT_LENGTH)
        self.max_length, self.max_batch = limits.choose_length(count_positions(model), default), 1
        if self.max_length <= self.tokenizer.num_special_tokens_to_add():
            raise LowerkitError(f"a max_length of {self.max_length} leaves no room beside the special tokens")
        types = self.tokenizer(SENTENCE, SENTENCE if takes_pairs else None).get("token_type_ids", ())
        # A model takes types of 0 for granted, and a single text has no padding to mask.
        if any(types) and "token_type_ids" in inspect.signature(model.forward).parameters:
            self.names = ["input_ids", "attention_mask", "token_type_ids"]
        else:
            self.names = ["input_ids"]

    def add_masks(self, *further: str) -> None:
        """Have the method take the attention mask, and these further masks right after it."""
        self.names = ["input_ids", "attention_mask", *further, *self.names[2:]]

    @property
    def settings(self) -> dict[str, Any]:
        tokenizer = self.tokenizer
        return {
            "inputs": self.names,
            "max_length": self.max_length,
            "max_batch": self.max_batch,
            "truncation_side": tokenizer.truncation_side,
            "pad_token_id": next(id for id in (tokenizer.pad_token_id, tokenizer.eos_token_id, 0) if id is not None),
        }

    def tokenize(self, text: str, second: str | None = None) -> dict[str, Tensor]:
        """Return what transformers gives a model for a text or a pair."""
        # In a list, since the tokenizer would take an empty second text for none.
        pair = None if second is None else [second]
        return dict(self.tokenizer([text], pair, truncation=True, max_length=self.max_length, return_tensors="pt"))

    def make_method(self, module: "TextModel") -> Method:
        dims = {1: Dim("length", max=self.max_length)}
        if self.max_batch > 1:
            dims[0] = Dim("batch", max=self.max_batch)
        module.has_mask = "attention_mask" in self.names
        return Method(module.eval(), self._make_example(), dynamic_shapes=dict.fromkeys(self.names, dims))

    def _make_example(self) -> dict[str, Tensor]:
        tokens = self.tokenize(SENTENCE)
        # What the tokenizer does not give is a mask.
        return {name: tokens.get(name, torch.ones_like(tokens["input_ids"])) for name in self.names}


class TextModel(nn.Module):
    """Returns one output of a model that reads tokens."""

    def __init__(self, model: Any, output: str) -> None:
        super().__init__()
        self.model, self._output = model, output
        self.has_mask = True
        model.config.use_cache = False

    def quantization_hints(self) -> QuantizationHints:
        logits = name_logits(self.model.config) if self._output == "logits" else []
        return QuantizationHints(logits, padding_mask="attention_mask" if self.has_mask else None)

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, token_type_ids: Tensor | None = None
    ) -> Tensor:
        return self.call_model(input_ids, attention_mask, token_type_ids)[self._output]

    def call_model(self, input_ids: Tensor, attention_mask: Tensor | None, token_type_ids: Tensor | None) -> Any:
        types = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        return self.model(input_ids=input_ids, attention_mask=attention_mask, return_dict=True, **types)
