"""The conformance tests fail when the quantizer is broken, and not only when a rule is."""

import pytest

from lowerkit.plugin import QParams
from lowerkit.testing import Conformance, RandomGraphs


@pytest.fixture
def clipping_quantizer(monkeypatch):
    """Cover half of each range. The program is still faithful to the quantized model, which is what is wrong."""
    covering = QParams.covering
    monkeypatch.setattr(QParams, "covering", lambda low, high, dtype: covering(low / 2, high / 2, dtype))


class Cases(Conformance):
    __test__ = False
    backend, quantize = "nxp", "int8"


class Random(RandomGraphs):
    __test__ = False
    backend, quantize = "nxp", "int8"


@pytest.mark.parametrize("case", ["linear", "convolution"])
def test_a_broken_quantizer_fails_a_case(case, clipping_quantizer):
    with pytest.raises(AssertionError, match="off the float one"):
        Cases().test_case(case)


@pytest.mark.slow
def test_a_broken_quantizer_fails_the_random_graphs(clipping_quantizer):
    with pytest.raises(AssertionError, match="off the float one"):
        Random().test_random_graphs()
