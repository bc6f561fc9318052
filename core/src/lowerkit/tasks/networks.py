"""A model of images or audio as a recipe sees it, whichever library it comes from."""

import copy
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from torch import Tensor, nn

from lowerkit.protocols import QuantizationHints
from lowerkit.tasks.checkpoint import Checkpoint
from lowerkit.tasks.labels import LOSSY_SCORE_BOUND, store_labels
from lowerkit.tasks.preparation.geometry import Framing
from lowerkit.tasks.preparation.image_input import ImageInput, Preprocess
from lowerkit.tasks.recipe import Limits, Recipe
from lowerkit.tasks.stored import StoredTask


@dataclass(frozen=True)
class Network:
    """A model with its labels, its input, and the way from its outputs to those of the method `forward`.

    Attributes:
        name: What a file and its report call it.
        input: Its `ImageInput` or `AudioInput`.
        settings: What the task stores beside the settings of its input.
        reference: The name of what `predict` asks.
        predict: Returns the library's own result, in the form that the task's recipe names. It takes a window of
            audio, or else an image of Pillow, and the model's input if the library is not to prepare that.
        call: Runs the model. It takes that, its input, and for an image its `Framing`.
        decode: Takes the result of `call` and the `Framing`, and returns that of `forward`. It stays in float.
        in_float: The parts of the model that stay in float too.
        with_fixed_size: Returns the network for an input of one size, if its library has such a form as well.
    """

    name: str
    model: nn.Module
    labels: Sequence[str]
    input: Any
    settings: Mapping[str, Any]
    reference: str
    predict: Callable[..., Any]
    call: Callable[..., Any] = field(default=lambda model, prepared, *_: model(prepared))
    decode: Callable[[Any, Framing], Any] = field(default=lambda outputs, _: outputs)
    in_float: Sequence[nn.Module] = ()
    with_fixed_size: Callable[[], "Network"] | None = None


class _Postprocess(nn.Module):
    """Gives a function a name, by which its ops are kept in float."""

    def __init__(self, decode: Callable[[Any, Framing], Any]) -> None:
        super().__init__()
        self._decode = decode

    def forward(self, outputs: Any, framing: Framing) -> Any:
        return self._decode(outputs, framing)


class _Forward(nn.Module):
    def __init__(self, preprocess: Any, model: nn.Module, call: Callable[..., Any], *, gives_logits: bool) -> None:
        super().__init__()
        self.preprocess, self.model, self._call, self._gives_logits = preprocess, model, call, gives_logits

    def quantization_hints(self) -> QuantizationHints:
        return QuantizationHints(["output"] if self._gives_logits else [])


class AudioModel(_Forward):
    """Returns the logits of a model for a waveform."""

    def forward(self, waveform: Tensor) -> Tensor:
        return self._call(self.model, self.preprocess(waveform))


class ImageModel(_Forward):
    def __init__(self, network: Network, *, gives_logits: bool) -> None:
        super().__init__(network.input.make_preprocess(), network.model, network.call, gives_logits=gives_logits)
        self.postprocess = _Postprocess(network.decode)

    def forward(self, image: Tensor, rotation: Tensor | None = None) -> Any:
        prepared, framing = self.preprocess(image, rotation)
        return self.postprocess(self._call(self.model, prepared, framing), framing)


class NetworkRecipe(Recipe):
    """The recipe of a task that a Hugging Face checkpoint or any other `Network` can do."""

    name: ClassVar[str]
    lossy_bound = LOSSY_SCORE_BOUND

    def __init__(self, source: Checkpoint | Network, limits: Limits) -> None:
        self.network = network = source if isinstance(source, Network) else self.read_checkpoint(source, limits)
        self._limits, self.reference, self.samples = limits, network.reference, network.input.samples
        settings = {**network.input.settings, **network.settings}
        self.stored = StoredTask(
            self.name, network.name, settings, store_labels(network.labels) if network.labels else {}
        )
        module = self.make_module()
        self.methods = {"forward": network.input.make_method(module)}
        self.in_float = [*(part for name, part in module.named_children() if name != "model"), *network.in_float]

    @staticmethod
    @abstractmethod
    def read_checkpoint(checkpoint: Checkpoint, limits: Limits) -> Network: ...

    @abstractmethod
    def make_module(self) -> nn.Module:
        """Return the module of the method `forward`."""

    def without_sizes_from_data(self) -> "NetworkRecipe":
        network = self.network.with_fixed_size() if self.network.with_fixed_size else self.network
        if not isinstance(network.input, ImageInput):
            return self
        return type(self)(replace(network, input=network.input.without_sizes_from_data()), self._limits)

    def without_float(self) -> "NetworkRecipe":
        """A frame of a fixed size is prepared by layers with constant weights, which an NPU can run."""
        twin = copy.copy(self)
        if self._limits.camera and self._limits.camera.width:
            twin.in_float = [part for part in self.in_float if not isinstance(part, Preprocess)]
        return twin
