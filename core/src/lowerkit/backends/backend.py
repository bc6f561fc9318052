"""Finds the plugins that were asked for, and speaks to each through its hooks."""

import dataclasses
import difflib
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import pluggy
from torch.export import ExportedProgram
from torch.fx import Graph, Node

from lowerkit import ir
from lowerkit.backends import hookspecs
from lowerkit.backends.hookspecs import (
    BackendInfo,
    Claim,
    Compiled,
    Decline,
    GraphPass,
    HostRunner,
    Partition,
    Quantizer,
)
from lowerkit.errors import DeviceError, LowerkitError, LowerkitWarning, blamed_on, summary
from lowerkit.ir.op_info import family
from lowerkit.ir.patterns import Patterns
from lowerkit.ir.types import Formats
from lowerkit.logs import log
from lowerkit.runtime.plugins import load_backend
from lowerkit.targets.releases import DEFAULT_RUNTIME, Release
from lowerkit.upstream.pytorch import Op

if TYPE_CHECKING:
    from lowerkit.devices.device import Device

# The name under which a report lists the ops that run on ExecuTorch's own kernels.
PORTABLE = "portable"
_HOOK_PREFIX = "lowerkit_"
_HOOKS = [name for name in vars(hookspecs) if name.startswith(_HOOK_PREFIX)]
_REQUIRED_HOOKS = ("lowerkit_op_support", "lowerkit_compile")
_SIZE_FROM_DATA = "a size depends on the values in a tensor"


@dataclass(frozen=True, eq=False)
class BackendChoice:
    """What `backend()` returns."""

    plugin: Any
    skip: Any = ()
    options: Mapping[str, Any] = field(default_factory=dict)


def backend(name: Any, /, *, skip: Any = (), **options: Any) -> BackendChoice:
    """Choose a backend with options, for `lower(backends=[...])`.

    Args:
        name: The name of an installed plugin, an object or module that implements the hooks, or one of
            ExecuTorch's own partitioners.
        skip: What to keep off this backend: module names (globs too), modules, module types,
            ops, or op names such as "aten.add".
        options: The backend's own options.
    """
    return BackendChoice(name, skip, options)


class Backend:
    """One plugin with its options, behind a plugin manager of its own.

    Attributes:
        bugs: For each kind of op on which the plugin's check raised an exception, a warning for the user.
    """

    def __init__(
        self, choice: BackendChoice, device: "Device | None" = None, runtime: Release = DEFAULT_RUNTIME
    ) -> None:
        plugin = load_backend(choice.plugin) if isinstance(choice.plugin, str) else choice.plugin
        self._hook = _register(plugin, choice.plugin)
        with blamed_on(f"the hook lowerkit_backend of the plugin {choice.plugin!r}"):
            self.info: BackendInfo = self._hook.lowerkit_backend()
        if not isinstance(self.info, BackendInfo):
            raise LowerkitError(
                f"{choice.plugin!r} is not a backend: give a name such as 'xnnpack', the result of "
                "lowerkit.backend(...), or an object that implements the lowerkit_backend hook"
            )
        self.name, self.delegate_id = self.info.name, self.info.delegate_id
        for hook in _REQUIRED_HOOKS:
            if not getattr(self._hook, hook).get_hookimpls():
                raise LowerkitError(f"backend {self.name!r} lacks the hook {hook}, which every backend must implement")
        self.options = _read_options(self.info, choice.options)
        # Every hook is offered these, and an implementation takes those that it names.
        self._arguments = {"options": self.options, "device": device, "runtime": runtime}
        self.skip = Patterns(choice.skip)
        self.bugs: dict[object, LowerkitWarning] = {}

    def enumerated_sizes(self) -> Mapping[tuple[str, ...], Sequence[tuple[int, ...]]]:
        with self._blamed("lowerkit_enumerated_sizes"):
            return dict(self._hook.lowerkit_enumerated_sizes(**self._arguments) or {})

    def ops_to_preserve(self, program: ExportedProgram) -> list[Op]:
        with self._blamed("lowerkit_ops_to_preserve"):
            return list(self._hook.lowerkit_ops_to_preserve(program=program, **self._arguments) or ())

    def graph_passes(self) -> Sequence[GraphPass]:
        with self._blamed("lowerkit_graph_passes"):
            return list(self._hook.lowerkit_graph_passes(**self._arguments) or ())

    def quantizer(self) -> Quantizer | None:
        with self._blamed("lowerkit_quantizer"):
            quantizer: Quantizer | None = self._hook.lowerkit_quantizer(**self._arguments)
            if quantizer is None:
                return None
            return dataclasses.replace(quantizer, role=partial(self._ask_role, quantizer))

    @property
    def needs_int8(self) -> bool:
        """Whether the backend computes in nothing but int8."""
        quantizer = self.quantizer()
        return bool(quantizer and quantizer.once_quantized)

    @property
    def longest_float16_sum(self) -> int:
        quantizer = self.quantizer()
        return quantizer.longest_float16_sum if quantizer else 1

    def formats(self, graph: Graph, elsewhere: Collection[Node]) -> Formats:
        """Return the order in memory that the backend gives each result, if the ops in `elsewhere` are not its own."""
        formats: Formats = {}
        with self._blamed("lowerkit_format_passes"):
            for format_pass in self._hook.lowerkit_format_passes(**self._arguments) or ():
                format_pass(graph, formats, elsewhere)
        return formats

    def why_not_asked(self, node: Node) -> Decline | None:
        """Return why the core does not offer the op to this backend, if it does not."""
        if ir.bodies(node):
            return Decline("control flow runs in the runtime, which calls the delegates in its bodies", kind="no_gain")
        if ir.has_mark(node, ir.Mark.FINDS_A_SIZE):
            return Decline(_SIZE_FROM_DATA, kind="size_from_data")
        if ir.has_mark(node, ir.Mark.EXACT) and not self.info.takes_sizes_from_data:
            return Decline("it computes exact places or boxes, which takes the CPU", kind="size_from_data")
        if ir.data_dependent_sizes(node):
            if not self.info.takes_sizes_from_data:
                return Decline(_SIZE_FROM_DATA, kind="size_from_data")
            if ir.may_meet_empty_tensors(node):
                return Decline(f"{_SIZE_FROM_DATA}, and the op must run even if that size is 0", kind="size_from_data")
        elif ir.may_meet_empty_tensors(node) and not (self.info.takes_sizes_from_data and family(node) == "cat"):
            reason = "it must run even if an input is empty. With min=1, that input's Dim rules this out"
            return Decline(reason)
        if pattern := self.skip.match(node):
            return Decline(f"kept off by {pattern}", kind="skipped")
        return None

    def op_support(self, node: Node, formats: Formats) -> Claim | Decline:
        """Ask whether the backend runs the op."""
        return self._guard(lambda: self._hook.lowerkit_op_support(node=node, formats=formats, **self._arguments), node)

    def predict_support(self, node: Node, formats: Formats) -> Claim | Decline:
        """Tell, before placement, whether the backend will run the op. One without float answers for it in int8."""
        if decline := self.why_not_asked(node):
            return decline
        quantizer = self.quantizer()
        if quantizer and (once_quantized := quantizer.once_quantized):
            return self._guard(lambda: once_quantized(node, formats), node)
        return self.op_support(node, formats)

    def compile(self, partitions: Mapping[str, Sequence[Partition]]) -> Mapping[str, Sequence[Compiled | Decline]]:
        return self._hook.lowerkit_compile(partitions=partitions, **self._arguments)

    def check_placement(self, partitions: Mapping[str, Sequence[Partition]], declined: Sequence[str]) -> None:
        with self._blamed("lowerkit_check_placement"):
            self._hook.lowerkit_check_placement(partitions=partitions, declined=declined, **self._arguments)

    def runner(self) -> HostRunner | None:
        with self._blamed("lowerkit_runner"):
            return self._hook.lowerkit_runner(**self._arguments)

    def _blamed(self, hook: str) -> AbstractContextManager[None]:
        return blamed_on(f"the hook {hook} of backend {self.name!r}")

    def _ask_role(self, quantizer: Quantizer, node: Node) -> Any:
        with blamed_on(f"the quantizer of backend {self.name!r}, asked about {ir.describe(node)},"):
            return quantizer.role(node)

    def _guard(self, ask: Callable[[], Any], node: Node) -> Claim | Decline:
        """Return the plugin's answer about an op. If it raises, the op falls back, and `lower` warns of that."""
        try:
            answer = ask()
        except DeviceError:  # A backend that tunes uses the device to decide.
            raise
        except Exception as error:
            log.debug("%s failed on %s", self.name, node.target, exc_info=True)
            warning = LowerkitWarning(
                f"backend {self.name!r} has a bug: its check of {ir.describe(node)} raised {summary(error)}. "
                "The op runs elsewhere, and the logger 'lowerkit' has the traceback at level DEBUG"
            )
            warning.__cause__ = error
            self.bugs.setdefault(node.target, warning)
            return Decline(f"a bug in the backend: its check raised {summary(error)}", kind="bug")
        if isinstance(answer, Decline) or (isinstance(answer, Claim) and node in answer.nodes):
            return answer
        raise LowerkitError(
            f"backend {self.name!r} answered {answer!r} for {node.target}: lowerkit_op_support must "
            "return a Claim that holds the node, or a Decline with a reason"
        )


def resolve(choices: Any, adapt: Callable[[Any], Any], device: "Device", runtime: Release) -> tuple[Backend, ...]:
    """Return the backends for `lower(backends=choices)`, in order of preference.

    `adapt` makes a plugin of an object that is none yet, as one of ExecuTorch's partitioners is not.
    """
    listed = choices if isinstance(choices, list | tuple) else [choices]
    chosen = [choice if isinstance(choice, BackendChoice) else backend(choice) for choice in listed]
    if chosen and isinstance(chosen[-1].plugin, str) and chosen[-1].plugin.strip().lower() == PORTABLE:
        chosen.pop()  # The portable kernels always come last, whether or not they are named.
    backends = tuple(
        Backend(dataclasses.replace(choice, plugin=adapt(choice.plugin)), device, runtime) for choice in chosen
    )
    names = [resolved.name for resolved in backends]
    if len(set(names)) < len(names):
        raise LowerkitError(f"backends={names} names a backend twice")
    return backends


def _register(plugin: object, given: object) -> Any:
    """Return the plugin's hooks. `given` is what the user wrote for it."""
    manager = pluggy.PluginManager("lowerkit")
    manager.add_hookspecs(hookspecs)
    try:
        manager.register(plugin)
    except pluggy.PluginValidationError as error:
        raise LowerkitError(f"backend {given!r} does not fit this lowerkit: {summary(error, 9)}") from error

    # Pluggy itself ignores both of these mistakes, and the hook would never be called.
    for name, hook in vars(manager.hook).items():
        if not hook.has_spec() and not all(one.optionalhook for one in hook.get_hookimpls()):
            close = difflib.get_close_matches(name, _HOOKS, n=1)
            advice = f"Did you mean {close[0]}?" if close else f"The hooks: {', '.join(_HOOKS)}."
            raise LowerkitError(f"backend {given!r} implements {name}, which is not a hook of this lowerkit. {advice}")
    for name in _HOOKS:
        if callable(getattr(plugin, name, None)) and not getattr(manager.hook, name).get_hookimpls():
            raise LowerkitError(f"backend {given!r} defines {name} without the decorator @lowerkit.plugin.hookimpl")
    return manager.hook


def _read_options(info: BackendInfo, given: Mapping[str, Any]) -> Any:
    known = [option.name for option in dataclasses.fields(info.options)]
    if unknown := sorted(set(given) - set(known)):
        raise LowerkitError(
            f"backend {info.name!r} has no option {unknown[0]!r}. Its options: {', '.join(['skip', *known])}"
        )
    with blamed_on(f"backend {info.name!r}, given the options {dict(given)},"):
        return info.options(**given)
