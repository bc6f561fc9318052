import torch

from lowerkit.testing import CASE_NAMES, Conformance, RandomGraphs


class TestCases(Conformance):
    backend = "xnnpack"
    delegated = CASE_NAMES - {"op_that_no_backend_has", "branch"}


class TestStatic(RandomGraphs):
    backend = "xnnpack"


class TestDynamic(TestStatic):
    dynamic = True


class TestFloat16(TestStatic):
    dtype = torch.float16


class TestInt8(TestStatic):
    quantize = "int8"


class TestInt8AtDynamicSizes(TestDynamic):
    quantize = "int8"


class TestDynamicInt8(TestDynamic):
    quantize = "int8-dynamic"
