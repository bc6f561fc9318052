"""lowerkit's NXP Neutron backend. It has no public names: ask for it as `backends=["nxp"]`."""

__all__: list[str] = []
