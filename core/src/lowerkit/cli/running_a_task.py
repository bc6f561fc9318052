"""`lowerkit run` on a file with a task: from a text, an image or a clip to a result that a person can read."""

import io
import json
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from lowerkit import files
from lowerkit.cli import arrays
from lowerkit.cli.text_files import read_argument, read_json_file, read_standard_input
from lowerkit.errors import LowerkitError, LowerkitWarning
from lowerkit.tasks.generation.streams import Stream
from lowerkit.tasks.handler import Writer
from lowerkit.tasks.media import audio_files, subtitles
from lowerkit.tasks.pipeline import Pipeline, load_handler

_EXAMPLES = {"text": '"Some text"', "image": "photo.jpg", "audio": "clip.wav"}


class TaskCall:
    """This holds a file's pipeline, and the options for it that the flags give."""

    def __init__(self, program: Path, threads: int | None, weights: Path | None, options: Mapping[str, Any]) -> None:
        self._program, self._options = program, read_options(options)
        self._handler = load_handler(program, threads, weights)
        self._pipeline = Pipeline(self._handler)

    def run(self, inputs: Sequence[str], output: Path | None, *, as_json: bool) -> tuple[dict[str, Any], str | None]:
        """Return the result as JSON and as text. There is no text if it has been printed while it was made."""
        task = self._pipeline.task
        if output and output.suffix.lower() in subtitles.SUFFIXES:
            if self._options.get("return_timestamps") is False:
                raise LowerkitError("subtitles need timestamps, and return_timestamps is false")
            timed = self._pipeline(*self._read_inputs(inputs), **{"return_timestamps": True} | self._options)
            files.write({output: subtitles.write_subtitles(timed["chunks"], output.suffix.lower()).encode()})
            return {"task": task, "result": timed}, timed["text"]
        is_drawn = bool(output and output.suffix.lower() == ".png" and not isinstance(self._handler, Writer))
        if output and not (is_drawn or self._handler.tensor_name):
            raise LowerkitError(f"-o saves tensors, and {task} gives none. Send what is printed to a file instead")
        if not inputs and self._handler.is_chat:
            return {"task": task, **self._converse(is_printed=not as_json)}, None
        given = self._read_inputs(inputs)
        if isinstance(self._handler, Writer) and not self._options.get("return_timestamps"):
            pieces = self._pipeline.stream(*given, **self._options)
            facts: dict[str, Any] = {"task": task, "result": _gather(pieces, is_printed=not as_json)}
            if isinstance(pieces, Stream):
                facts["finish_reason"] = pieces.finish_reason
                facts |= {"message": pieces.message} if pieces.message else {}
            return facts, None
        result = self._pipeline(*given, **self._options)
        if output and is_drawn:
            self._handler.draw(given[0], result).save(picture := io.BytesIO(), "PNG")
            files.write({output: picture.getvalue()})
        elif output and output.suffix.lower() == ".wav" and self._handler.tensor_name == "audio":
            files.write({output: audio_files.encode_wav(result["audio"], result["sampling_rate"])})
        elif output:
            arrays.write(output, {self._handler.tensor_name: self._handler.make_tensor(result)})
        return {"task": task, "result": self._handler.make_plain(result)}, self._handler.format_result(result)

    def _read_inputs(self, inputs: Sequence[str]) -> list[Any]:
        medium = self._handler.medium
        if not inputs:
            raise LowerkitError(
                f"{self._pipeline.task} needs an input, as in: lowerkit run {self._program.name} {_EXAMPLES[medium]}. "
                "To call one of its methods on tensors, give --method or --inputs"
            )
        if medium != "text":
            return list(inputs)
        if inputs.count("-") > 1:
            raise LowerkitError("standard input can be read only once, and - is given more often")
        texts = [read_argument(argument, self._pipeline.task) for argument in inputs]
        return [[{"role": "user", "content": text}] if self._handler.is_chat else text for text in texts]

    def _converse(self, *, is_printed: bool) -> dict[str, Any]:
        """Answer each line of standard input. Return all the messages, and why each answer ended.

        After an answer with tool calls, the next lines are their results, one for each.
        """
        messages, reasons = [], []
        waiting: list[dict[str, Any]] = []
        for line in _read_lines():
            if waiting:
                call = waiting.pop(0)
                source = {"tool_call_id": call["id"], "name": call["function"]["name"]}
                messages.append({"role": "tool", **source, "content": line})
            else:
                messages.append({"role": "user", "content": line})
            if waiting:
                continue
            # A warning is of no use once the conversation is over.
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", LowerkitWarning)
                pieces: Any = self._pipeline.stream(messages, **self._options)
                _gather(pieces, is_printed=is_printed)
            messages.append(pieces.message)
            waiting = list(pieces.message.get("tool_calls", ()))
            if waiting and sys.stdin.isatty():
                click.echo("Type the result of each call, on a line of its own.", err=True)
            reasons.append(pieces.finish_reason)
            for warning in caught:
                click.echo(f"lowerkit: warning: {warning.message}", err=True)
        return {"result": messages, "finish_reasons": reasons}


def read_options(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that have flags of their own, and those that `--option NAME=VALUE` gives."""
    options = dict(flags)
    for name in ("tools", "json_schema"):
        if name in flags:
            options[name] = read_json_file(flags[name])
            if options[name] is None:  # The pipeline would take that for an option that is not given.
                raise LowerkitError(f"{flags[name].name} holds null, and no {name}")
    for setting in options.pop("option", ()):
        name, equals, value = setting.partition("=")
        name = name.strip().replace("-", "_")
        if not equals or not name:
            raise LowerkitError(f"--option takes NAME=VALUE, such as num_beams=1, not {setting!r}")
        if name in options:
            raise LowerkitError(f"the option {name} is given twice")
        try:
            # To a template, the word False would be true.
            options[name] = json.loads(value.lower() if value in ("True", "False") else value)
        except ValueError:
            options[name] = value
    return options


def _read_lines() -> Iterator[str]:
    """Yield each line that is not empty. Only a person at a terminal is prompted."""
    is_terminal, lines = sys.stdin.isatty(), read_standard_input()
    if is_terminal:
        click.echo("Type a message and press Enter. Ctrl-D ends the conversation.", err=True)
    while True:
        if is_terminal:
            click.echo("> ", nl=False, err=True)
        if (line := next(lines, None)) is None:
            return
        if line.strip():
            yield line.strip()


def _gather(pieces: Iterable[str], *, is_printed: bool) -> str:
    text = ""
    for piece in pieces:
        text += piece
        if is_printed:
            click.echo(piece, nl=False)
    if is_printed:
        click.echo()
    return text
