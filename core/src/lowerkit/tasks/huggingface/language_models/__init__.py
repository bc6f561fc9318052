"""Gives a transformers decoder a cache that lives in the program, and the calls on which that is verified."""
