"""A failure can be repeated, since the root's conftest.py seeds whatever a test draws."""

import random

import numpy as np
import pytest
import torch


def draw():
    return random.random(), np.random.rand(), torch.rand(()).item()


AT_IMPORT = draw()


@pytest.fixture(scope="module")
def in_a_fixture():
    return draw()


def test_a_file_a_fixture_and_a_test_each_start_from_the_same_seed(in_a_fixture):
    assert AT_IMPORT == in_a_fixture == draw()
    assert AT_IMPORT[0] == random.Random(0).random()
