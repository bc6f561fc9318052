import pytest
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


class TestFloat16Mode(TestDynamic):
    quantize = "fp16"


@pytest.mark.slow
@pytest.mark.usefixtures("emulator")
class TestCasesOnArm(TestCases):
    device = "emulated:cortex-a76"


@pytest.mark.slow
@pytest.mark.usefixtures("emulator")
class TestRandomGraphsOnArm(TestDynamic):
    device = "emulated:cortex-a76"


class TestFloat16CasesOnArm(TestCasesOnArm):
    quantize = "fp16"


class TestFloat16CasesOnArmWithoutFloat16(TestFloat16CasesOnArm):
    device = "emulated:cortex-a53"


class TestInt8OnArm(TestRandomGraphsOnArm):
    quantize = "int8"
    device = "emulated:cortex-a710"
