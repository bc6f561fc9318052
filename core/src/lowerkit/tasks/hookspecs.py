"""The hook through which a package adds tasks. Its module is an entry point of the group "lowerkit.tasks"."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

from lowerkit.runtime.extensions import hookspec

Medium: TypeAlias = Literal["text", "image", "audio"]
MeasureName: TypeAlias = Literal["top-1", "mAP", "mIoU", "WER", "perplexity"]


@dataclass(frozen=True)
class TaskSpec:
    """How a task introduces itself. It names its code as "module:name", so that each part is imported only on use.

    Attributes:
        name: What `pretrained` and `--task` call it. A file stores this name, and never that of any code.
        medium: What it takes as its input.
        recipes: Its subclasses of `Recipe`. The one that fits a checkpoint best is used.
        pipeline: Its subclass of `Handler`, or a function that returns a handler for the same arguments.
        takes_pairs: An input may be two texts. In a file for `--calibration`, a tab parts them.
        measure: What `evaluate` and `Quantize(max_drop=...)` judge it by. docs/evaluation.md says what each measure
            asks of the pipeline.
    """

    name: str
    medium: Medium
    recipes: Sequence[str]
    pipeline: str
    takes_pairs: bool = False
    measure: MeasureName | None = None

    def __post_init__(self) -> None:
        if self.medium not in get_args(Medium):
            raise ValueError(f"a task has no medium {self.medium!r}. The media: {', '.join(get_args(Medium))}")
        if self.measure not in (None, *get_args(MeasureName)):
            raise ValueError(
                f"a task has no measure {self.measure!r}. The measures: {', '.join(get_args(MeasureName))}"
            )
        if self.name == "auto":
            raise ValueError("no task can be called 'auto', which stands for the one that fits")
        if isinstance(self.recipes, str):
            object.__setattr__(self, "recipes", [self.recipes])


@hookspec
def lowerkit_tasks() -> Sequence[TaskSpec]:
    """Return the package's tasks."""
