"""Text generation by a causal language model, with its chat template if it has one."""
