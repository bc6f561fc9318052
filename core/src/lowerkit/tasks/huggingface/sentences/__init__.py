"""Reads the embedders and cross-encoders that sentence-transformers saves."""
