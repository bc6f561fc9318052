"""Tasks: from a checkpoint to a program that takes a text, an image or a clip, and the pipelines that run one."""
