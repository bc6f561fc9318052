"""The header that ExecuTorch's delegate reads before QNN's context binary.

It has a signature, and a process shares one loaded context among all payloads with the same signature. The first
method that is unloaded takes that context away from the others.
"""

import hashlib
import struct

_SIGNATURE = struct.Struct("<4xQ")


def sign_by_content(payload: bytes) -> bytes:
    """Replace the signature, which ExecuTorch takes from the clock, so that equal models give equal files."""
    body = payload[_SIGNATURE.size :]
    return payload[:4] + hashlib.sha256(body).digest()[:8] + body


def change_signature(payload: memoryview, salt: int) -> None:
    """Change the signature in place. With one salt, payloads that had equal signatures still do."""
    [signature] = _SIGNATURE.unpack_from(payload)
    payload[4 : _SIGNATURE.size] = (signature ^ salt).to_bytes(8, "little")
