"""Text classification, of one text or of a pair, as a reranker does it."""
