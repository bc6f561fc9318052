"""The methods with which an app does a whole task: `run`, `defaults`, `labels`, `tokenize` and `detokenize`.

They are routines, written with `lowerkit.assembly`. Each task has its `RunMethod` in its own package, which does in the
file what its pipeline does in Python. This package has what they share. docs/tasks-in-an-app.md describes the calls.
"""
