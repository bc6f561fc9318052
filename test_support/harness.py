"""What the tests of every package share."""

import copy
from dataclasses import replace
from functools import partial

import torch
from torch import nn

import lowerkit
from lowerkit import assembly
from lowerkit.protocols import Lowerable, Plan
from lowerkit.testing import assert_agrees
from lowerkit.testing.apps import run_as_apps


class Fn(nn.Module):
    """A module from a function, with layers or without: `Fn(lambda m, x: m.fc(x), fc=...)`, `Fn(torch.relu)`."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function, self.has_layers = function, bool(layers)
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, *args):
        if self.has_layers:
            return self.function(self, *args)
        return self.function(*args)


def as_module(model):
    """Return a module in evaluation mode, from a module or a function."""
    return (model if isinstance(model, nn.Module) else Fn(model)).eval()


def trained(model):
    """Give the norms statistics and affine weights that matter, so that a dropped norm shows."""
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if "Norm" in type(model.get_submodule(name.rpartition(".")[0])).__name__ and tensor.is_floating_point():
                tensor.uniform_(0.5, 1.5)
    return model.eval()


def raising(error):
    """Return a function that raises the error, whatever it is given."""

    def fail(*args, **kwargs):
        raise error

    return fail


def inputs_from(*specs):
    """A tuple stands for a random float tensor of that shape."""
    return tuple(torch.randn(spec) if isinstance(spec, tuple) else spec for spec in specs)


def check(model, *specs, backends, more=(), tolerance=None, verify=False, **options):
    """Lower, without the net of verification unless asked, and compare a run of calls with PyTorch.

    The calls are made in this process, and then in each way that apps load a program.
    """
    model = as_module(model)
    calls = [inputs_from(*call) for call in (specs, *more)]
    program = lowerkit.lower(model, calls[0], backends=backends, verify=verify, **options)
    reference = copy.deepcopy(model)
    with torch.no_grad():
        wanted = [copy.deepcopy(reference(*copy.deepcopy(call))) for call in calls]
    assert_agrees([program(*copy.deepcopy(call)) for call in calls], wanted, tolerance)
    assert_agrees_in_apps(program, calls, wanted, tolerance, options.get("device"))
    return program


def assert_agrees_in_apps(program, calls, wanted, tolerance=None, device=None):
    for way, results in run_as_apps(program, calls, device):
        try:
            assert_agrees(results, wanted, tolerance)
        except AssertionError as error:
            error.add_note(f"The program was {way}.")
            raise


def ops_on(program, backend):
    """Return the short names of the ops that ran there, in order."""
    ops = program.report.to_dict()["ops"]
    return [op["op"].removeprefix("aten.").split(".")[0] for op in ops if op["backend"] == backend]


def partitions(program):
    return program.report.to_dict()["partitions"]


def reasons(program, backend):
    return [op["reasons"][backend] for op in program.report.to_dict()["ops"] if backend in op["reasons"]]


class Linked(Lowerable):
    """Methods for `lower`, with routines that call them."""

    def __init__(self, methods, routines):
        self._methods, self._routines = methods, routines

    def plan(self, given, verify):
        link = partial(assembly.link, self._routines)
        return Plan(replace(given, module=self._methods), verify, link=link, callers=tuple(self._routines))
