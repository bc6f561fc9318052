"""What the core asks of a backend, in the order in which it asks.

An implementation takes only the arguments that it needs. `options` is an instance of the
dataclass that `lowerkit_backend` names. `device` is the one that `lower` was given, for a `Tuner` to measure on.
`runtime` is the oldest release of ExecuTorch that must load the file, such as `(1, 4)`.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence, Set
from dataclasses import KW_ONLY, dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, get_args

import pluggy
import torch
from torch.export import ExportedProgram
from torch.fx import Graph, Node

from lowerkit.ir.quantized import QParams
from lowerkit.ir.types import Formats
from lowerkit.runtime.simulation import Simulator
from lowerkit.upstream.pytorch import Op

if TYPE_CHECKING:
    from lowerkit.devices.device import Device

hookspec = pluggy.HookspecMarker("lowerkit")
# This decorator marks a function or a method as one of a plugin's hooks.
hookimpl = pluggy.HookimplMarker("lowerkit")


@dataclass(frozen=True)
class NoOptions:
    """The options of a backend that has none."""


@dataclass(frozen=True)
class BackendInfo:
    """How a backend introduces itself."""

    name: str
    # The runtime knows the delegate by this id.
    delegate_id: str
    # This is a dataclass, whose fields are the keywords of `lowerkit.backend(name, ...)`.
    options: type = NoOptions
    _: KW_ONLY
    # Whether neighbouring claims become one partition.
    joins_claims: bool = True
    # Whether it is offered ops with a size that depends on data, which it sees as a dynamic size that is never 0.
    # Its `cat` must then take an empty operand.
    takes_sizes_from_data: bool = False
    # Whether its delegate holds a partition's weights twice while it loads. A heavy partition is then cut in parts.
    copies_weights: bool = False
    # Whether it takes a dynamic dim only at enumerated sizes. A text task then pads, even if none are given.
    has_fixed_shapes: bool = False
    # Whether its norms compute their statistics in float32 even on tensors of float16, so that any epsilon is safe.
    has_wide_norms: bool = False


@dataclass(frozen=True)
class Claim:
    """The backend runs these nodes, which no partition border will separate."""

    nodes: tuple[Node, ...]


# The report chooses its advice by this. docs/fallbacks.md says what each kind means.
DeclineKind: TypeAlias = Literal[
    "limit",
    "missing_op",
    "dtype",
    "dynamic_size",
    "not_constant",
    "not_quantized",
    "quantization",
    "conversion",
    "neighbour",
    "partition",
    "option",
    "no_gain",
    "size_from_data",
    "skipped",
    "demoted",
    "bug",
]


@dataclass(frozen=True)
class Decline:
    """The backend does not run it. The reason is for the model's author to read."""

    reason: str
    # In an answer of `lowerkit_compile`, the nodes at fault. The others are partitioned and compiled again.
    # By default the whole partition is declined.
    nodes: tuple[Node, ...] = ()
    # By default, the op has an argument, a shape or a value that is beyond a limit of the target.
    kind: DeclineKind = field(default="limit", kw_only=True)

    def __post_init__(self) -> None:
        if self.kind not in (kinds := get_args(DeclineKind)):
            raise ValueError(f"a Decline has no kind {self.kind!r}. The kinds: {', '.join(kinds)}")


@dataclass(frozen=True)
class Partition:
    """One delegate call. It takes `inputs` and returns `outputs`, all contiguous and in this order."""

    nodes: tuple[Node, ...]
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    formats: Formats
    # Other ops use these constants too, so folding something into one would store it twice.
    shared: frozenset[Node] = frozenset()
    # `Compiled.computes_in` is too narrow for these ops, as the core's analysis or verification has found. A whole
    # attention is not listed for its mask alone, so its rule must take a float32 mask of any size.
    in_float32: Set[Node] = frozenset()
    # This has the user's name for each dynamic dim of the method, by its symbol in `Symbolic.expr`.
    dim_names: Mapping[Any, str] = field(default_factory=dict, hash=False)
    # A backend that has the mode "fp16" may compute these float32 ops, and store their weights, in float16.
    in_float16: Set[Node] = frozenset()
    # These other methods, such as a task's `run`, may load this payload too, each under its own name.
    linked_from: tuple[str, ...] = ()
    # Verification has found fault with a payload that `Compiled.has_unusual_forms`, so this one may have none.
    usual_forms_only: bool = False


@dataclass(frozen=True)
class Deferred:
    """A weight that is computed only while it is written, so that not all are in memory at once."""

    nbytes: int
    compute: Callable[[], torch.Tensor]


@dataclass(frozen=True)
class Choice:
    """What tuning found for one op."""

    what: str
    chosen: str
    # This has the time of each form that gave the right result. The first is the one that is used without tuning.
    ms: Mapping[str, float]
    cpu: str
    threads: int
    # An emulated device has no times. Then `ms` is empty, and this has the instructions of each form.
    instructions: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Compiled:
    """A backend's answer for one partition: what its delegate will load, and what the report should say."""

    # The delegate loads these bytes.
    payload: bytes
    # The delegate gets these settings with its payload.
    compile_specs: Mapping[str, bytes] = field(default_factory=dict)
    # The payload refers to these weights by key. The file holds equal ones once.
    named_data: Mapping[str, torch.Tensor | Deferred] = field(default_factory=dict)
    # This is the number of transposes that the backend inserted.
    transposes: int = 0
    # This is the id of the delegate that loads it, if that is not `BackendInfo.delegate_id`.
    delegate_id: str | None = None
    # This is the size of its weights, for the report.
    weight_bytes: int | None = None
    # This is the memory that the delegate needs at run time beside the planned memory, for the report.
    arena_bytes: int | None = None
    # This is torch.float16 if the delegate computes float32 ops in float16. Verification then allows for that error.
    computes_in: torch.dtype | None = None
    # The report shows these sentences.
    notes: Sequence[str] = ()
    # The report shows these results of tuning.
    choices: Sequence[Choice] = ()
    # These are files for other tools, by their suffix. They are in `Program.artifacts`, and not in the .pte.
    artifacts: Mapping[str, bytes] = field(default_factory=dict)
    # If no device can run the payload, this is the reason. The report shows it, and `save` warns with it.
    simulation_only: str = ""
    # If the payload is machine code that no host can run, verification runs this in its place.
    stand_in: "Compiled | None" = None
    # The delegate gets these as arguments of each call, after the partition's inputs. Unlike named data, they
    # stay in memory for as long as the method is loaded. The file holds equal ones once.
    constant_inputs: Sequence[torch.Tensor] = ()
    # Whether the delegate frees its payload after loading, and yet reads it in each call. Such a payload is stored
    # inside the program's flatbuffer, where freeing has no effect, so it should be small.
    reads_payload_after_loading: bool = False
    # These sentences say what a device must have, such as a version of its system. Each is a caveat in the verdict.
    requirements: Sequence[str] = ()
    # An op has a faster form that some inputs do not suit, as an infinity does not suit Winograd's convolution. If the
    # program fails, repair first tries it with `Partition.usual_forms_only`.
    has_unusual_forms: bool = False
    # A delegate that has only fixed shapes gets a payload for each of the enumerated sizes, which are given by symbol.
    # The program calls the one that fits in the place of `payload`, and then gives the results their sizes.
    payloads_by_sizes: Sequence[tuple[Mapping[Any, int], bytes]] = ()


@dataclass(frozen=True)
class HostRunner:
    """The runtime runs a delegate that it has built in. Any other is run by the simulator with its id."""

    simulators: Mapping[str, Simulator] = field(default_factory=dict)


class Int8(Enum):
    """How an op runs on int8 tensors."""

    # It is a convolution or a matrix product with a constant weight. Quantization spreads out from these.
    WEIGHTED = auto()
    # It gives its result a scale of its own, as `add` does.
    RESCALES = auto()
    # It rescales, and needs operands whose zero point is 0.
    SYMMETRIC = auto()
    # It cannot rescale, so its operands and results have one scale and zero point.
    SHARES_QPARAMS = auto()
    # It is a clamp, which the op before it applies for free.
    ACTIVATION = auto()


@dataclass(frozen=True)
class Quantizer:
    """What a backend can run quantized. The core quantizes an op only if the backend also claims it."""

    modes: tuple[str, ...]
    # `QParams` stands for an op that rescales to just these, as a softmax may.
    role: Callable[[Node], Int8 | QParams | None]
    # A backend that has no float tells with this whether it would claim an op once quantized. Every such op then is.
    once_quantized: Callable[[Node, Formats], Claim | Decline] | None = None
    # This is the largest number of terms that it adds in float16, where a CPU can. The error estimate allows for it.
    longest_float16_sum: int = 1
    # Its kernels hold the scales of 4-bit weights in this dtype, so the core chooses scales that it holds exactly.
    int4_scale_dtype: torch.dtype = torch.float32
    # It looks the sigmoid of an int8 tensor up in a table, so the core rounds the one in a SiLU to int8 too.
    looks_up_sigmoids: bool = False


# A graph pass is given the ops of a method that no earlier backend takes. It may rewrite those, and returns whether it
# changed anything. The graph must compute the same afterwards, since an op may yet run elsewhere.
GraphPass: TypeAlias = Callable[[Sequence[Node]], bool]
# A format pass adds to the formats of a graph. The nodes in the collection will not run on this backend.
FormatPass: TypeAlias = Callable[[Graph, Formats, Collection[Node]], None]


@hookspec(firstresult=True)
def lowerkit_backend() -> BackendInfo:
    """Return the backend's name, delegate id and options. This hook is required."""


@hookspec(firstresult=True)
def lowerkit_enumerated_sizes(options: Any) -> Mapping[tuple[str, ...], Sequence[tuple[int, ...]]] | None:
    """Return the only sizes that it takes for some dynamic dims, as in `{("height", "width"): [(8, 8), (6, 12)]}`.

    A key names dims whose sizes go together, and different keys combine freely. The core checks the names and
    sizes against the model, verifies at these sizes only, and makes the program refuse any other.
    """


@hookspec(firstresult=True)
def lowerkit_ops_to_preserve(program: ExportedProgram, options: Any) -> Iterable[Op]:
    """Return the ops that it wants whole. It need not filter them: the core refuses those that cannot be kept."""


@hookspec(firstresult=True)
def lowerkit_graph_passes(options: Any) -> Sequence[GraphPass]:
    """Return the passes that put the float graph into a form that suits the backend. They run once, in order."""


@hookspec(firstresult=True)
def lowerkit_quantizer(options: Any) -> Quantizer | None:
    """Return its quantization modes, and the ops that it can run in them."""


@hookspec(firstresult=True)
def lowerkit_format_passes(options: Any) -> Sequence[FormatPass]:
    """Return the passes that choose each result's order in memory. They run before any question of support."""


@hookspec(firstresult=True)
def lowerkit_op_support(
    node: Node, formats: Formats, options: Any, device: "Device", runtime: tuple[int, int]
) -> Claim | Decline:
    """Claim the op, with any nodes that must run together with it, or say why not. This hook is required."""


@hookspec(firstresult=True)
def lowerkit_compile(
    partitions: Mapping[str, Sequence[Partition]], options: Any, device: "Device", runtime: tuple[int, int]
) -> Mapping[str, Sequence[Compiled | Decline]]:
    """Answer for each partition of each method. Declined ops go to the next backend. This hook is required."""


@hookspec(firstresult=True)
def lowerkit_check_placement(
    partitions: Mapping[str, Sequence[Partition]], declined: Sequence[str], options: Any
) -> None:
    """Raise a LowerkitError if the finished program is not what the options demand.

    It is called even if the backend got no partition. `declined` has its reasons for the ops that run elsewhere,
    the most frequent first.
    """


@hookspec(firstresult=True)
def lowerkit_runner(options: Any) -> HostRunner | None:
    """Return how its delegate runs on this host. With no answer, programs that use it are not verified."""
