import pytest
import torch
from hypothesis import given

from random_graphs import check_example, examples


@pytest.mark.parametrize(
    "kind", [{}, {"dynamic": True}, {"dtype": torch.float16}], ids=["static", "dynamic", "float16"]
)
def test_random_graphs(kind):
    @given(examples(**kind))
    def run(example):
        check_example(example, ["xnnpack"])

    run()
