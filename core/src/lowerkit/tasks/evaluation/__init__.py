"""What evaluating a task takes: each measure's way to call a pipeline, and the readers of data sets."""
