"""Speech recognition, by Whisper or by a model with a CTC head."""
