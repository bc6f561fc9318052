"""Object detection: the boxes in an image, each with a label and a score."""
