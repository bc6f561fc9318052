"""How a pipeline tells its caller that an input or a result was cut."""

import inspect
import warnings

from lowerkit.errors import LowerkitWarning


def warn_each_time(message: str) -> None:
    """Issue a `LowerkitWarning` at the line that called lowerkit, however often that line has had it before.

    Python shows what `warnings.warn` issues only once for each line, so a loop would hear of its first cut and of no
    other. It remembers that in a registry, and this warning has none. The caller's filters still apply.
    """
    frame = inspect.currentframe()
    assert frame is not None
    while frame.f_back is not None and str(frame.f_globals.get("__name__")).partition(".")[0] == "lowerkit":
        frame = frame.f_back
    module = str(frame.f_globals.get("__name__"))
    warnings.warn_explicit(message, LowerkitWarning, frame.f_code.co_filename, frame.f_lineno, module)
