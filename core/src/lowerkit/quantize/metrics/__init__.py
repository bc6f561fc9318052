"""How a loss of accuracy is measured and bounded: SQNR, KL divergence, and the parts of an output that count."""
