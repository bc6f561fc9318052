"""Turns UTF-8 into code points and back."""

import numpy as np
import torch

from lowerkit import assembly as asm
from lowerkit.assembly import Array
from lowerkit.tasks.tokenization.tables import CODE_POINTS

REPLACEMENT = 0xFFFD
_BYTES = np.arange(256)
# For each first byte, these have the length of its character, or 0 if it can start none, and its own bits.
_LENGTHS = np.select([_BYTES < 0x80, _BYTES < 0xC2, _BYTES < 0xE0, _BYTES < 0xF0, _BYTES < 0xF5], [1, 0, 2, 3, 4])
_BITS = _BYTES & np.array([0, 0x7F, 0x1F, 0x0F, 0x07])[_LENGTHS]
# The second byte lies in this range, which rules out surrogates, needless bytes and numbers past Unicode's last.
_LEAST_SECOND = np.select([_LENGTHS < 2, _BYTES == 0xE0, _BYTES == 0xF0], [0x100, 0xA0, 0x90], 0x80)
_MOST_SECOND = np.select([_BYTES == 0xED, _BYTES == 0xF4], [0x9F, 0x8F], 0xBF)


def scan(data: Array) -> tuple[Array, Array]:
    """Return the place at which each character starts, and whether it is whole.

    Of malformed bytes, each longest start of a character counts as one, as Unicode recommends and Rust does it.
    """
    wanted, second = asm.constant(_LENGTHS)[data], asm.shift(data, 1, 0)
    continues = (data & 0xC0) == 0x80
    has_two = (second >= asm.constant(_LEAST_SECOND)[data]) & (second <= asm.constant(_MOST_SECOND)[data])
    has_three = has_two & (wanted >= 3) & asm.shift(continues, 2, False)
    has_four = has_three & (wanted == 4) & asm.shift(continues, 3, False)
    is_inside = asm.shift(has_two, -1, False) | asm.shift(has_three, -2, False) | asm.shift(has_four, -3, False)
    starts = (~is_inside).positions()
    ends = asm.cat(starts, asm.array([data.size])).narrow(1, None, starts.room)
    return starts, ends - starts == wanted[starts]


def decode(data: Array) -> tuple[Array, Array]:
    """Return the code points of int32 bytes, with U+FFFD for malformed ones, and the place at which each starts."""
    codes, places = asm.variable(data), asm.arange(data.size, data.room)
    with asm.when((data >> 7).to(torch.bool).any()):
        starts, is_whole = scan(data)
        first, payload = data[starts], data & 0x3F
        bits = asm.constant(_BITS)[first]
        for ahead in (1, 2, 3):
            bits = bits * 64 + asm.shift(payload, ahead, 0)[starts]
        codes.set(asm.where(is_whole, bits >> asm.constant(6 * (4 - _LENGTHS))[first], REPLACEMENT))
        places.set(starts)
    return codes, places


def encode(codes: Array, room: int, message: str = "", only: Array | None = None) -> tuple[Array, Array]:
    """Return the bytes as int32, and the place in `codes` that each comes from.

    A code that is no character stays as it is, as does one that the mask `only` leaves out. If there can be more
    bytes than `room`, give the message with which such a call is refused.
    """
    is_wide = (codes >= 0x80) & (codes < CODE_POINTS)
    following = ((codes >= 0x800).to(torch.int32) + (codes >= 0x10000) + 1).fill_where(
        ~(is_wide if only is None else is_wide & only), 0
    )
    if message:
        asm.require(asm.sum_up(following) + codes.size <= room, message)
    sources = asm.repeat_indices(following + 1, room)
    left = ((following + 1).cumsum() - 1)[sources] - asm.arange(sources.size, room)
    bits, in_all = codes[sources] >> left * 6, following[sources]
    return asm.where(left == in_all, bits | asm.constant([0, 0xC0, 0xE0, 0xF0])[in_all], bits & 0x3F | 0x80), sources


def read_bytes(text: Array) -> Array:
    """Return the int32 bytes of a text that an app gives. Zero bytes at its end do not count."""
    ends = asm.cat(asm.array([-1]), text.to(torch.bool).positions())
    return text.narrow(0, ends[-1] + 1, text.room).to(torch.int32)


def read(text: Array) -> Array:
    """Return the code points of a text that an app gives."""
    return decode(read_bytes(text))[0]


def write(codes: Array) -> Array:
    """Return a text for an app. An empty one is a zero byte, since not every binding has empty tensors."""
    data = asm.variable(encode(codes, 4 * codes.room)[0].to(torch.uint8))
    with asm.when(data.size == 0):
        data.set(asm.array([0], torch.uint8))
    return data


def as_tensor(text: str) -> torch.Tensor:
    """Return a text as an app gives it to a method."""
    return torch.frombuffer(bytearray(text.encode() or b"\0"), dtype=torch.uint8)


def as_text(tensor: torch.Tensor) -> str:
    """Return the text that a method has given."""
    return tensor.numpy().tobytes().rstrip(b"\0").decode()
