"""Zero-shot labels for an image, and texts and images in one space: its recipe, its pipeline and its method `run`."""
