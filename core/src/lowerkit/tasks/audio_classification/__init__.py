"""Audio classification, from a waveform."""
