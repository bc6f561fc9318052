"""What float16 does to a graph: which ops it cannot hold, and how much the others err."""
