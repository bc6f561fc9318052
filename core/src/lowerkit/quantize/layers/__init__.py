"""Which ops are quantized, to which precision, and with which weights."""
