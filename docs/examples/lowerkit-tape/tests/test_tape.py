from lowerkit.testing import Conformance, RandomGraphs


class TestCases(Conformance):
    backend = "tape"
    delegated = ("linear", "dynamic_batch")


class TestRandom(RandomGraphs):
    backend = "tape"
