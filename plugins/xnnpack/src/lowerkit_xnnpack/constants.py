"""Decides where each constant of a graph is stored, so that every build of the runtime finds it.

XNNPACK copies the weights and biases of layers into its own layout while a program loads, which it calls packing.
It reads any other constant in place, on each call. ExecuTorch 1.5.1 does not allow for that: with the weight cache of
its Android and Apple builds it frees all named data after loading, and any build frees the payload. So:

- What XNNPACK packs is named data, which methods share and which can move to a .ptd.
- Any other tensor is an argument of the delegate call, which the runtime keeps.
- A single number is in the payload, where XNNPACK can fuse it, and the core stores that payload so that it stays.

Float16 is the exception. Where a CPU lacks a float16 kernel, XNNPACK converts the graph's float16 constants and tells
the weight cache, through a function pointer that ExecuTorch leaves unset. A graph without named data has no cache.
So a graph with a float16 weight has all its weights in the payload, and any other float16 constant is an argument.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import torch
from executorch.backends.xnnpack.serialization import xnnpack_graph_schema as schema

from lowerkit.plugin import Deferred, QParams, Stored, content_key, example, in_order, qparams_of
from lowerkit_xnnpack.fuse import WEIGHTED

# The offset of a constant that is named data.
_NOT_IN_PAYLOAD = 0xFFFFFFFFFFFFFFFF
# Constants are aligned to this, and XNNPACK's kernels may read this far past the end of one.
_ALIGNMENT = 16


@dataclass(frozen=True)
class _Name:
    """The key of a tensor in the named data."""

    key: str
    data: torch.Tensor | Deferred


class Constants:
    """The constants of one graph, each in its place.

    Attributes:
        outputs: The outputs of a copy of the graph, in which no constant is both packed and read in place.
        arguments: The new inputs of that graph, each with the tensor that it must be given.
        table: The graph's `constant_data`, which `store` and `store_scales` fill, with `payload` and `named_data`.
        reads_payload: Whether XNNPACK will read a constant in the payload while it runs.
    """

    def __init__(self, outputs: Sequence[Stored], free_arguments: int) -> None:
        self.table = [schema.ConstantDataOffset(0, 0)]  # Index 0 stands for no data.
        self.payload = bytearray()
        self.named_data: dict[str, torch.Tensor | Deferred] = {}

        nodes = list(in_order(outputs))
        self._digest = cache(lambda node: content_key(_values(node)))
        read_in_place = [x for node in nodes for x in _unpacked_inputs(node) if x.data is not None]
        self.arguments: dict[Stored, torch.Tensor] = {}
        # A payload that holds weights is too large to be kept for the sake of a single number.
        has_float16 = any(node.data is not None and node.dtype == torch.float16 for node in nodes)
        copies = self._make_arguments(read_in_place, free_arguments, numbers_too=has_float16)
        in_payload = [node for node in read_in_place if node not in copies]
        self.reads_payload = bool(in_payload)
        packed = [x for node in filter(_packs_constants, nodes) for x in node.inputs[1:]]
        self._uses_names = not any(node.dtype == torch.float16 for node in (*packed, *in_payload))
        # By digest, how the first layer with that weight packs it.
        self._packings: dict[str, str] = {}
        for node in filter(_packs_constants, nodes):
            self._packings.setdefault(self._digest(node.inputs[1]), _packing(node))
        self._packed: dict[tuple[Stored, str], Stored] = {}
        self._names: dict[Stored, _Name] = {}

        for node in nodes:
            if node.inputs:
                unpacked = [copies.get(x, x) for x in _unpacked_inputs(node)]
                copies[node] = replace(node, inputs=(*unpacked, *self._packed_inputs(node)))
        self.outputs = [copies[node] for node in outputs]

    def store(self, node: Stored) -> int:
        """Store a constant of the copied graph, and return its index in `table`."""
        if node in self._names:
            return self._add_named(self._names[node])
        return self._add_to_payload(_values(node))

    def store_scales(self, scales: torch.Tensor) -> int:
        """Store the scales of a quantized weight, which XNNPACK packs with it."""
        if self._uses_names:
            return self._add_named(self._name(content_key(scales), scales))
        return self._add_to_payload(scales)

    def _make_arguments(self, constants: Sequence[Stored], limit: int, *, numbers_too: bool) -> dict[Stored, Stored]:
        """Return the input that stands for each constant. Past the limit, the smallest stay in the payload."""
        inputs: dict[object, Stored] = {}
        replaced = {}
        for node in sorted(constants, key=_count_elements, reverse=True):
            if _count_elements(node) == 1 and not numbers_too:
                continue
            identity = (self._digest(node), node.shape, node.dtype, node.qparams)
            if identity not in inputs and len(inputs) < limit:
                inputs[identity] = Stored("Input", node.shape, node.dtype, qparams=node.qparams)
                self.arguments[inputs[identity]] = _values(node)
            if identity in inputs:
                replaced[node] = inputs[identity]
        return replaced

    def _packed_inputs(self, layer: Stored) -> list[Stored]:
        """Return nodes for the layer's weight and bias that only layers which pack alike share.

        The weight cache serves every program in the process, and finds a packed weight by the keys of the weight and
        the bias alone. So these must tell packings apart. But it finds the keys by the data's address, and in a program
        that was loaded from memory, equal bytes have one address. So a weight has only one key in a graph, which tells
        its first packing, and a layer that packs it in another way gets a bias that tells which.
        """
        if not _packs_constants(layer):
            return []
        _, weight, *rest = layer.inputs
        packing = _packing(layer)
        packed = [self._packed_copy(node, packing) for node in (weight, *rest)]
        is_first_packing = packing == self._packings[self._digest(weight)]
        if is_first_packing or layer.kind not in WEIGHTED or not self._uses_names:
            return packed

        if rest:
            bias = replace(rest[0])
        else:
            channels = example(weight.shape[0])
            bias = Stored("Constant", (channels,), layer.dtype, data=torch.zeros(channels, dtype=layer.dtype))
        # The runtime ignores the bytes behind the bias.
        marked = torch.cat([_bytes_of(_values(bias)), torch.tensor(list(packing.encode()), dtype=torch.uint8)])
        self._names[bias] = self._name(content_key(marked), marked)
        return [packed[0], bias]

    def _packed_copy(self, node: Stored, packing: str) -> Stored:
        if (node, packing) not in self._packed:
            copy = self._packed[node, packing] = replace(node)
            if self._uses_names:
                self._names[copy] = self._name(self._digest(node), _deferred(node))
        return self._packed[node, packing]

    def _name(self, digest: str, data: torch.Tensor | Deferred) -> _Name:
        return _Name(digest + self._packings.get(digest, ""), data)

    def _add_named(self, name: _Name) -> int:
        self.named_data[name.key] = name.data
        self.table.append(schema.ConstantDataOffset(_NOT_IN_PAYLOAD, name.data.nbytes, name.key))
        return len(self.table) - 1

    def _add_to_payload(self, data: torch.Tensor) -> int:
        # With None the key is left out. The runtime would look an empty one up, and crash.
        self.table.append(schema.ConstantDataOffset(len(self.payload), data.nbytes, None))
        self.payload += _bytes_of(data).numpy().data
        self.payload += bytes(-data.nbytes % _ALIGNMENT + _ALIGNMENT)
        return len(self.table) - 1


def _packs_constants(node: Stored) -> bool:
    """Return whether XNNPACK copies all but the first of the node's inputs while it loads."""
    is_product = node.kind in (*WEIGHTED, "BatchMatrixMultiply")
    return is_product and all(operand.data is not None for operand in node.inputs[1:])


def _unpacked_inputs(node: Stored) -> tuple[Stored, ...]:
    return node.inputs[:1] if _packs_constants(node) else node.inputs


def _packing(layer: Stored) -> str:
    """Return a digest of everything but the weight's and the bias's bytes that may decide how they are packed."""
    x, weight = layer.inputs[:2]
    scales = None if weight.scales is None else content_key(weight.scales)
    qparams: tuple[QParams | None, ...] | None = None
    if layer.dtype == torch.int8:
        qparams = (qparams_of(x), layer.qparams)
    elif layer.dtype == torch.uint8:
        qparams = (qparams_of(x), layer.qparams, weight.qparams)
    how = (layer.kind, layer.params, x.kind == "RoundRows", weight.shape, weight.dtype, scales, qparams)
    return hashlib.sha256(repr(how).encode()).hexdigest()[:16]


def _values(node: Stored) -> torch.Tensor:
    return node.scaled().to(node.dtype)


def _deferred(node: Stored) -> torch.Tensor | Deferred:
    """A weight into which something was folded is multiplied out only while it is written."""
    assert node.data is not None
    return Deferred(node.data.nbytes, lambda: _values(node)) if node.factors else node.data


def _bytes_of(data: torch.Tensor) -> torch.Tensor:
    return data.detach().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)


def _count_elements(node: Stored) -> int:
    assert node.data is not None
    return node.data.numel()
