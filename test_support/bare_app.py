"""Calls a task's file as an app does: through ExecuTorch's own Module, with nothing of lowerkit in between."""

from dataclasses import replace
from functools import partial

import torch
from executorch.extension.pybindings import portable_lib

import lowerkit
from lowerkit import assembly
from lowerkit.protocols import Findings, Lowerable
from lowerkit.runtime.plugins import choose_options
from lowerkit.tasks.app.methods import AppMethods
from lowerkit.tasks.stored import read_task
from lowerkit.upstream import runtime


def as_tensor(text):
    data = text if isinstance(text, bytes) else text.encode()
    return torch.tensor(list(data or b"\0"), dtype=torch.uint8)


def as_text(tensor):
    return bytes(tensor.tolist()).rstrip(b"\0").decode()


class BareApp:
    """With a `suffix`, it calls one of the variants that `lower_variants` has made."""

    def __init__(self, pte, stored=None, suffix=""):
        self._pte = pte if isinstance(pte, bytes) else pte.read_bytes()
        self._suffix, stored = suffix, stored or read_task(self._pte, "the file")
        self.option_names = [option["name"] for option in stored.settings["run"]["options"]]
        runtime.open_program(self._pte)  # This starts the thread pool.
        self._module = portable_lib._load_for_executorch_from_buffer(self._pte)

    def call(self, method, *inputs):
        with runtime.delegate_options(choose_options()):  # A Module loads a method at its first call.
            return self._module.run_method(method + self._suffix, inputs)

    @property
    def labels(self):
        return as_text(self.call("labels")[0]).split("\n")

    @property
    def defaults(self):
        return dict(zip(self.option_names, self.call("defaults") if self.option_names else [], strict=True))

    def run(self, given, **options):
        inputs = self.defaults
        for name, value in options.items():
            if isinstance(value, int | float):
                value = inputs[name].new_tensor([value])
            inputs[name] = as_tensor(value) if isinstance(value, str) else value
        return self.call("run", as_tensor(given) if isinstance(given, str | bytes) else given, *inputs.values())

    def stream(self, given, **options):
        """Yield the pieces of a text, and then set `ending`. Whisper also sets `times` for each."""
        nothing = "" if isinstance(given, str | bytes) else given.new_zeros((1, 1, 3) if given.dim() == 3 else 1)
        more = True
        while more:
            piece, more, ending, *self.times = self.run(given, **options)
            given, self.ending = nothing, int(ending)
            yield as_text(piece)

    def write(self, given, **options):
        return "".join(self.stream(given, **options))


class _Variants(Lowerable):
    def __init__(self, task, routines):
        self._task, self._routines = task, routines

    def plan(self, given, verify):
        link = partial(assembly.link, self._routines)
        return replace(self._task.plan(given, verify), link=link, check=lambda _: Findings())


def lower_variants(task, variants):
    """Lower a task once, with a `run` for each of these stored tasks. Return a function that makes an app of one."""
    apps = [AppMethods(task.run_method, stored) for stored in variants]
    wanted = ("run", "defaults", "labels")
    routines = {f"{name}{n}": one for n, app in enumerate(apps) for name, one in app.routines.items() if name in wanted}
    pte = lowerkit.lower(_Variants(task, routines), verify=False).buffer
    return lambda number: BareApp(pte, apps[number].stored, str(number))
