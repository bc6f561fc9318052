"""Passes that take arithmetic out of convolutional networks, for every backend and before any quantization."""
