"""What programs may rely on. A line of public_names.txt may be added or gain an optional argument, and no more."""

import dataclasses
import importlib
import inspect
from pathlib import Path

from lowerkit import hookspecs
from lowerkit.cli.main import main

PINNED = Path(__file__).with_name("public_names.txt")


def called(name, function):
    def plain(parameter):
        default = parameter.default if parameter.default is parameter.empty else ...
        return parameter.replace(annotation=parameter.empty, default=default)

    parameters = map(plain, inspect.signature(function).parameters.values())
    return f"{name}{inspect.Signature(list(parameters))}".replace("Ellipsis", "...")


def described(name, thing):
    if inspect.isfunction(thing) or dataclasses.is_dataclass(thing):
        yield called(name, thing)
    else:
        yield name
    if inspect.isclass(thing) and thing.__module__.startswith("lowerkit"):
        for key, member in vars(thing).items():
            if not key.startswith(("_", "test_")) and key not in getattr(thing, "__dataclass_fields__", ()):
                yield from described(f"{name}.{key}", member) if inspect.isfunction(member) else [f"{name}.{key}"]


def surface():
    for name in ("lowerkit", "lowerkit.plugin", "lowerkit.testing"):
        module = importlib.import_module(name)
        for key in module.__all__:
            yield from described(f"{name}.{key}", getattr(module, key))
    yield from (called(name, hook) for name, hook in vars(hookspecs).items() if name.startswith("lowerkit_"))
    for name, command in main.commands.items():
        yield f"$ lowerkit {name} " + " ".join(flag for one in command.params for flag in one.opts + one.secondary_opts)


def test_the_public_names_and_signatures_are_as_pinned():
    assert list(surface()) == PINNED.read_text(encoding="utf-8").splitlines()


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in surface()), encoding="utf-8")
