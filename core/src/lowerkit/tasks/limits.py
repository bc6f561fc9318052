"""The bounds that the user sets on a task's inputs. Memory is planned for them."""

import math
from collections.abc import Collection
from dataclasses import asdict, dataclass

from lowerkit.errors import LowerkitError
from lowerkit.tasks.media.camera import Camera
from lowerkit.tasks.media.options import read_amount, read_count

_LEAST_TOKENS, _LEAST_SIDE, _LEAST_SECONDS = 4, 32, 0.5
# The pixels of a larger image, as floats, would not fit the sizes that the runtime counts in.
_MOST_SIDE = 8192


@dataclass(frozen=True)
class Limits:
    """`pretrained` describes them. Each is None for the task's default."""

    max_length: int | None
    max_side: int | None
    max_seconds: float | None
    camera: Camera | None = None

    def __post_init__(self) -> None:
        if self.camera and self.camera.width and self.camera.height:
            if self.max_side is not None:
                raise LowerkitError("max_side does not apply to a camera that has a width and a height")
            if max(self.camera.width, self.camera.height) > _MOST_SIDE:
                raise LowerkitError(f"a camera's width and height must be at most {_MOST_SIDE}")
        if self.max_length is not None:
            object.__setattr__(self, "max_length", read_count("max_length", self.max_length, _LEAST_TOKENS))
        if self.max_side is not None:
            object.__setattr__(self, "max_side", read_count("max_side", self.max_side, _LEAST_SIDE))
        if self.max_side is not None and self.max_side > _MOST_SIDE:
            raise LowerkitError(f"max_side must be at most {_MOST_SIDE}, not {self.max_side}")
        if self.max_seconds is not None and read_amount("max_seconds", self.max_seconds) < _LEAST_SECONDS:
            raise LowerkitError(f"max_seconds must be at least {_LEAST_SECONDS}, not {self.max_seconds!r}")

    def refuse_others(self, known: Collection[str], task: str) -> None:
        for name, limit in asdict(self).items():
            if limit is not None and name not in known:
                raise LowerkitError(
                    f"{name} does not apply to this model for {task}, which has {', '.join(known) or 'no limit to set'}"
                )

    def choose_length(self, model_limit: float, default: float = math.inf) -> int:
        """Return the user's `max_length`, or else the default as far as the model allows."""
        if self.max_length is None:
            return int(min(model_limit, default))
        if self.max_length > model_limit:
            raise LowerkitError(f"max_length is {self.max_length}, and the model takes at most {model_limit} tokens")
        return self.max_length
