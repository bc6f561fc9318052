"""The pipeline of a model that reads a line of text in an image, or writes a caption for it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lowerkit.tasks.generation.generator import CallOptions, Prompt, PromptedWriter
from lowerkit.tasks.generation.streams import Stream
from lowerkit.tasks.handler import Methods
from lowerkit.tasks.media.frames import shoot
from lowerkit.tasks.media.images import read_image
from lowerkit.tasks.stored import StoredTask


@dataclass(frozen=True)
class _Picture(Prompt):
    """A prompt without tokens. It has the encoder's arguments."""

    arguments: Sequence[Tensor] = ()


class ImageReader(PromptedWriter):
    def __init__(self, stored: StoredTask, methods: Methods) -> None:
        super().__init__(stored, methods, "text_decoder")

    def _is_conversation(self, _given: Any) -> bool:
        return False

    def _make_prompt(self, given: Any, _request: CallOptions) -> Prompt:
        return _Picture([], arguments=shoot(read_image(given), self.stored.settings).arguments)

    def _generate(self, prompt: Prompt, request: CallOptions) -> Stream[int]:
        assert isinstance(prompt, _Picture)
        settings, start = request.settings, [request.settings["decoder_start_token_id"]]
        count, encoded = self._count_new_tokens(start, settings), self.methods["encoder"](*prompt.arguments)
        return self._decoder.generate(start, count, request.sampler, encoded, (), settings, request.constraint)
