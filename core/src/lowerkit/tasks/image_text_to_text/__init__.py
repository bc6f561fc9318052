"""Chat about images, by a language model that reads what an encoder makes of them."""
