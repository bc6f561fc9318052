"""Adds the task "fill-mask", which finds the likeliest words for a gap in a text."""

from lowerkit.tasks import TaskSpec, hookimpl


@hookimpl
def lowerkit_tasks() -> list[TaskSpec]:
    recipe, pipeline = "lowerkit_fill_mask.recipe:FillMask", "lowerkit_fill_mask.pipeline:MaskFiller"
    return [TaskSpec("fill-mask", "text", [recipe], pipeline)]
