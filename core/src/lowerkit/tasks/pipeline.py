"""`pipeline`: a .pte as a function from a text, an image or a recording to the result of its task."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from lowerkit import files
from lowerkit.errors import LowerkitError, summary
from lowerkit.runtime.runner import load
from lowerkit.tasks.handler import Handler, Writer, make_handler
from lowerkit.tasks.media.warning import map_batch
from lowerkit.tasks.stored import require_task


class Pipeline:
    """Call it with an input and the options of its task, which docs/tasks.md lists. Make one with `pipeline`."""

    def __init__(self, handler: Handler) -> None:
        self._handler = handler

    @property
    def task(self) -> str:
        """The name of the file's task, such as "embedding"."""
        return self._handler.stored.name

    def __call__(self, /, *inputs: Any, **options: Any) -> Any:
        handler = self._handler
        self._check_options(handler.stream if isinstance(handler, Writer) else handler.run, options)
        given = self._take_one(inputs)
        if (batch := handler.split_batch(given)) is None:
            return handler.run(given, **options)
        return map_batch(lambda item: handler.run(item, **options), batch)

    def stream(self, /, *inputs: Any, **options: Any) -> Iterator[str]:
        """Yield the text that a call would return, in pieces as it is made."""
        if not isinstance(self._handler, Writer):
            raise LowerkitError(f"{self.task} writes no text, so there is nothing to stream. Call the pipeline itself")
        self._check_options(self._handler.stream, options)
        given = self._take_one(inputs)
        if self._handler.split_batch(given) is not None:
            raise LowerkitError("a stream is of one input, and this is a batch. Stream each input by itself")
        return self._handler.stream(given, **options)

    def __repr__(self) -> str:
        return f"<lowerkit pipeline for {self.task} with {self._handler.stored.model}>"

    def _take_one(self, inputs: tuple[Any, ...]) -> Any:
        if len(inputs) == 1:
            return inputs[0]
        if inputs and self._handler.takes_several:
            return inputs
        raise LowerkitError(f"{self.task} takes one {self._handler.medium} input in a call, not {len(inputs)}")

    def _check_options(self, function: Callable[..., Any], options: Mapping[str, Any]) -> None:
        parameters = inspect.signature(function).parameters.values()
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            return  # Its options depend on the file, so it checks them itself.
        known = [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
        for name in options:
            if name not in known:
                raise LowerkitError(f"{self.task} has no option {name}. Its options: {', '.join(known) or 'none'}")


def pipeline(
    source: files.AnyPath | bytes, threads: int | None = None, *, weights: files.AnyPath | None = None
) -> Pipeline:
    """Load a .pte that was made from `pretrained`. It needs neither transformers nor the hub.

    The arguments are those of `load`.

    Raises:
        LowerkitError: If the file has no task.
    """
    return Pipeline(load_handler(source, threads, weights))


def load_handler(source: files.AnyPath | bytes, threads: int | None, weights: files.AnyPath | None) -> Handler:
    runner = load(source, threads, weights=weights)
    stored = require_task(runner.contents.data, runner.contents.name)
    try:
        return make_handler(stored, runner)
    except (ValueError, LookupError, AttributeError) as error:
        raise LowerkitError(
            f"{runner.contents.name} has a damaged description of its task: {summary(error)}"
        ) from error
