"""A plugin's mistakes are named, and never pass in silence."""

import pytest
import torch
from torch import nn

import lowerkit
from harness import ops_on, reasons
from lowerkit import LowerkitError
from lowerkit.plugin import hookimpl
from toy import Toy

X = torch.randn(2, 4)


class Misspelt(Toy):
    @hookimpl
    def lowerkit_quantiser(self):
        return None


class Undecorated(Toy):
    def lowerkit_runner(self):
        return None


class WithoutCompile(Toy):
    lowerkit_compile = None


class WithoutSupport(Toy):
    lowerkit_op_support = None


class WithUnknownArgument(Toy):
    @hookimpl
    def lowerkit_runner(self, device_name):
        return None


@pytest.mark.parametrize(
    ("plugin", "message"),
    [
        (Misspelt, r"lowerkit_quantiser, which is not a hook.*Did you mean lowerkit_quantizer\?"),
        (Undecorated, "defines lowerkit_runner without the decorator"),
        (WithoutCompile, "'toy' lacks the hook lowerkit_compile"),
        (WithoutSupport, "'toy' lacks the hook lowerkit_op_support"),
        (WithUnknownArgument, "lowerkit_runner.*device_name"),
    ],
)
def test_a_hook_that_would_never_be_called_is_an_error(plugin, message):
    with pytest.raises(LowerkitError, match=message):
        lowerkit.lower(nn.ReLU(), X, [plugin()], verify=False)


def test_a_hook_of_a_later_release_may_be_marked_optional():
    class Ahead(Toy):
        @hookimpl(optionalhook=True)
        def lowerkit_teleport(self):
            return None

    program = lowerkit.lower(nn.ReLU(), X, [Ahead([torch.ops.aten.relu.default])], verify=False)
    assert ops_on(program, "toy") == ["relu"]


def test_an_exception_in_a_check_is_warned_of_once_and_the_op_falls_back():
    class Raising(Toy):
        @hookimpl
        def lowerkit_op_support(self, node):
            return node.no_such_attribute

    with pytest.warns(lowerkit.LowerkitWarning, match="'toy' has a bug.*aten.tanh.*AttributeError") as warned:
        program = lowerkit.lower(nn.Sequential(nn.Tanh(), nn.Tanh()), X, [Raising()])
    assert len([one for one in warned if one.category is lowerkit.LowerkitWarning]) == 1
    assert ops_on(program, "portable") == ["tanh", "tanh"]
    assert reasons(program, "toy")[0].startswith("a bug in the backend")
