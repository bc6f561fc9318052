"""Every private name of TorchScript."""

from typing import Any

import torch
from torch.jit import ScriptModule

from lowerkit.upstream.pytorch import Op


def find_method(module: Any, name: str) -> Any:
    """Return the compiled method of a scripted or traced module, or None if it has none of that name."""
    return module._c._get_method(name) if module._c._has_method(name) else None


def read_op(node: Any) -> Op | None:
    """Return the op that a node of a TorchScript graph calls, if Python can call it too."""
    if node.schema() == "(no schema)":
        return None
    namespace, _, name = node.kind().partition("::")
    overload = torch._C.parse_schema(node.schema()).overload_name or "default"
    return getattr(getattr(getattr(torch.ops, namespace), name, None), overload, None)


def read_attributes(module: ScriptModule) -> dict[str, Any]:
    """Return the tensors and numbers that the module keeps outside its Python object, such as `training`."""
    compiled: Any = module._c
    kind: Any = torch._C.ConcreteModuleType.from_jit_type(compiled._type())
    held = {name: compiled.getattr(name) for name in kind.get_attributes()}
    return {name: value for name, value in held.items() if isinstance(value, torch.Tensor | int | float | None)}


def write_attributes(module: ScriptModule, attributes: dict[str, Any]) -> None:
    compiled: Any = module._c
    for name, value in attributes.items():
        compiled.setattr(name, value)


def name_of_class(held: Any) -> str:
    """Return the qualified name of a ScriptObject's class."""
    return str(held._type().qualified_name())
