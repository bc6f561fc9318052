"""How QNN's delegate runs on this host. `lowerkit.load` reads this, so it imports no compiler."""

import secrets
from collections.abc import Sequence

from lowerkit_qnn.payload import change_signature
from lowerkit_qnn.sdk import load_libraries


def emulate(payloads: Sequence[memoryview]) -> None:
    """Load Qualcomm's emulator, and give this copy of a program contexts that no other loaded copy shares."""
    load_libraries()
    salt = secrets.randbits(64)
    for payload in payloads:
        change_signature(payload, salt)


INFO = {"backend": "qnn", "emulate": emulate}
