"""Holds what a detector's file finds against what the model's library finds."""

import numpy as np
import torch

import lowerkit
from bare_app import BareApp


class DetectorFile:
    """Asks both the pipeline and, as an app does, the method `run`."""

    def __init__(self, program, facts=None):
        """It takes a program, or the bytes of one with its report's facts."""
        pte, self.facts = (program, facts) if facts else (program.buffer, program.report.to_dict())
        self.app, self.pipeline = BareApp(pte), lowerkit.pipeline(pte)

    def detect(self, image, **options):
        """Return a row for each object: its label's number, its score and its edges. Both must give the same."""
        labels, scores, boxes = self.app.run(torch.from_numpy(np.array(image)), **options)
        names, got = self.app.labels, as_rows(labels, scores, boxes)
        rows = [[names.index(x["label"]), x["score"], *x["box"].values()] for x in self.pipeline(image, **options)]
        torch.testing.assert_close(got, torch.tensor(rows).reshape(-1, 6))
        return got


def as_rows(labels, scores, boxes):
    return torch.cat([labels[:, None].float(), scores[:, None], boxes], dim=1).detach()


def share_matched(got, wanted, score, pixels):
    """Return the share of the rows of both that have a twin in the other: the label, and nearly its score and edges."""
    are_twins = ((got[:, None] - wanted).abs() <= torch.tensor([0, score, *[pixels] * 4])).all(-1)
    return float(torch.cat([are_twins.any(0), are_twins.any(1)]).float().mean())


def list_backends_of_convolutions(facts):
    return {op["backend"] for op in facts["ops"] if "conv" in op["op"]}
