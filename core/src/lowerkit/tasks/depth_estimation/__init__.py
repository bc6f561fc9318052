"""Depth estimation: its recipe, its pipeline and its method `run`."""
