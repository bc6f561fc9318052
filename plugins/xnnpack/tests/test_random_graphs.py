import pytest
import torch
from hypothesis import given

from random_graphs import check_example, check_int8, examples


@pytest.mark.parametrize(
    "kind", [{}, {"dynamic": True}, {"dtype": torch.float16}], ids=["static", "dynamic", "float16"]
)
def test_random_graphs(kind):
    @given(examples(**kind))
    def run(example):
        check_example(example, ["xnnpack"])

    run()


@pytest.mark.parametrize(("mode", "dynamic"), [("int8", False), ("int8", True), ("int8-dynamic", True)])
def test_quantized_random_graphs(mode, dynamic):
    @given(examples(layered=True, dynamic=dynamic))
    def run(example):
        check_int8(example, ["xnnpack"], mode)

    run()
