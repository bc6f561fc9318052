"""Image embedding: its recipe, its pipeline and its method `run`."""
