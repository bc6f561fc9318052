"""Quantization: of a float model on request, and reading a model that is quantized already."""
