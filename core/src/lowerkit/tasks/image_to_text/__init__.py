"""Image to text: its recipe, its pipeline and its method `run`."""
