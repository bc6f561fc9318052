"""The one error and the one warning that lowerkit raises."""


class LowerkitError(Exception):
    """Something that the caller can put right. The message says what, where and how."""


class LowerkitWarning(UserWarning):
    """The program is usable, but is slower or less checked than was asked for."""


def summary(error: BaseException, lines: int = 1) -> str:
    """The start of another library's error, which often runs to pages."""
    text = [line.strip() for line in str(error).splitlines() if line.strip()]
    return f"{type(error).__name__}: {' '.join(text[:lines])[:800]}"
