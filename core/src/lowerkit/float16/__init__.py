"""Float16: which ops it cannot hold, which run in it, how much those err, and which fall back to float32."""
