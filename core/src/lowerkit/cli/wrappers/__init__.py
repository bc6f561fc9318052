"""`lowerkit extract --code`: one source file with which an app calls a .pte from Kotlin, Swift or C++.

`task.py` reads how to call a task's method `run`, and `methods.py` how to call the methods of any other file. Each has
a template for each language, which `rendering.py` fills. A .pte may come from anywhere, so each word of it reaches the
source only as an identifier of `names.py`, or as a literal or a comment of `escaping.py`.
"""
