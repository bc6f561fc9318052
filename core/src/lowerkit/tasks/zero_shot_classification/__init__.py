"""Zero-shot labels for a text: its recipe, its pipeline and its method `run`."""
