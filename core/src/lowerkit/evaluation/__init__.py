"""Measures how well a program does its job on the user's data, and how that differs from the float model.

This package knows tensors and predictions. `lowerkit.tasks.evaluation` adds the tasks, and the data sets on disk.
"""
