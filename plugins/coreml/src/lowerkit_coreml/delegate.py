"""What the core knows of Core ML's delegate. `lowerkit.load` reads this, so it imports no library."""

from lowerkit_coreml.package import REFERENCE

# From this release of ExecuTorch on, a payload may refer to a model that several methods share.
SHARED_MODELS = (1, 2)


def find_needs(payload: bytes | memoryview) -> dict[str, tuple[int, int]]:
    return {"a model that several methods share": SHARED_MODELS} if payload[: len(REFERENCE)] == REFERENCE else {}


INFO = {"backend": "coreml", "find_needs": find_needs}
