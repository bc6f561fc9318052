"""What a .pte holds of its task: the settings, and files such as the tokenizer. docs/deploying.md has the format."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lowerkit.errors import LowerkitError
from lowerkit.runtime import reading
from lowerkit.upstream.file_outline import Pte

TASK_KEY = "lowerkit.task"
TASK_VERSION = 2
TOKENIZER, TOKENIZER_CONFIG, CHAT_TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
GENERATION_CONFIG, LABELS = "generation_config.json", "labels.txt"
# A file is written out under its name, so that must not lead to another folder.
_PLAIN_NAME = re.compile(r"\w[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class StoredTask:
    """All that a pipeline needs besides the program's methods.

    Attributes:
        name: The task, such as "embedding".
        model: The checkpoint's name on the hub, or the last part of its folder's path.
        settings: Numbers and words that the task defines, such as the most tokens that the program takes.
        files: By its name, the content of each file.
    """

    name: str
    model: str
    settings: Mapping[str, Any]
    files: Mapping[str, bytes] = field(default_factory=dict)

    def describe(self) -> dict[str, Any]:
        """Return the JSON that is stored under `TASK_KEY`."""
        return {
            "version": TASK_VERSION,
            "task": self.name,
            "model": self.model,
            "settings": dict(self.settings),
            "files": list(self.files),
        }

    def to_named_data(self) -> dict[str, bytes]:
        entries = {f"{TASK_KEY}/{name}": data for name, data in self.files.items()}
        return {TASK_KEY: json.dumps(self.describe()).encode(), **entries}

    def read_json(self, name: str) -> Any:
        return json.loads(self.files[name])

    def read_labels(self) -> list[str]:
        return self.files[LABELS].decode().split("\n")[:-1]


def read_task(data: Pte, name: str) -> StoredTask | None:
    """Return the task of a .pte, if it has one. `name` is what to call the file in a message."""
    program, behind = reading.parse(data, name)
    indices = {entry.key: entry.segment_index for entry in program.named_data or ()}
    if TASK_KEY not in indices:
        return None

    def read(key: str) -> bytes:
        return bytes(reading.segment_of(program, indices[key], behind))

    try:
        stored = json.loads(read(TASK_KEY))
        if stored["version"] > TASK_VERSION:
            raise LowerkitError(f"{name} was written by a newer lowerkit (task format {stored['version']}): upgrade")
        if not all(map(_PLAIN_NAME.fullmatch, stored["files"])):
            raise ValueError("a file's name is a path")
        files = {file: read(f"{TASK_KEY}/{file}") for file in stored["files"]}
        return StoredTask(stored["task"], stored["model"], stored["settings"], files)
    except (ValueError, TypeError, LookupError) as error:
        raise LowerkitError(f"{name} has a damaged description of its task") from error


def require_task(data: Pte, name: str) -> StoredTask:
    if stored := read_task(data, name):
        return stored
    raise LowerkitError(
        f"{name} has no task, so it takes only tensors, through lowerkit.load or `lowerkit run --inputs`. For a file "
        "that takes text, an image or audio, lower lowerkit.pretrained(NAME) or lowerkit.as_task(model, ...), "
        "or run `lowerkit lower NAME --task auto`"
    )
