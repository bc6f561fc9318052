"""Arguments that are mappings of a class that pytree does not know."""

from collections import UserDict

import pytest
import torch
from torch.export import Dim, ShapesCollection

import lowerkit
from harness import Fn


class Batch(UserDict):
    """This is read as a tokenizer's result is."""

    def __getattr__(self, name):
        try:
            return self.__dict__["data"][name]
        except KeyError:
            raise AttributeError(name) from None

    def to(self, device):
        return Batch({key: value.to(device) for key, value in self.items()})


def make_batch(length):
    return Batch(values_=torch.randn(length), extra=Batch(mask=torch.rand(length) > 0.5))


@pytest.mark.parametrize("is_by_tensor", [False, True])
def test_a_mapping_is_read_by_attribute_and_has_its_methods(is_by_tensor):
    model = Fn(lambda batch: batch.to("cpu").values_ * batch["extra"].mask)
    example, axes = make_batch(3), {0: Dim("length", max=8)}
    shapes = (({"extra": {"mask": axes}, "values_": axes},),)
    if is_by_tensor:
        shapes = ShapesCollection()
        shapes[example.values_] = shapes[example.extra.mask] = axes
    runner = lowerkit.load(lowerkit.lower(model.eval(), (example,), [], shapes).buffer)
    batch = make_batch(5)
    assert torch.equal(runner(batch), model(batch))
    assert torch.equal(runner(dict(batch)), model(batch))
