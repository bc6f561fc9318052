"""`pretrained`: from a name on the hub to a task that `lower` takes."""

import warnings
from collections.abc import Iterator
from typing import Any, TypeAlias

import torch

from lowerkit import files
from lowerkit.errors import LowerkitError, LowerkitWarning, blamed_on, one_of
from lowerkit.model_state.isolation import isolated
from lowerkit.tasks.hookspecs import TaskSpec
from lowerkit.tasks.media.camera import Camera, as_camera
from lowerkit.tasks.recipe import Checkpoint, Fit, Limits, Recipe
from lowerkit.tasks.registry import BrokenTask, import_part, list_tasks

# This is how well a class of recipes fits, with its task.
_Rating: TypeAlias = tuple[Fit, TaskSpec, Any]


def pretrained(
    name: files.AnyPath,
    task: str = "auto",
    *,
    max_length: int | None = None,
    max_side: int | None = None,
    max_seconds: float | None = None,
    camera: Camera | str | None = None,
) -> Recipe:
    """Load a Hugging Face checkpoint for `lower`, which then makes a file that `pipeline` runs by itself.

    Args:
        name: Its name on the hub, or its folder.
        task: One of those in docs/tasks.md, or of an installed package. "auto" takes the one that fits best.
        max_length: The most tokens of a text, and of a cache. By default it is the model's own limit, up to 512 for
            a text and 1,024 for a language model's cache. That of sentence-transformers is followed up to 4,096.
        max_side: The most pixels along either side of an image. The default is 2,048.
        max_seconds: The longest clip in one call, which by default is 30. For Whisper it is a shorter window.
        camera: The program takes the frames of this `Camera`, or of one with this format, in the place of photos.

    Raises:
        LowerkitError: If the checkpoint cannot be loaded, or does not fit the task.
    """
    wanted = one_of("task", task, ["auto", *sorted(list_tasks())])
    limits = Limits(max_length, max_side, max_seconds, as_camera(camera))
    with isolated(), torch.no_grad():
        checkpoint = Checkpoint(name)
        spec, recipe_class = _guess_recipe(checkpoint) if wanted == "auto" else _find_recipe(checkpoint, wanted)
        limits.refuse_others(recipe_class.limits, spec.name)
        with blamed_on(f"{checkpoint.name}, as a model for {spec.name},"):
            recipe: Recipe = recipe_class(checkpoint, limits)
    return recipe


def _guess_recipe(checkpoint: Checkpoint) -> tuple[TaskSpec, Any]:
    rated: list[_Rating] = []
    for spec in list_tasks().values():
        try:
            rated += _rate_recipes(spec, checkpoint)
        except BrokenTask as error:
            warnings.warn(f"the task {spec.name!r} is left out: {error}", LowerkitWarning, stacklevel=3)
    fit, spec, recipe_class = max(rated, key=lambda rating: rating[0])
    if fit >= Fit.LIKELY:
        if spec.medium == "text" and (senses := checkpoint.list_other_senses()):
            warnings.warn(
                f"{checkpoint.name} also reads {' and '.join(senses)}, and is lowered for {spec.name} without those "
                f"parts. If that is what you want, name the task {spec.name!r}",
                LowerkitWarning,
                stacklevel=3,
            )
        return spec, recipe_class
    architectures = checkpoint.config.architectures
    saved_as = f"is a {architectures[0]}" if architectures else "does not say what it is for"
    seems = f" It seems to be a model for {' or '.join(uses)}." if (uses := checkpoint.list_uses()) else ""
    raise LowerkitError(
        f"{checkpoint.name} {saved_as}, for which lowerkit has no task.{seems} Name one that fits it, or lower the "
        f"bare model. The tasks: {', '.join(sorted(list_tasks()))}"
    )


def _find_recipe(checkpoint: Checkpoint, name: str) -> tuple[TaskSpec, Any]:
    fit, spec, recipe_class = max(_rate_recipes(list_tasks()[name], checkpoint), key=lambda rating: rating[0])
    if fit < Fit.POSSIBLE:
        raise LowerkitError(f"{checkpoint.name} is a {checkpoint.config.model_type} model, which cannot do {name}")
    return spec, recipe_class


def _rate_recipes(spec: TaskSpec, checkpoint: Checkpoint) -> Iterator[_Rating]:
    for place in spec.recipes:
        recipe_class = import_part(spec, place)
        with blamed_on(f"{place}, asked whether it fits {checkpoint.name},"):
            fit = recipe_class.fit(checkpoint)
        yield fit, spec, recipe_class
