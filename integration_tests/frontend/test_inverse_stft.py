"""The inverse STFT, whose window is one row for all the channels."""

import pytest
import torch

from harness import check, ops_on


@pytest.mark.parametrize(("hop", "backend"), [(24, "xnnpack"), (2, "portable")])
def test_the_frames_of_several_channels_are_added_in_a_few_ops(hop, backend):
    def invert(spectrum):
        return torch.istft(torch.view_as_complex(spectrum), 64, hop, window=torch.hann_window(64))

    program = check(invert, (2, 33, 5, 2), backends=["xnnpack"])
    assert len(program.report.to_dict()["ops"]) < 64
    assert ("add" if backend == "xnnpack" else "index_put") in ops_on(program, backend)
