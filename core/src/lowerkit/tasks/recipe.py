"""What a task's recipe is: it reads a checkpoint, and says what its program holds and how that is checked.

A package that adds a task imports the names of `__all__` from here.
"""

import copy
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import Any, ClassVar, Literal, Self

from torch import nn

from lowerkit.errors import LowerkitError, one_of
from lowerkit.protocols import Lowerable, Plan, QuantizationHints
from lowerkit.settings import Method, Quantize, Verify, read_quantize
from lowerkit.tasks.app.run_method import RunMethod
from lowerkit.tasks.checkpoint import Checkpoint
from lowerkit.tasks.limits import Limits
from lowerkit.tasks.plan import Call, TaskPlanner, list_modules
from lowerkit.tasks.stored import StoredTask

__all__ = ["Checkpoint", "Difference", "Fit", "Limits", "QuantizationHints", "Recipe"]


class Fit(IntEnum):
    """How well a recipe fits a checkpoint, from worst to best."""

    NONE = auto()
    # It can be used if the user names its task.
    POSSIBLE = auto()
    # The checkpoint does not say what it is for, and this is the usual task of its kind.
    LIKELY = auto()
    # The checkpoint was saved with the head that the recipe needs.
    HEAD = auto()
    # Files of the checkpoint say that it is for this task, whatever head it has.
    DECLARED = auto()


@dataclass(frozen=True)
class Difference:
    """How far the program's result for one input is from that of the checkpoint's own library.

    Attributes:
        size: It is 0 if they are equal. `Recipe.measure` says what it is.
        bound: The most that a program in float32 may differ.
        got: What the program gave, in a few words for a message.
        wanted: The same for the library.
    """

    size: float
    bound: float
    got: str = ""
    wanted: str = ""


class Recipe(Lowerable):
    """A checkpoint that is ready to be lowered for one task. `pretrained` makes one as `cls(checkpoint, limits)`.

    Attributes:
        heads: The table of transformers' `modeling_auto` that lists the classes with the head that it needs.
        limits: The fields of `Limits` that it follows. `pretrained` refuses the others.
        measure: What `Difference.size` is, for the report and for messages.
        lossy_bound: The most that a program with fewer bits may differ and be ready to ship. Without it, the
            difference is only reported.
        lossy_measure: What `compare_lossy` measures, if that is not `measure`.
        is_any_loss_noticed: A user would notice any difference, as a wrong word. So one within `lossy_bound` is a
            caveat in the report.
        run_method: Writes the method `run`, with which an app does the whole task. Without it, the file has none.
        stored: What goes into the file beside the methods.
        methods: As `lower` takes them. A `Method` without inputs gets those that the pipeline makes of a sample.
        samples: By its label, each input on which the result is verified if the user gives none.
        in_float: These parts of a quantized method prepare its input or finish its result, and stay in float.
        reference: What the result is compared with, for the report and for messages.
        method_settings: By a method's name, what `with_method` has set.
    """

    heads: ClassVar[str] = ""
    limits: ClassVar[Sequence[str]] = ()
    measure: ClassVar[str] = "difference"
    lossy_bound: ClassVar[float | None] = None
    lossy_measure: ClassVar[str] = ""
    is_any_loss_noticed: ClassVar[bool] = False
    run_method: ClassVar[type[RunMethod] | None] = None

    stored: StoredTask
    methods: Mapping[str, Any]
    samples: Mapping[str, Any]
    in_float: Sequence[nn.Module] = ()
    reference: str = "transformers"
    method_settings: Mapping[str, Mapping[str, Any]] = {}

    @classmethod
    def fit(cls, checkpoint: Checkpoint) -> Fit:
        """Return how well the recipe fits. By default, that follows from `heads`."""
        if not cls.heads or not (classes := checkpoint.list_classes(cls.heads)):
            return Fit.NONE
        return Fit.HEAD if checkpoint.architecture and checkpoint.architecture.__name__ in classes else Fit.POSSIBLE

    @abstractmethod
    def compare(self, handler: Any, given: Any) -> Difference:
        """Give an input to the handler of the task's pipeline, and to the checkpoint's own library."""

    def compare_lossy(self, handler: Any, given: Any) -> Difference:
        """Do the same for a program with fewer bits, for which another measure may be fairer."""
        return self.compare(handler, given)

    def exercise(self, handler: Any, given: Any) -> None:
        """Have the handler make the calls from which the methods learn what is typical."""
        handler.run(given)

    def join_calls(self, _method: str, calls: list[Call]) -> list[Call]:
        """Return calls that do the same as these, and that may be fewer."""
        return calls

    def with_method(
        self, name: str, *, backends: Any = None, quantize: str | Quantize | Literal[False] | None = None
    ) -> Self:
        """Return the task with other `backends` or another precision for one method than `lower` gives the rest.

        `quantize=False` keeps the method in float. docs/tasks-in-an-app.md lists the methods of each task.
        """
        name = one_of("method", name, list_modules(self.methods))
        if read_quantize(quantize) and self.methods[name].quantize is False:
            raise LowerkitError(f"the method {name} only prepares the model's input, and stays in float")
        given = {key: value for key, value in {"backends": backends, "quantize": quantize}.items() if value is not None}
        twin = copy.copy(self)
        twin.method_settings = {**self.method_settings, name: {**self.method_settings.get(name, {}), **given}}
        return twin

    def choose_quantize(self, _method: str, settings: Quantize) -> Quantize | None:
        """Return how a method is quantized when `lower` is given these settings, unless `with_method` has said."""
        return settings

    def list_methods(self) -> list[Method]:
        return [method for method in self.methods.values() if isinstance(method, Method)]

    def plan(self, given: Method, verify: bool | Verify) -> Plan:
        return TaskPlanner(self, given, verify).make_plan()

    def __repr__(self) -> str:
        return f"<{self.stored.model} for {self.stored.name}, to be given to lowerkit.lower>"
