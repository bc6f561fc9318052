"""One measure in each file, and in `measure.py` what they have in common."""
