"""Prepares an image or a waveform inside a program, as the model's own library does outside it."""
