"""Translation, summaries and the like, by an encoder-decoder such as T5 or BART."""
