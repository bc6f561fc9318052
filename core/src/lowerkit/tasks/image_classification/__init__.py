"""Image classification, from the pixels of an image of any size."""
