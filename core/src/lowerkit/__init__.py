"""Turn a PyTorch model into an ExecuTorch .pte in one call."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lowerkit.backends.backend import backend
    from lowerkit.devices.profile import Profile
    from lowerkit.errors import LowerkitError, LowerkitWarning
    from lowerkit.evaluation.result import Evaluation
    from lowerkit.lowering import lower
    from lowerkit.program import Program
    from lowerkit.report import Report
    from lowerkit.runtime.runner import Runner, load
    from lowerkit.settings import Method, Quantize, Verify
    from lowerkit.tasks.as_task import as_task
    from lowerkit.tasks.evaluate import evaluate
    from lowerkit.tasks.huggingface.language_models.causal_lm import causal_lm
    from lowerkit.tasks.media.camera import Camera
    from lowerkit.tasks.pipeline import pipeline
    from lowerkit.tasks.pretrained import pretrained

__all__ = [
    "Camera",
    "Evaluation",
    "LowerkitError",
    "LowerkitWarning",
    "Method",
    "Profile",
    "Program",
    "Quantize",
    "Report",
    "Runner",
    "Verify",
    "as_task",
    "backend",
    "causal_lm",
    "evaluate",
    "load",
    "lower",
    "pipeline",
    "pretrained",
]

# Importing ExecuTorch takes seconds, so each name is imported on first use.
_HOMES = {
    "Evaluation": "evaluation.result",
    "Camera": "tasks.media.camera",
    "LowerkitError": "errors",
    "LowerkitWarning": "errors",
    "Method": "settings",
    "Profile": "devices.profile",
    "causal_lm": "tasks.huggingface.language_models.causal_lm",
    "Program": "program",
    "Quantize": "settings",
    "Report": "report",
    "Runner": "runtime.runner",
    "Verify": "settings",
    "as_task": "tasks.as_task",
    "backend": "backends.backend",
    "evaluate": "tasks.evaluate",
    "load": "runtime.runner",
    "lower": "lowering",
    "pipeline": "tasks.pipeline",
    "pretrained": "tasks.pretrained",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'lowerkit' has no attribute {name!r}")
        return getattr(import_module(f"lowerkit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
