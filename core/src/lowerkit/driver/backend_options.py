"""Finds the mistakes in the backends' options that show only once the methods have graphs.

A backend may serve several methods, so its options are held against all of those together.
"""

from collections.abc import Sequence

from lowerkit.backends.backend import Backend
from lowerkit.driver.method import Prepared
from lowerkit.errors import LowerkitError
from lowerkit.ir.quantized import DEQUANTIZE
from lowerkit.settings import AUTO, INT8


def check_backend_options(methods: Sequence[Prepared]) -> None:
    for backend in dict.fromkeys(backend for method in methods for backend in method.backends):
        served = [method for method in methods if backend in method.backends]
        _require_enumerated_dims(backend, served)
        graphs = [graph for method in served for graph in (method.context.exported, method.graph)]
        backend.skip.require_matches([op for graph in graphs for op in graph.ops()])
        if backend.needs_int8 and not any(map(_has_int8, served)):
            raise LowerkitError(
                f"backend {backend.name!r} has only the mode int8. Pass quantize='int8' and calibration=, an iterable "
                "of typical inputs, or lower a model that PT2E has quantized"
            )


def _require_enumerated_dims(backend: Backend, methods: Sequence[Prepared]) -> None:
    known = sorted({name for method in methods for name in method.context.dims.names.values()})
    for names in backend.enumerated_sizes():
        if unknown := [name for name in names if name not in known]:
            advice = f"Its dynamic dims: {', '.join(known)}" if known else "Make a dim dynamic with dynamic_shapes"
            raise LowerkitError(
                f"backend {backend.name!r} is given enumerated sizes for {unknown[0]!r}, but the model has no "
                f"dynamic dim of that name. {advice}"
            )


def _has_int8(method: Prepared) -> bool:
    """Return whether the method will have int8 tensors, because lowerkit quantizes it or the user has."""
    if settings := method.request.quantize:
        return not settings.modes.isdisjoint({INT8, AUTO})
    return any(op.target is DEQUANTIZE for op in method.context.exported.ops())
