"""Works out at lowering time what a normalization does with constants alone."""

from typing import Protocol

from torch import Tensor

from lowerkit.backends.kit.rules import refuse
from lowerkit.ir.batch_norm import scale_and_offset


class _Operand(Protocol):
    @property
    def data(self) -> Tensor | None:
        """The tensor, if it is a constant."""


def batch_norm_factors(
    weight: _Operand | None, bias: _Operand | None, mean: _Operand, variance: _Operand, eps: float
) -> tuple[Tensor, Tensor]:
    """Return the float32 scale and offset of each channel of a BatchNorm, from its rule's arguments.

    The op is declined unless all of them are constants.
    """
    return scale_and_offset(
        None if weight is None else _read_constant(weight),
        None if bias is None else _read_constant(bias),
        _read_constant(mean),
        _read_constant(variance),
        eps,
    )


def _read_constant(operand: _Operand) -> Tensor:
    if operand.data is None:
        refuse("its statistics or weights are computed at run time", kind="not_constant")
    return operand.data.float()
