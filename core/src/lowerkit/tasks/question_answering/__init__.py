"""Question answering: its recipe, its pipeline and its method `run`."""
