"""Takes a text, an image or a clip to a task's result, with nothing but a .pte. It never imports transformers."""
