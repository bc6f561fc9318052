"""How `run` takes the labels of a zero-shot classifier, and makes a sentence of each."""

from collections.abc import Iterator, Mapping
from typing import Any

from lowerkit import assembly as asm
from lowerkit.assembly import Array, Number
from lowerkit.tasks.app import texts
from lowerkit.tasks.app.run_method import Option
from lowerkit.tasks.media.candidates import MOST_LABELS, PLACE

_MOST_BYTES = 32 * MOST_LABELS


def list_candidate_options(template: str) -> list[Option]:
    return [
        Option("candidate_labels", "", "The labels to choose from, with one on each line.", _MOST_BYTES),
        Option("hypothesis_template", template, f"The sentence that the model reads, with {PLACE} for the label."),
    ]


class Candidates:
    """The options of one call, checked.

    Attributes:
        count: The number of labels.
    """

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._labels, self._template = texts.strip(options["candidate_labels"]), options["hypothesis_template"]
        asm.require(self._labels.size > 0, "give candidate_labels, with one label on each line")
        breaks = (self._labels == ord("\n")).positions()
        self._borders, self.count = asm.cat(asm.array([-1]), breaks, asm.array([self._labels.size])), breaks.size + 1
        asm.require(self.count <= MOST_LABELS, f"candidate_labels may have {MOST_LABELS} labels")
        opening, closing = map(ord, PLACE)
        places = ((self._template == opening) & (asm.shift(self._template, 1, 0) == closing)).positions()
        asm.require(places.size == 1, f"hypothesis_template must have one {PLACE} for the label")
        self._place = places[0]

    def each_hypothesis(self) -> Iterator[tuple[Number, Array]]:
        """Yield once, for the body of a loop over the labels, a label's number and the code points of its sentence."""
        for number in asm.each(self.count):
            label = texts.strip(self._labels[self._borders[number] + 1 : self._borders[number + 1]])
            yield number, asm.cat(self._template[: self._place], label, self._template[self._place + len(PLACE) :])
