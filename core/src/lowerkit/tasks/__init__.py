"""Tasks: from a checkpoint to a program that takes a text, an image or a clip, and the pipelines that run one.

A package that adds a task imports these names for its hook and its pipeline, and those of `lowerkit.tasks.recipe` for
its recipe. The names here import nothing of the compiler.
"""

from lowerkit.runtime.extensions import hookimpl
from lowerkit.tasks.handler import Handler, Methods, Writer
from lowerkit.tasks.hookspecs import TaskSpec
from lowerkit.tasks.media.audio import read_audio
from lowerkit.tasks.media.images import read_image
from lowerkit.tasks.media.text import read_text
from lowerkit.tasks.stored import StoredTask

__all__ = [
    "Handler",
    "Methods",
    "StoredTask",
    "TaskSpec",
    "Writer",
    "hookimpl",
    "read_audio",
    "read_image",
    "read_text",
]
