"""The chips, and the limits of the Neutron NPU in each."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    # NXP's converter knows the chip by this name.
    name: str
    # This is the number of multiply-adds in one step. Channels are padded to a multiple of it.
    macs: int
    # This is all that the chip has, which the application shares.
    sram_bytes: int
    max_window: int = 4096  # This bounds a kernel's side, a stride and a dilation.
    max_weights_per_output: int = 65535
    max_transposed_stride: int = 2
    softmax_channels: int = 2040
    softmax_positions: int = 4096
    softmax_values: int = 524288
    resize_factors: tuple[int, ...] = (1, 2, 4, 8)


TARGETS = {target.name: target for target in [Target("imxrt700", macs=8, sram_bytes=7_500_000)]}
