"""The settings of generation that a file stores, and the options with which a call replaces them."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from numbers import Real
from typing import Any

from lowerkit.errors import LowerkitError
from lowerkit.tasks.generation.json_schema import read_schema
from lowerkit.tasks.generation.messages import read_json_value
from lowerkit.tasks.generation.sampling import SAMPLING_SETTINGS, Sampler
from lowerkit.tasks.generation.token_rules import RULE_SETTINGS
from lowerkit.tasks.media.options import read_amount, read_count
from lowerkit.tasks.media.text import read_text

# These are the fields of transformers' `GenerationConfig` that are stored in a file, and followed.
SETTINGS = (
    *RULE_SETTINGS,
    *SAMPLING_SETTINGS,
    "bos_token_id",
    "decoder_start_token_id",
    "do_sample",
    "early_stopping",
    "length_penalty",
    "max_length",
    "max_new_tokens",
    "max_time",
    "num_beams",
    "stop_strings",
)
# Each beam is a call to the model for each token.
_MOST_BEAMS = 64


def read_switch(name: str, given: Any) -> bool:
    if not isinstance(given, bool):
        raise LowerkitError(f"{name} must be True or False, not {given!r}")
    return given


def _read_number(name: str, given: Any, above: float = -math.inf) -> float:
    if isinstance(given, bool) or not isinstance(given, Real) or not above < float(given) < math.inf:
        raise LowerkitError(f"{name} must be a number{'' if above == -math.inf else f' above {above}'}, not {given!r}")
    return float(given)


def _read_beams(name: str, given: Any) -> int:
    if (count := read_count(name, given)) > _MOST_BEAMS:
        raise LowerkitError(f"{name} must be at most {_MOST_BEAMS}, not {count}")
    return count


def read_stop_strings(name: str, given: Any) -> list[str]:
    texts = [given] if isinstance(given, str) else given
    if not isinstance(texts, list | tuple) or not all(isinstance(text, str) and text for text in texts):
        raise LowerkitError(f"{name} must be a text that is not empty, or a list of such texts, not {given!r}")
    return [read_text(text) for text in texts]


# The options of a call, apart from those that the `Sampler` reads.
_READERS: dict[str, Callable[[str, Any], Any]] = {
    "max_new_tokens": partial(read_count, least=0),
    "min_new_tokens": partial(read_count, least=0),
    "max_time": read_amount,
    "max_draft_tokens": partial(read_count, least=0),
    "stop": read_stop_strings,
    "stop_strings": read_stop_strings,
    "json_schema": lambda _name, given: read_schema(given),
    "tool_choice": read_json_value,
    "repetition_penalty": partial(_read_number, above=0),
    "no_repeat_ngram_size": partial(read_count, least=0),
    "num_beams": _read_beams,
    "length_penalty": _read_number,
    "skip_special_tokens": read_switch,
    "do_sample": read_switch,
}
OPTIONS = (*_READERS, *SAMPLING_SETTINGS, "seed")


def choose_settings(stored: Mapping[str, Any], options: Mapping[str, Any]) -> tuple[dict[str, Any], Sampler]:
    """Return the settings of one call, and its sampler. `options` are any of `OPTIONS`."""
    # An option of sampling asks for sampling, whatever search the checkpoint has.
    asks_to_sample = options.get("do_sample", any(name in options for name in SAMPLING_SETTINGS))
    settings = {**stored, **({"do_sample": True, "num_beams": 1} if asks_to_sample else {}), **options}
    settings |= {name: read(name, settings[name]) for name, read in _READERS.items() if name in settings}
    sampling = {name: settings[name] for name in SAMPLING_SETTINGS if name in settings}
    if not settings.get("do_sample"):
        return settings, Sampler(seed=settings.get("seed"))
    sampler = Sampler(**{"temperature": 1, **sampling}, seed=settings.get("seed"))
    if settings.get("num_beams", 1) > 1 and sampling.get("temperature") != 0:
        raise LowerkitError(
            f"num_beams is {settings['num_beams']} and do_sample is on, and beams cannot be sampled. Give num_beams=1 "
            "to sample, or do_sample=False to search"
        )
    return settings, sampler
