"""Calibration: the data, the samples that are taken of it, and the statistics that are gathered on it."""
