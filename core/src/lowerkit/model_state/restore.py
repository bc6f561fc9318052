"""Restores the user's model after export or verification has called it."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from lowerkit.model_state.snapshot import Snapshot
from lowerkit.upstream.pytorch import EagerMode, Op, pytree, schema, storage_of


@contextmanager
def restored_after_calls(models: Iterable[nn.Module], written: Iterable[torch.Tensor] = ()) -> Iterator["RestorePoint"]:
    """Let the block call the user's modules for inference, and then put back all that the calls have changed.

    Args:
        written: The tensors that are known to be the models' state.
    """
    restore_point = RestorePoint(models, written)
    with ExitStack() as stack:
        stack.callback(restore_point.restore)
        restore_point.set_eval_mode()
        stack.enter_context(torch.no_grad())
        stack.enter_context(_CopyBeforeWrite(restore_point))
        if any(isinstance(part, nn.MultiheadAttention) for part in restore_point.snapshot.modules):
            stack.enter_context(_NoFusedTransformer())
        yield restore_point


@contextmanager
def restored_after_tracing(model: nn.Module) -> Iterator["RestorePoint"]:
    """Do the same for a trace, which writes to no real tensor, but may leave fake ones wherever the model caches."""
    restore_point = RestorePoint([model])
    restore_point.snapshot.watch_caches_outside()
    try:
        restore_point.set_eval_mode()
        with torch.no_grad():
            yield restore_point
    finally:
        restore_point.restore()


def list_parts_in_training_mode(model: nn.Module) -> list[str]:
    """List the names of the outermost modules that are in training mode. The model's own name is empty."""
    names: list[str] = []
    for name, part in model.named_modules():
        is_training = getattr(part, "training", False)  # Frozen TorchScript has no mode.
        if is_training and not any(outer == "" or name.startswith(f"{outer}.") for outer in names):
            names.append(name)
    return names


class RestorePoint:
    """The models as they were at one moment: a snapshot of their attributes, and a copy of each tensor that changes."""

    def __init__(self, models: Iterable[nn.Module], written: Iterable[torch.Tensor] = ()) -> None:
        self.snapshot, self._state = Snapshot(models), list(written)
        self._paths: dict[int, str] = {}
        for path, tensor in self.snapshot.tensors.items():
            if _has_plain_storage(tensor):
                self._paths.setdefault(storage_of(tensor), path)
        # These are the storages that have been written to, each with a copy of its first contents.
        self._copies: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}
        for tensor in filter(_has_plain_storage, self._state):
            self._copy(tensor)
        self._state_storages = set(self._copies)

    def changed_attributes(self) -> list[str]:
        """List the paths of what the calls have changed so far, other than the known state."""
        state = {id(tensor) for tensor in self._state}
        state_paths = {f"{path}.data" for path, tensor in self.snapshot.tensors.items() if id(tensor) in state}
        changed = [
            path
            for path, old, _ in self.snapshot.list_changes()
            if id(old) not in state and path not in state_paths and path.rpartition(".")[2] != "training"
        ]
        changed += [self._paths[key] for key in self._copies if key not in self._state_storages]
        return list(dict.fromkeys(changed))

    def reset(self) -> None:
        """Put the models back as they were, so that the next call is their first."""
        self.restore()
        self.set_eval_mode()

    def set_eval_mode(self) -> None:
        # `eval()` is not called, since a model may override it to change its weights, as LoRA layers do.
        for module in self.snapshot.modules:
            module.training = False

    def restore(self) -> None:
        self.snapshot.restore()
        for storage, copy in self._copies.values():
            if storage.nbytes() != copy.nbytes():
                storage.resize_(copy.nbytes())
            storage.copy_(copy)

    def keep_contents(self, tensor: torch.Tensor) -> None:
        """Copy the tensor's memory if it is the models', since it is about to be written to."""
        if _has_plain_storage(tensor) and storage_of(tensor) in self._paths:
            self._copy(tensor)

    def _copy(self, tensor: torch.Tensor) -> None:
        if storage_of(tensor) not in self._copies:
            storage = tensor.untyped_storage()
            self._copies[storage_of(tensor)] = storage, storage.clone()


class _CopyBeforeWrite(EagerMode):
    """Tells the restore point of each write, so that only the tensors that change are copied."""

    def __init__(self, restore_point: RestorePoint) -> None:
        super().__init__()
        self._restore_point = restore_point

    def run(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for position, name in _list_written_arguments(op):
            for leaf in pytree.tree_leaves(args[position] if position < len(args) else kwargs.get(name)):
                if isinstance(leaf, torch.Tensor) and _may_write(op, name, args):
                    self._restore_point.keep_contents(leaf)
        return op(*args, **kwargs)


class _NoFusedTransformer(TorchFunctionMode):
    """Keeps `nn.Transformer` off its fused path, which returns zeros for padded tokens, and which export never takes.

    Any mode does that, and in this thread only, where `torch.backends.mha` would switch it off for every thread.
    """

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


# A batch norm updates these while it trains, although its schema does not say so.
_STATISTICS = ("running_mean", "running_var")


@cache
def _list_written_arguments(op: Op) -> list[tuple[int, str]]:
    return [
        (position, argument.name)
        for position, argument in enumerate(schema(op).arguments)
        if (argument.alias_info and argument.alias_info.is_write) or argument.name in _STATISTICS
    ]


def _may_write(op: Op, name: str, args: tuple[Any, ...]) -> bool:
    if name not in _STATISTICS:
        return True
    named = dict(zip((argument.name for argument in schema(op).arguments), args, strict=False))
    return bool(named.get("training", named.get("use_input_stats", schema(op).is_mutable)))


def _has_plain_storage(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided and tensor.is_cpu
