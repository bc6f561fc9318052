"""Reads the texts, images and recordings that pipelines are given, as people really bring them."""
