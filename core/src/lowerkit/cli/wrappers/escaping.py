"""Writes a file's texts and numbers as literals and comments, from which they cannot break out."""

import math
import re
from collections.abc import Callable

# A comment shows this many characters of a text.
_LONGEST_COMMENT = 300
_PLAIN = re.compile(r"[ -~]")
_SMALLEST_INT = -(2**63)


def write_comment(text: object) -> str:
    """Return a text for one line of a comment, in any of the languages.

    In C++, a backslash or its trigraph would join the next line to the comment. In Kotlin, comments nest.
    """
    shown = "".join(one if one.isprintable() and one != "\\" else " " for one in str(text)[:_LONGEST_COMMENT])
    return re.sub(r"\*(?=/)|/(?=\*)|\?(?=\?)", r"\g<0> ", shown)


def quote_kotlin(text: str) -> str:
    def escape(character: str) -> str:
        return "".join(f"\\u{unit}" for unit in character.encode("utf-16-be").hex(" ", 2).split())

    return _quote(text, "$", escape)


def quote_swift(text: str) -> str:
    return _quote(text, "", lambda character: f"\\u{{{ord(character):x}}}")


def quote_cpp(text: str) -> str:
    """An octal escape ends after three digits, whereas a hexadecimal one would take in the characters after it."""
    return _quote(text, "?", lambda character: "".join(f"\\{byte:03o}" for byte in character.encode()))


def _quote(text: str, special: str, escape: Callable[[str], str]) -> str:
    """Return a literal in ASCII. Half of a surrogate pair, which JSON can hold, becomes a question mark."""

    def write(character: str) -> str:
        if character in f'"\\{special}':
            return f"\\{character}"
        return character if _PLAIN.fullmatch(character) else escape(character)

    return f'"{"".join(map(write, text.encode(errors="replace").decode()))}"'


def write_int(number: int, suffix: str) -> str:
    """The smallest int64 has no literal in Kotlin or C++, since its digits alone are too large."""
    return f"({number + 1}{suffix} - 1)" if number == _SMALLEST_INT else f"{number}{suffix}"


def write_float(number: float, suffix: str, infinity: str, nan: str) -> str:
    if math.isfinite(number):
        return f"{number!r}{suffix}"
    return nan if math.isnan(number) else f"{'-' * (number < 0)}{infinity}"
