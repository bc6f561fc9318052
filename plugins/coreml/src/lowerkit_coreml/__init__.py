"""lowerkit's Core ML backend. It has no public names: ask for it as `backends=["coreml"]`."""

__all__: list[str] = []
