"""Compiles a tokenizer of the library tokenizers into a routine's instructions.

The stages are the library's: added tokens, normalizers, pre-tokenizers, the model, and the special tokens around a
text. What depends on Unicode's tables is found by asking the library, so the result follows its version of Unicode.
`tokenizer.py` joins the stages, and `comparison.py` holds the result against the library.
"""
