"""The method `run` of a model that writes a text for an image."""

from collections.abc import Mapping
from typing import Any

from lowerkit import assembly as asm
from lowerkit.assembly import Array
from lowerkit.tasks.app import writing
from lowerkit.tasks.app.images import ImageRun, is_an_image
from lowerkit.tasks.app.run_method import App
from lowerkit.tasks.app.writing import TokenWriter, WritingRun
from lowerkit.tasks.media import frames
from lowerkit.tasks.media.images import read_image


class ImageToTextRun(WritingRun, ImageRun):
    def write(self, given: Array, options: Mapping[str, Any]) -> list[Array]:
        """While a text is being written, an image of one black pixel asks for its next piece."""
        writer = TokenWriter(self, options, self.config)
        with asm.when(is_an_image(given) | ~writer.is_writing):
            writer.stop()
            writer.decoder.set_encoded(self.call_model(given, options, "encoder")[0])
            writer.start(asm.array([self.config["decoder_start_token_id"]]))
        return writer.write_piece()

    def compare(self, app: App, handler: Any, given: Any) -> tuple[Any, Any] | None:
        [pixels] = frames.shoot(read_image(given), self.settings).arguments
        return writing.compare_text(app, pixels, writing.ask_pipeline(handler, given))
