"""lowerkit's XNNPACK backend. It has no public names: ask for it as `backends=["xnnpack"]`."""

__all__: list[str] = []
