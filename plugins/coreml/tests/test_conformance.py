import lowerkit
from lowerkit.testing import CASE_NAMES, Conformance, RandomGraphs


class TestCases(Conformance):
    backend, tolerance = "coreml", 1e-2
    delegated = CASE_NAMES - {"op_that_no_backend_has", "branch"}


class TestStatic(RandomGraphs):
    """In float32, where a wrong rule cannot pass for rounding."""

    backend = lowerkit.backend("coreml", precision="fp32")


class TestDynamic(TestStatic):
    dynamic = True
