from lowerkit.testing import CASE_NAMES, Conformance, RandomGraphs

FALL_BACK = {
    "avg_pool_divisor",
    "branch",
    "dynamic_batch",
    "dynamic_width",
    "max_pool_dilated",
    "op_that_no_backend_has",
}


class TestCases(Conformance):
    backend, tolerance = "qnn", 1e-2
    delegated = CASE_NAMES - FALL_BACK


class TestInt8(RandomGraphs):
    backend, quantize = "qnn", "int8"
