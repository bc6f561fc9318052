"""Every private name of torch that the core uses."""

# What it imports is passed on too.
# ruff: noqa: F401
# mypy: implicit-reexport

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, TypeAlias

import sympy
import torch
import torch._decomp
import torch.ao.quantization.fx._decomposed
import torch.export.dynamic_shapes as dynamic_shapes
from torch._dispatch.python import enable_python_dispatcher
from torch._export.verifier import TrainingIRVerifier
from torch._guards import detect_fake_mode
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensorMode, is_fake
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as untraced
from torch.utils._sympy.functions import FloorDiv, Mod, PythonMod
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.reference import PythonReferenceAnalysis

from lowerkit.upstream.trees import pytree

# An operator with its overload, such as `torch.ops.aten.linear.default`.
Op: TypeAlias = OpOverload
OpFamily: TypeAlias = OpOverloadPacket
QUANTIZE = torch.ops.quantized_decomposed.quantize_per_tensor.default
DEQUANTIZE = torch.ops.quantized_decomposed.dequantize_per_tensor.default
MODULO = (Mod, PythonMod)
# A function mode is given this descriptor's `__get__` for a read of `tensor.data`, and its `__set__` for an assignment.
DATA_ATTRIBUTE: Any = vars(torch._C.TensorBase)["data"]
_HAS_MKL_AND_ONEDNN = torch._C.has_mkl and torch._C._has_mkldnn


class EagerMode(TorchDispatchMode):
    """A mode that runs each op of real calls to a model, also those in the bodies of `cond` and its like."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Outside export, `cond` compiles its bodies, which Dynamo refuses to do under other modes.

    def run(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(func, HigherOrderOperator):
            args = [self._enter_in(x) if isinstance(x, torch.fx.GraphModule) else x for x in args]
            return func(*args, **(kwargs or {}))
        # Traced TorchScript holds a size in a tensor of a kind that reaches a mode as a plain number.
        if func is torch.ops.aten._local_scalar_dense.default and not isinstance(args[0], torch.Tensor):
            return args[0]
        return self.run(func, args, kwargs or {})

    def _enter_in(self, body: Callable[..., Any]) -> Callable[..., Any]:
        def call(*operands: Any) -> Any:
            with self:
                return body(*operands)

        return call


def schema(op: Any) -> Any:
    return op._schema


def is_composite(op: object) -> bool:
    """Return whether PyTorch itself defines `op` by other ops."""
    return isinstance(op, Op) and op._can_decompose()


def is_part_of_vmap(function: object) -> bool:
    """Return whether this is one of the calls with which export records that a `vmap` starts or ends."""
    return str(getattr(function, "__module__", "")).startswith("torch._functorch")


def is_part_of_a_derivative(function: object) -> bool:
    """Return whether this is the call with which export records that `torch.func.jvp` or its like ends."""
    return is_part_of_vmap(function) and getattr(function, "__name__", "") == "_unwrap_for_grad"


def python_definition(op: Op) -> Callable[..., Any] | None:
    """Return the CPU kernel of a custom op, if that is a Python function."""
    if definition := torch._library.custom_ops._maybe_get_opdef(op):
        return definition._backend_fns.get("cpu") or definition._init_fn
    namespace, _, name = op.name().partition("::")
    for key in ("CPU", "CompositeExplicitAutograd"):
        if namespace != "aten" and f"{namespace}/{name}/{key}" in torch.library._impls:
            return partial(op._op_dk, getattr(torch._C.DispatchKey, key))
    return None


def as_overloads(op: object) -> list[Op]:
    """Return the overloads that an op, a family of ops or a `torch.library.custom_op` stands for."""
    if isinstance(op, torch._library.custom_ops.CustomOpDef):
        return [op._opoverload]
    if isinstance(op, OpFamily):
        return [getattr(op, name) for name in op.overloads()]
    return [op] if isinstance(op, Op) else []


def reference_decomposition(op: Op) -> Callable[..., Any] | None:
    """Return PyTorch's definition of an op that it would normally run as one kernel."""
    return torch._decomp.decomposition_table.get(op)


def fake_mode_of(values: Sequence[Any]) -> FakeTensorMode:
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return detect_fake_mode(values) or FakeTensorMode(shape_env=ShapeEnv())


def composites_kept_whole() -> AbstractContextManager[Any]:
    """Let a dispatch mode see `linear` and its like, which the autograd layer would take apart."""
    return torch._C._AutoDispatchBelowAutograd()


@contextmanager
def as_when_exporting() -> Iterator[None]:
    """Have composites take their forms that allow symbolic sizes, and keep an LSTM from becoming an op of oneDNN."""
    mkldnn = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        with enable_python_dispatcher():
            yield
    finally:
        torch._C._set_mkldnn_enabled(mkldnn)


def compute(expr: sympy.Basic, symbols: dict[sympy.Symbol, Any]) -> Any:
    """A size expression in Python's operators, on numbers or on fx proxies."""
    return sympy_interp(PythonReferenceAnalysis, symbols, expr)


def map_dim_specs(function: Callable[..., Any], module: torch.nn.Module, args: Any, kwargs: Any, *shapes: Any) -> Any:
    """Return dynamic shapes for torch.export that have `function(input)` as each input's spec.

    If `shapes` are given, in any form that torch.export takes, the function also gets the input's spec in them.
    """
    bound: Any = dict(inspect.signature(module.forward).bind(*args, **kwargs).arguments)
    if shapes and not isinstance(shapes[0], dict):
        bound = type(shapes[0])(bound.values())
    return dynamic_shapes._tree_map_with_path(lambda _, *given: function(*given), bound, *shapes, tree_name="inputs")


def registered_in(module: torch.nn.Module) -> list[dict[str, Any]]:
    """Return the dicts in which the module keeps its parameters, its buffers and its submodules."""
    tables = [vars(module).get(name) for name in ("_parameters", "_buffers", "_modules")]
    return [table for table in tables if isinstance(table, dict)]  # Those of a scripted module are not dicts.


def shares_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    return torch._C._is_alias_of(a, b)  # type: ignore[attr-defined]


def multiply_by_transpose(x: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """Return `x @ rows.T` for two matrices. On x86 it uses oneDNN, which on AMD's CPUs is twice as fast as MKL."""
    is_for_onednn = x.dtype == rows.dtype == torch.float32 and len(x) > 1 and x.numel() > 0 and rows.numel() > 0
    if not (is_for_onednn and _HAS_MKL_AND_ONEDNN):
        return x @ rows.t()
    product: torch.Tensor = torch.ops.mkldnn._linear_pointwise(x, rows.contiguous(), None, "none", [], "")
    return product


def make_wrapper_tensor(cls: Any, like: torch.Tensor) -> Any:
    """Return an instance of a subclass of Tensor that has the dtype and the layout of `like`, and no memory."""
    return torch.Tensor._make_wrapper_subclass(cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype)


def storage_of(tensor: torch.Tensor) -> int:
    """Return a key that is the same for all views of a real or fake tensor."""
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)


def read_sparse_entries(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, bool]:
    """Return a sparse tensor's coordinates and values as they are stored, and whether they are coalesced."""
    coordinates = tensor.detach().to_sparse_coo()
    return coordinates._indices().clone(), coordinates._values().clone(), coordinates.is_coalesced()


def new_size(fake_mode: FakeTensorMode, largest: int) -> torch.SymInt:
    """Return a new dynamic size like those of the inputs, whose example is its largest value."""
    from torch._dynamo.source import ConstantSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic

    env: Any = fake_mode.shape_env
    source = ConstantSource(f"lowerkit_size{len(env.var_to_range)}")
    symbol = env.create_symbol(largest, source, DimDynamic.DYNAMIC)
    env.constrain_symbol_range(symbol, compiler_min=2, compiler_max=largest)
    size: torch.SymInt = env.create_symintnode(symbol, hint=largest, source=source)
    return size


def largest_size(size: Any) -> int:
    return size if isinstance(size, int) else int(size.node.shape_env.bound_sympy(size.node.expr).upper)


def call(op: Any, *arguments: Any) -> Any:
    """Call an op with all its arguments in the order of its schema."""
    keywords = {p.name: x for p, x in zip(schema(op).arguments, arguments, strict=True) if p.kwarg_only}
    return op(*arguments[: len(arguments) - len(keywords)], **keywords)
