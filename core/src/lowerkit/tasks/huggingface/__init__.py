"""What the recipes share that read a Hugging Face checkpoint. Only a recipe imports this package."""
