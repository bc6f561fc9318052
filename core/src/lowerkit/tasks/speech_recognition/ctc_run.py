"""The method `run` of a model with a CTC head. Each piece of its text is that of one window."""

from collections.abc import Mapping
from typing import Any

from lowerkit import assembly as asm
from lowerkit.assembly import Array, Parameter
from lowerkit.tasks.app import recordings, texts, writing
from lowerkit.tasks.app.run_method import App, RunMethod
from lowerkit.tasks.app.token_rules import Ending
from lowerkit.tasks.tokenization.detokenizer import make_tidying
from lowerkit.tasks.tokenization.tables import Strings
from lowerkit.tasks.tokenization.text import as_codes


class CtcRun(RunMethod):
    result, options, labels = "text", (recordings.CONTINUES,), ()

    @property
    def parameter(self) -> Parameter:
        return recordings.make_audio_parameter(self.settings)

    def write(self, given: Array, options: Mapping[str, Any]) -> list[Array]:
        has_more, has_text = asm.kept(False), asm.kept(False)
        recording = recordings.AudioBuffer(given, options["continues"], has_more, self.settings)
        has_text.set(has_text & ~recording.is_new)
        piece = writing.make_piece()
        with asm.loop() as windows:
            has_more.set(recording.has_window())
            windows.leave_unless(has_more & (piece.size == 0))
            text = self._spell(asm.call("forward", recording.take_window())[0][0].argmax())
            with asm.when(text.size > 0):
                piece.set(asm.cat(as_codes(" "), text)[asm.where(has_text, 0, 1) :])
                has_text.set(True)
        return writing.make_outputs(piece, has_more, asm.where(options["continues"] == 0, int(Ending.END_TOKEN), 0))

    def _spell(self, path: Array) -> Array:
        """A letter that lasts several frames counts once. The blank between two that are alike has an empty label."""
        letters = [list(map(ord, label)) for label in self.stored.read_labels()]
        codes, _ = Strings.of(letters).join(path[path != asm.shift(path, -1, -1)], path.room * max(map(len, letters)))
        return make_tidying()(texts.strip(codes)) if self.settings["tidy_spaces"] else texts.strip(codes)

    def compare(self, app: App, handler: Any, given: Any) -> tuple[Any, Any] | None:
        return writing.compare_text(app, given, handler.run(given))
