"""What a plugin gives the core to run a delegate that this host lacks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import torch


@dataclass(frozen=True)
class Blob:
    """One delegate call, as the runtime read it from the saved bytes."""

    method: str
    payload: bytes
    compile_specs: Mapping[str, bytes]
    # By key. It can be called only while the blob is being loaded.
    named_data: Callable[[str], bytes]


@dataclass(frozen=True)
class Simulation:
    """A loaded blob. Of the delegate call's arguments, the first `inputs` go to `run`, which returns the rest."""

    inputs: int
    run: Callable[[Sequence[torch.Tensor]], Sequence[torch.Tensor]]
    # Whether the real delegate converts each result to the dtype planned for it, and takes shape [1] for no dims.
    converts_results: bool = False


Simulator: TypeAlias = Callable[[Blob], Simulation]
