from hypothesis import given

from random_graphs import check_int8, examples


@given(examples(layered=True))
def test_random_graphs(example):
    check_int8(example, ["nxp"])
