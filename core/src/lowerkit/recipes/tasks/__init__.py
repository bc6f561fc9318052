"""A module for each task of `pretrained`, and the parts that they share."""
