"""The keywords of `lowerkit.backend("qnn", ...)`, and the settings that the delegate gets for them."""

from dataclasses import dataclass
from functools import cache
from typing import Any

from executorch.backends.qualcomm.serialization import qc_schema as schema

from lowerkit import LowerkitError
from lowerkit.plugin import one_of, read_enumerated_shapes

SETTINGS_KEY = "qnn_compile_spec"
_CHIPS = {chip.name: info for chip, info in schema._soc_info_table.items()}


@dataclass(frozen=True)
class QnnOptions:
    # The file is compiled for this chip. The default is the Snapdragon 8 Gen 3.
    soc: str = "SM8650"
    # The sizes of dynamic dims, by name or by Dim: {"batch": [1, 4], ("height", "width"): [(224, 224), (240, 320)]}.
    enumerated_shapes: Any = None
    # Whether methods share their weights. Qualcomm's emulator cannot load such a file, so it then runs only on a chip.
    share_weights: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "soc", one_of("soc", self.soc, sorted(_CHIPS)))
        object.__setattr__(self, "enumerated_shapes", read_enumerated_shapes(self.enumerated_shapes))
        if not isinstance(self.share_weights, bool):
            raise LowerkitError(f"share_weights must be True or False, not {self.share_weights!r}")


def name_npu(soc: str) -> str:
    return f"Hexagon {_CHIPS[soc].htp_info.htp_arch.name}"


@cache
def write_settings(soc: str, *, shares_weights: bool = False) -> bytes:
    """Return the flatbuffer with which both the compiler and the device's delegate set QNN up."""
    from executorch.backends.qualcomm.serialization.qc_schema_serialize import option_to_flatbuffer

    npu = schema.QnnExecuTorchHtpBackendOptions(
        performance_mode=schema.QnnExecuTorchHtpPerformanceMode.kHtpBurst,
        precision=schema.QnnExecuTorchHtpPrecision.kHtpFp16,
        use_weight_sharing=shares_weights,
    )
    backend = schema.QnnExecuTorchBackendOptions(schema.QnnExecuTorchBackendType.kHtpBackend, htp_options=npu)
    errors_only = schema.QnnExecuTorchLogLevel.kLogLevelError
    return bytes(option_to_flatbuffer(schema.QnnExecuTorchOptions(_CHIPS[soc], backend, log_level=errors_only)))
