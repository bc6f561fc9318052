"""What the pipelines that write text share: chat templates, the loop of decoding, sampling and beam search."""
