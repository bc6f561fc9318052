"""Checks the settings of a checkpoint's image processor or feature extractor, which transformers takes unchecked."""

import warnings
from collections.abc import Mapping
from typing import Any

from lowerkit.errors import LowerkitError

# Earlier releases of transformers saved these. They name a class, repeat another setting or a default, or are about
# videos.
_OBSOLETE = (
    "data_format",
    "default_to_square",
    "do_flip_channels",
    "feature_extractor_type",
    "image_processor_type",
    "image_seq_length",
    "max_size",
    "processor_class",
    "video_sampling",
)


def refuse_unknown_settings(processor: Any, checkpoint_name: str) -> None:
    """Refuse a setting that the processor's class does not have, unless it is switched off."""
    known = vars(_make_default(processor))
    unknown = {
        name: value
        for name, value in vars(processor).items()
        if name not in known
        and name not in _OBSOLETE
        and not name.startswith("_")
        and not hasattr(type(processor), name)
        if value is not None and value is not False
    }
    if unknown:
        raise LowerkitError(
            f"the {type(processor).__name__} of {checkpoint_name} has settings that lowerkit does not know: "
            f"{_format(unknown)}. If they do not matter, take them out of a copy of its preprocessor_config.json"
        )


def describe_settings(processor: Any) -> str:
    """Return the settings of an image processor that are not its class's defaults."""
    usual = _make_default(processor).to_dict()
    return _format({name: value for name, value in processor.to_dict().items() if value != usual.get(name)})


def _make_default(processor: Any) -> Any:
    with warnings.catch_warnings(action="ignore"):  # Some warn of their own defaults.
        return type(processor)()


def _format(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in settings.items())
