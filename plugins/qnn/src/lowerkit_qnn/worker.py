"""The process in which Qualcomm's validator and compiler run, so that their prints and crashes stay in it.

It is run as a script, with the paths of the libraries, and imports neither torch nor lowerkit. Each request on
standard input is a pickle of a function's name and its arguments, and is answered with a pickle of the result.
`describe.py` says how a graph is given.
"""

import ctypes
import os
import pickle
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

_ROLES = {"input": "APP_WRITE", "output": "APP_READ", "constant": "STATIC", "result": "NATIVE"}
_DTYPES = {"float32": "FLOAT_32", "float16": "FLOAT_16", "int32": "INT_32", "uint32": "UINT_32", "bool": "BOOL_8"}
_QUANTIZED_DTYPES = {
    "uint8": "UFIXED_POINT_8",
    "uint16": "UFIXED_POINT_16",
    "int8": "SFIXED_POINT_8",
    "int32": "SFIXED_POINT_32",
}


def main() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What the libraries print must not get between the answers.
    for path in sys.argv[1:]:
        ctypes.CDLL(path)
    functions: dict[str, Any] = {"start": start, "validate": validate, "compile": compile_graphs}
    with open(0, "rb") as requests:
        while requests.peek(1):
            name, *arguments = pickle.load(requests)
            pickle.dump(functions[name](*arguments), answers)
            answers.flush()
    os._exit(0)


def start(settings: bytes) -> str | None:
    """Return the version of QNN, or None if it refuses the settings."""
    return _import_adaptor().GetQnnSdkBuildId(sys.argv[1]) if _open(settings) else None


def validate(settings: bytes, tensors: Sequence[Any], ops: Sequence[Any]) -> bool:
    built = _build(tensors, ops)
    return bool(_open(settings).IsNodeSupportedByBackend([op.GetOpWrapper() for op in built]))


def compile_graphs(settings: bytes, graphs: Mapping[str, tuple[Sequence[Any], Sequence[Any]]]) -> bytes:
    """Return the payload, which is empty if the compiler fails."""
    manager, built = _open(settings), [_build(tensors, ops) for tensors, ops in graphs.values()]
    manager.InitContext(list(graphs))
    payload = bytes(manager.Compile(list(graphs), [[op.GetOpWrapper() for op in ops] for ops in built]))
    ctypes.CDLL(None).fflush(None)  # The log has what the compiler tells of the cost.
    return payload


def _import_adaptor() -> Any:
    return import_module("executorch.backends.qualcomm.python.PyQnnManagerAdaptor")


@cache
def _open(settings: bytes) -> Any:
    manager = _import_adaptor().QnnManager(settings)
    return None if manager.InitBackend().value else manager


def _build(tensors: Sequence[Any], ops: Sequence[Any]) -> list[Any]:
    qnn, by_name, built = _import_adaptor(), {}, []
    for name, role, dtype, shape, encoding, data in tensors:
        kind, is_constant = getattr(qnn, f"QNN_TENSOR_TYPE_{_ROLES[role]}"), role == "constant"
        if data is None:  # The validator is not sent a constant's data.
            data = np.zeros(shape if is_constant else 0, dtype)
        own_dtype = _find_dtype(dtype, _QUANTIZED_DTYPES if encoding else _DTYPES)
        by_name[name] = qnn.TensorWrapper(
            name, kind, own_dtype, *_build_encoding(encoding), len(shape), list(shape), [], data, is_constant
        )
    for kind, inputs, result, params in ops:
        op = qnn.PyQnnOpWrapper(f"{kind}_{result}", "qti.aisw", kind)
        op.AddInputTensors([by_name[name] for name in inputs])
        op.AddOutputTensors([by_name[result]])
        _add_params(op, params)
        built.append(op)
    return built


def _add_params(op: Any, params: Mapping[str, Any]) -> None:
    for name, value in params.items():
        if value.ndim:
            op.AddTensorParam(name, _find_dtype(value.dtype.name), value.ndim, list(value.shape), value, True)
        else:
            op.AddScalarParam(name, _find_dtype(value.dtype.name), {"data": value.item()})


def _build_encoding(encoding: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    qnn = _import_adaptor()
    if "axis" in encoding:
        pairs = np.array([(scale, 0) for scale in encoding["scales"]], [("scale", np.float32), ("offset", np.int32)])
        return qnn.QNN_QUANTIZATION_ENCODING_AXIS_SCALE_OFFSET, {"axis": encoding["axis"], "scale_offset": pairs}
    kind = qnn.QNN_QUANTIZATION_ENCODING_SCALE_OFFSET if encoding else qnn.QNN_QUANTIZATION_ENCODING_UNDEFINED
    return kind, dict(encoding)


def _find_dtype(name: str, table: Mapping[str, str] = _DTYPES) -> Any:
    return getattr(_import_adaptor(), f"QNN_DATATYPE_{table[name]}")


if __name__ == "__main__":
    main()
