"""Turn a PyTorch model into an ExecuTorch .pte in one call."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lowerkit.backends import backend
    from lowerkit.errors import LowerkitError, LowerkitWarning
    from lowerkit.language_models import causal_lm
    from lowerkit.lowering import lower
    from lowerkit.profile import Profile
    from lowerkit.program import Program
    from lowerkit.quantize.settings import Quantize
    from lowerkit.report import Report
    from lowerkit.request import Method, Verify
    from lowerkit.runner import Runner, load

__all__ = [
    "LowerkitError",
    "LowerkitWarning",
    "Method",
    "Profile",
    "Program",
    "Quantize",
    "Report",
    "Runner",
    "Verify",
    "backend",
    "causal_lm",
    "load",
    "lower",
]

# Importing ExecuTorch takes seconds, so each name is imported on first use.
_HOMES = {
    "LowerkitError": "errors",
    "LowerkitWarning": "errors",
    "Method": "request",
    "Profile": "profile",
    "causal_lm": "language_models",
    "Program": "program",
    "Quantize": "quantize.settings",
    "Report": "report",
    "Runner": "runner",
    "Verify": "request",
    "backend": "backends",
    "load": "runner",
    "lower": "lowering",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'lowerkit' has no attribute {name!r}")
        return getattr(import_module(f"lowerkit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
