"""What a recipe gives."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Recipe:
    """A model with its example inputs and dynamic shapes, in the forms that `lower` takes."""

    model: Any
    inputs: Any = None
    dynamic_shapes: Any = None
    # This is the folder from which the model was read, if there is one.
    folder: Path | None = None
