"""lowerkit's QNN backend. It has no public names: ask for it as `backends=["qnn"]`."""

__all__: list[str] = []
