"""Loads the parts of a Hugging Face checkpoint, from the hub or a folder. None of the hub's own code is ever run."""

import json
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from lowerkit import files
from lowerkit.errors import LowerkitError, LowerkitWarning, summary
from lowerkit.tasks import weight_files
from lowerkit.tasks.quantized_checkpoints import UnreadableWeights

# A checkpoint may lack these weights. Only training uses the first, and a decoder does not use its encoder's pooler.
_UNUSED_WEIGHTS = ("masked_spec_embed", "encoder.pooler.")
# Older checkpoints hold these counters, which no model learns.
_NO_WEIGHTS = (".num_batches_tracked", ".position_ids")
_WEIGHTS_NAMED = 3
_SENSES = {"vision_config": "images", "audio_config": "audio"}


def import_transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise LowerkitError("a Hugging Face model needs the extra lowerkit[transformers]") from error
    return transformers


class Checkpoint:
    """A model's name on the hub, or its folder.

    Attributes:
        name: What the user called it.
        config: Its configuration.
    """

    def __init__(self, name: Any) -> None:
        if not isinstance(name, str | os.PathLike):
            raise LowerkitError(f"give a model's name on the hub, or its folder, not {type(name).__name__}")
        self.name = os.fspath(name)
        folder = files.make_absolute(name)
        if folder.is_file():
            raise LowerkitError(f"{self.name} is a file. Give the folder that has the model's config.json")
        self._is_local = bool(self.name) and folder.is_dir()
        if not self._is_local and (isinstance(name, os.PathLike) or self.name.startswith(("/", ".", "~"))):
            raise LowerkitError(f"cannot read {folder}: No such file or directory")
        self._location = str(folder) if self._is_local else self.name.strip()
        self.config = self.load_part("AutoConfig", "a Hugging Face model")
        # Without peft, transformers loads the weights beside an adapter as if that were not there.
        if self.find_file("adapter_config.json"):
            raise LowerkitError(
                f"{self.name} has an adapter_config.json, which lowerkit cannot follow. Merge the adapter into the "
                "model with peft's merge_and_unload, and save that in a new folder"
            )

    @property
    def public_name(self) -> str:
        """What a program and its report call the model. It tells nothing of the user's machine."""
        return Path(os.path.normpath(self._location)).name if self._is_local else self._location

    @property
    def folder(self) -> Path | None:
        """For a name on the hub, this is its snapshot in the cache."""
        with suppress(OSError):
            if config := import_transformers().utils.cached_file(self._location, "config.json", local_files_only=True):
                return Path(config).parent
        return None

    @property
    def architecture(self) -> Any:
        """The class with which the checkpoint was saved, if transformers has it."""
        hf = import_transformers()
        named = getattr(hf, self.config.architectures[0], None) if self.config.architectures else None
        return named if isinstance(named, type) and issubclass(named, hf.PreTrainedModel) else None

    def list_classes(self, table: str) -> list[str]:
        """Return the classes that a table of transformers' `modeling_auto` names for this type of model."""
        classes = getattr(import_transformers().models.auto.modeling_auto, table).get(self.config.model_type, ())
        return [classes] if isinstance(classes, str) else list(classes)

    def list_uses(self) -> list[str]:
        """Return what transformers' tables say that the checkpoint's class is for, such as "text to waveform"."""
        tables = vars(import_transformers().models.auto.modeling_auto)
        uses = {table: found[1] for table in tables if (found := re.fullmatch("MODEL_FOR_(.+)_MAPPING_NAMES", table))}
        saved_as = next(iter(self.config.architectures or ()), None)
        return [use.lower().replace("_", " ") for table, use in uses.items() if saved_as in self.list_classes(table)]

    def list_other_senses(self) -> list[str]:
        """Return "images" and "audio", as far as the model has a part for them beside one for text."""
        return [medium for part, medium in _SENSES.items() if getattr(self.config, part, None) is not None]

    def load_part(self, auto_class: str, what: str) -> Any:
        """Load a tokenizer, a processor or the like. `what` is its name in a message."""
        with self._explain_failure(what):
            return getattr(import_transformers(), auto_class).from_pretrained(self._location, trust_remote_code=False)

    def load_model(self, *classes: Any, may_lack: Sequence[str] = ()) -> Any:
        """Load the model in float32, as the first class for which no weight is missing. Warn of any left out."""
        for model_class in classes:
            with self._explain_failure("a Hugging Face model"), _progress_bars_hidden():
                model, loading = self._load_as(model_class)
            unused = (*_UNUSED_WEIGHTS, *may_lack)
            if not (missing := [key for key in loading["missing_keys"] if not any(part in key for part in unused)]):
                break
        else:
            raise LowerkitError(f"{self.name} has no weights for {_name_some(missing)}, which would be random")
        if dropped := [key for key in loading["unexpected_keys"] if not key.endswith(_NO_WEIGHTS)]:
            warnings.warn(
                f"{self.name} is lowered as a {type(model).__name__}, which leaves out its weights "
                f"{_name_some(dropped)}. If you need those, name the task that uses them, or load it as the class "
                "that has them",
                LowerkitWarning,
                stacklevel=1,
            )
        return model.eval().requires_grad_(False)

    def _load_as(self, model_class: Any) -> Any:
        """Return the model, and what transformers tells of the loading."""
        weights = weight_files.read_in_float32(self.config, self.find_file, self.read_json)
        if not weights:
            return model_class.from_pretrained(self._location, **weight_files.LOADING)
        model, loading = weight_files.build_model(model_class, self.config, weights)
        if model.can_generate() and self.find_file("generation_config.json"):
            model.generation_config = type(model.generation_config).from_pretrained(self._location)
        elif model.can_generate():  # Older checkpoints have these settings among the model's.
            model.generation_config = type(model.generation_config).from_model_config(self.read_json("config.json"))
        return model, loading

    def find_file(self, name: str) -> Path | None:
        """Return the path of one of the checkpoint's files, if it has that."""
        with self._explain_failure("a Hugging Face model"):
            cached_file = import_transformers().utils.cached_file
            path = cached_file(self._location, name, _raise_exceptions_for_missing_entries=False)
        return Path(path) if path else None

    def read_json(self, name: str) -> Any:
        """Return the content of a file, or None if the checkpoint does not have it."""
        if not (path := self.find_file(name)):
            return None
        try:
            return json.loads(files.read(path))
        except ValueError as error:
            raise LowerkitError(f"{name} of {self.name} is not JSON: {error}") from error

    @contextmanager
    def _explain_failure(self, what: str) -> Iterator[None]:
        try:
            yield
        except UnreadableWeights as error:
            raise LowerkitError(f"cannot load {self.name}: {error}") from error
        except LowerkitError:
            raise
        except Exception as error:
            if "trust_remote_code" in str(error):
                raise LowerkitError(
                    f"{self.name} needs code of its own, and lowerkit never runs a hub's code"
                ) from error
            raise LowerkitError(f"cannot load {self.name} as {what}: {summary(error)}") from error


@contextmanager
def _progress_bars_hidden() -> Iterator[None]:
    """transformers draws its bars even where stderr is no terminal."""
    settings = import_transformers().utils.logging
    were_enabled = settings.is_progress_bar_enabled()
    settings.disable_progress_bar()
    try:
        yield
    finally:
        if were_enabled:
            settings.enable_progress_bar()


def _name_some(keys: Sequence[str]) -> str:
    named, more = ", ".join(sorted(keys)[:_WEIGHTS_NAMED]), len(keys) - _WEIGHTS_NAMED
    return f"{named} and {more} more" if more > 0 else named
