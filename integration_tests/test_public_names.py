"""What programs may rely on.

released_names.txt lists what has been released, and no tool writes it. All of it must still work.
public_names.txt lists what there is now, so that a new name shows in a diff. `nox -s docs` writes it.
"""

import dataclasses
import functools
import importlib
import inspect
from inspect import Parameter
from pathlib import Path

import pytest

import lowerkit
from lowerkit import plugin
from lowerkit.backends import hookspecs
from lowerkit.cli.main import main

CURRENT = Path(__file__).with_name("public_names.txt")
RELEASED = Path(__file__).with_name("released_names.txt")
# A module comes before the package that holds it, so that the first match is the right one.
MODULES = ("lowerkit.plugin", "lowerkit.testing", "lowerkit")
POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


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
    for name in sorted(MODULES):
        module = importlib.import_module(name)
        for key in module.__all__:
            yield from describe(f"{name}.{key}", getattr(module, key))
    for name, hook in vars(hookspecs).items():
        if name.startswith("lowerkit_"):
            yield describe_call(name, hook)
    for name, command in main.commands.items():
        yield f"$ lowerkit {name} {' '.join(flags_of(command))}"


def look_up(name):
    """Return the hook, object or member that a line names. Raise AttributeError if it is gone or no longer public."""
    if name.startswith("lowerkit_"):
        return getattr(hookspecs, name)
    module_name = next(module for module in MODULES if name.startswith(f"{module}."))
    module, path = importlib.import_module(module_name), name.removeprefix(f"{module_name}.").split(".")
    if path[0] not in module.__all__:
        raise AttributeError(path[0])
    return functools.reduce(getattr, path, module)


def parse_parameters(text):
    """Return the parameters that a line gives in brackets, such as "(self, path, *, weights=...)"."""
    stub = eval(f"lambda {text[1:-1]}: None")
    return list(inspect.signature(stub).parameters.values())


def signature_breaks(old, new):
    """Yield each way in which a call that fits the old parameters may not fit the new ones."""
    old_names = [parameter.name for parameter in old]
    kept = {parameter.name: parameter for parameter in new if parameter.name in old_names}
    for before in old:
        after = kept.get(before.name)
        if after is None:
            yield f"{before.name} is gone"
        elif after.kind != before.kind:
            yield f"{before.name} is now {after.kind.description}"
        elif before.kind in POSITIONAL and new.index(after) != old.index(before):
            yield f"{before.name} has moved"
        elif before.default is not Parameter.empty and after.default is Parameter.empty:
            yield f"{before.name} has lost its default"
    took_any_number = any(parameter.kind == Parameter.VAR_POSITIONAL for parameter in old)
    for added in new:
        if added.name in kept or added.kind in VARIADIC:
            continue
        if added.default is Parameter.empty:
            yield f"{added.name} is new and has no default"
        elif added.kind in POSITIONAL and took_any_number:
            yield f"{added.name} is new and takes the first of the variable arguments"


def breaks(line):
    """Return each way in which the code no longer keeps the promise of a released line."""
    if line.startswith("$"):
        _, _, command, *flags = line.split()
        if command not in main.commands:
            return [f"lowerkit {command} is gone"]
        return [f"lowerkit {command}: {flag} is gone" for flag in flags if flag not in flags_of(main.commands[command])]

    name = line.partition("(")[0]
    try:
        thing = look_up(name)
    except AttributeError:
        return [f"{name} is gone"]
    if name == line:
        return []
    old, new = parse_parameters(line.removeprefix(name)), list(inspect.signature(thing).parameters.values())
    if name.startswith("lowerkit_"):
        # Pluggy passes by name, and only what a plugin asks for. So a hook may gain any argument.
        return [f"{name}: {before.name} is gone" for before in old if before.name not in [after.name for after in new]]
    return [f"{name}: {fault}" for fault in signature_breaks(old, new)]


def released_breaks():
    return [fault for line in RELEASED.read_text(encoding="utf-8").splitlines() for fault in breaks(line)]


def test_every_released_name_hook_and_flag_still_works():
    assert released_breaks() == []


def test_the_list_of_public_names_is_current():
    assert list(current_lines()) == CURRENT.read_text(encoding="utf-8").splitlines(), "run nox -s docs"


def test_a_removed_name_member_hook_flag_or_command_is_found(monkeypatch):
    run = main.commands["run"]
    monkeypatch.setattr(plugin, "__all__", [name for name in plugin.__all__ if name != "require"])
    monkeypatch.delattr(lowerkit.Report, "to_html")
    monkeypatch.delattr(hookspecs, "lowerkit_runner")
    monkeypatch.setattr(run, "params", [parameter for parameter in run.params if parameter.name != "threads"])
    monkeypatch.delitem(main.commands, "bench")
    assert released_breaks() == [
        "lowerkit.Report.to_html is gone",
        "lowerkit.plugin.require is gone",
        "lowerkit_runner is gone",
        "lowerkit run: --threads is gone",
        "lowerkit bench is gone",
    ]


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("(a, b=..., *, c=...)", "(a=..., b=..., d=..., *, e=..., c=..., **more)", []),
        ("(a, b=...)", "(a)", ["b is gone"]),
        ("(a, b=...)", "(a, *, b=...)", ["b is now keyword-only"]),
        ("(a, b=...)", "(a, c=..., b=...)", ["b has moved"]),
        ("(a, b=...)", "(a, b)", ["b has lost its default"]),
        ("(a)", "(a, *, b)", ["b is new and has no default"]),
        ("(a, *rest)", "(a, b=..., *rest)", ["b is new and takes the first of the variable arguments"]),
    ],
)
def test_a_signature_may_only_gain_optional_parameters(old, new, expected):
    assert list(signature_breaks(parse_parameters(old), parse_parameters(new))) == expected


if __name__ == "__main__":
    CURRENT.write_text("".join(f"{line}\n" for line in current_lines()), encoding="utf-8")
