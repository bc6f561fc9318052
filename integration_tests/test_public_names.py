"""public_names.txt lists the public names and flags, so that a change shows in a diff. `nox -s docs` writes it."""

import dataclasses
import importlib
import inspect
from inspect import Parameter
from pathlib import Path

from lowerkit.backends import hookspecs
from lowerkit.cli.main import main

CURRENT = Path(__file__).with_name("public_names.txt")
MODULES = ("lowerkit", "lowerkit.plugin", "lowerkit.tasks", "lowerkit.tasks.recipe", "lowerkit.testing")


def describe_call(name, function):
    """Return the name with its parameters, without their annotations or the values of their defaults."""
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        default = Parameter.empty if parameter.default is Parameter.empty else ...
        parameters.append(parameter.replace(annotation=Parameter.empty, default=default))
    return f"{name}{inspect.Signature(parameters)}".replace("Ellipsis", "...")


def describe(name, thing):
    """Yield a line for a public object, and one for each public member that it defines."""
    if inspect.isfunction(thing) or dataclasses.is_dataclass(thing):
        yield describe_call(name, thing)
    else:
        yield name
    if inspect.isclass(thing) and thing.__module__.startswith("lowerkit"):
        for key, member in vars(thing).items():
            if key.startswith(("_", "test_")) or key in getattr(thing, "__dataclass_fields__", ()):
                continue
            yield describe_call(f"{name}.{key}", member) if inspect.isfunction(member) else f"{name}.{key}"


def flags_of(command):
    return [flag for parameter in command.params for flag in parameter.opts + parameter.secondary_opts]


def current_lines():
    for name in MODULES:
        module = importlib.import_module(name)
        for key in module.__all__:
            yield from describe(f"{name}.{key}", getattr(module, key))
    for name, hook in vars(hookspecs).items():
        if name.startswith("lowerkit_"):
            yield describe_call(name, hook)
    for name, command in main.commands.items():
        yield f"$ lowerkit {name} {' '.join(flags_of(command))}"


def test_the_list_of_public_names_is_current():
    assert list(current_lines()) == CURRENT.read_text(encoding="utf-8").splitlines(), "run nox -s docs"


if __name__ == "__main__":
    CURRENT.write_text("".join(f"{line}\n" for line in current_lines()), encoding="utf-8")
