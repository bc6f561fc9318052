"""What the core knows of Neutron's delegate. `lowerkit.load` reads this, so it imports nothing."""


def find_needs(_payload: bytes | memoryview) -> dict[str, tuple[int, int]]:
    """Since SDK 2.2.3, a size in the microcode also holds a flag, which older runtimes take as part of the size."""
    return {"microcode from NXP's current SDK": (1, 2)}


INFO = {"backend": "nxp", "find_needs": find_needs}
