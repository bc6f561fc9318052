from lowerkit.testing import Conformance, RandomGraphs


class TestCases(Conformance):
    backend, quantize = "nxp", "int8"
    delegated = ("convolution", "linear", "batch_norm_folded", "max_pool_ceil_mode", "softmax_over_channels")


class TestRandom(RandomGraphs):
    backend, quantize = "nxp", "int8"
