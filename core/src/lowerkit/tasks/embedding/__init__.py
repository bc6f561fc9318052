"""Embedding: a text becomes one vector."""
