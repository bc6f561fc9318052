"""SmoothQuant and AWQ: scales the channels that layers read and write, without changing what the method computes.

A few channels of a transformer reach a hundred times further than the others, and one scale for them all leaves the
others only a step or two. A weight has a scale for each output and room to spare. So a channel is divided by a factor,
and the weights that meet it are multiplied by that. This is known as SmoothQuant for int8, as AWQ for 4 bits, and as
equalization where the division goes into the layer before.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from lowerkit import ir
from lowerkit.ir import MethodGraph, OpId, lazy, op_info, weights
from lowerkit.ir.quantized import int8_scales
from lowerkit.quantize.algorithms import channel_scaling
from lowerkit.quantize.algorithms.channel_scaling import ScaleFolder
from lowerkit.quantize.calibration.channels import ChannelObserver, Channels
from lowerkit.quantize.layers.precisions import Precisions, list_integer_layers, read_weight
from lowerkit.quantize.layers.roles import only_picks_values
from lowerkit.quantize.layers.static_region import StaticRegion
from lowerkit.quantize.plan import QuantizationPlan
from lowerkit.settings import INT8
from lowerkit.wording import counted

# Under static int8, these powers of a channel's excess are tried as its factor. SmoothQuant calls that power alpha.
_POWERS = (0.25, 0.4, 0.5, 0.6, 0.75, 0.9, 1.0)
# In the dynamic modes, a channel's factor is this power of its size over that of its weights. With 0.5 they would be
# equal, which loses more once errors are compensated, since that protects the large channels too.
_POWER_FOR_ROWS = 0.3
# Factors that can be folded into constants must divide the noise by this.
_LEAST_GAIN_IF_FOLDED = 1.1
# Factors that take a pass over the tensor must divide it by this.
_LEAST_GAIN_FOR_A_PASS = 3.0
# A channel counts as having at least this share of the mean size, so that a dead one gets no extreme factor.
_FLOOR = 0.05


class _Scaling(NamedTuple):
    # Each channel of an activation is to be divided by its factor.
    factors: Tensor
    # This is the noise without the factors over the noise with them.
    gain: float
    # See `Ranges`.
    headroom: float


def list_tensors_to_observe(method: MethodGraph, precisions: Precisions) -> dict[str, tuple[OpId, int]]:
    """Return the tensors whose channels `smooth` needs to know, each with the dim of those, and named by its layer."""
    tensors = {}
    for layer in list_integer_layers(method.ops(), precisions):
        tensors[f"the input of {ir.identity(layer)}"] = _key(op_info.activation_of(layer), layer)
        if precisions[ir.identity(layer)] == INT8:
            tensors[f"the result of {ir.identity(layer)}"] = _key(layer, layer)
    return tensors


def smooth(plan: QuantizationPlan, channels: ChannelObserver) -> Mapping[OpId, float]:
    """Scale channels in place wherever the layers then lose less, and return the headroom that their ranges need."""
    smoother = _Smoother(plan, channels)
    for graph in list(plan.method.graphs()):
        smoother.smooth_graph(graph)
    plan.roles.obstacles.update(dict.fromkeys(smoother.added, "it smooths channels before or after they are in int8"))
    if smoother.layers:
        added = f", which adds {counted(len(smoother.added), 'multiplication')} in float" if smoother.added else ""
        plan.notes.append(f"Channels were smoothed around {counted(len(smoother.layers), 'layer')}{added}.")
    return smoother.headroom


class _Smoother:
    def __init__(self, plan: QuantizationPlan, channels: ChannelObserver) -> None:
        method, job = plan.method, plan.job
        self._precisions, self._roles, self._ranges, self._channels = plan.precisions, plan.roles, plan.ranges, channels
        # A scaled copy of a weight that several ops read would be stored beside the weight.
        fixed = [x for op in method.ops() if not job.uses_data_for(op) for x in op.all_input_nodes]
        constants = [data for x in (*weights.shared(method.ops()), *fixed) if (data := ir.constant(x)) is not None]
        self._shared = set(map(weights.memory, constants))
        self._tied = {
            layer: ops for layer, ops in channel_scaling.find_tied_lookups(method).items() if job.uses_data_for(layer)
        }
        # If the method is to take or return int8, no op may be added at its borders.
        self._has_int8_borders = job.settings.int8_inputs or job.settings.int8_outputs
        # These layers have had their input or their result scaled.
        self.layers: set[OpId] = set()
        # These are the multiplications that were added, where the factors could not be folded.
        self.added: set[OpId] = set()
        # See `Ranges`.
        self.headroom: dict[OpId, float] = {}

    def smooth_graph(self, graph: Graph) -> None:
        quantized = list_integer_layers(ir.ops(graph), self._precisions)
        layers = [x for x in quantized if channel_scaling.has_own_weight(x, self._shared)]
        region = StaticRegion(graph, self._precisions, self._roles, self._ranges)
        by_activation: dict[tuple[OpId, int], list[Node]] = defaultdict(list)
        for layer in (*layers, *(x for x in quantized if x in self._tied)):
            by_activation[_key(op_info.activation_of(layer), layer)].append(layer)

        # The results come first, so that the next layer's factors can be folded into the multiplication behind one.
        for layer in filter(self._is_static, layers):
            if (channels := self._channels.get(_key(layer, layer))) and self._goes_on_in_float(layer, region):
                self._smooth_result(layer, channels)
        for key, readers in by_activation.items():
            if channels := self._channels.get(key):
                self._smooth_activation(readers, channels, region)

    def _smooth_result(self, layer: Node, channels: Channels) -> None:
        """An int8 result has one scale. So have the layer give even channels, and multiply them back in float."""
        channels = channels.within(*op_info.range_that_matters(layer))
        factors, headroom = channels.excess, channels.find_headroom(1)
        # Each channel counts alike, since a small one may matter as much as a large one.
        shrinkage = channels.measure_span() / max(channels.measure_span(factors) * headroom, 1e-30)
        gain = (shrinkage / float(factors.log().mean().exp())) ** 2
        if gain < _LEAST_GAIN_FOR_A_PASS or not (edits := channel_scaling.plan_scaling_outputs(layer, 1 / factors)):
            return
        for edit in edits:
            edit()
        product = channel_scaling.insert_multiplication(
            layer, op_info.channel_dim(layer), factors, sorted(layer.users), "unsmooth"
        )
        self._note([layer], layer, headroom, product)

    def _smooth_activation(self, readers: Sequence[Node], channels: Channels, region: StaticRegion) -> None:
        x, dim = op_info.activation_of(readers[0]), op_info.channel_dim(readers[0])
        is_static = any(map(self._is_static, readers))
        if not is_static and any(reader.target not in op_info.PRODUCTS_WITH_WEIGHTS for reader in readers):
            return  # A convolution with 16-bit activations has nothing to gain.
        factors, gain, headroom = (_choose_for_one_range if is_static else _choose_for_rows)(readers, channels)
        if gain < _LEAST_GAIN_IF_FOLDED:
            return
        # A static layer rounds its result, which would then have the factors without making room for them.
        folder = ScaleFolder(self._shared, passes_products=not is_static)
        product = None
        if len(x.users) == len(readers) and (edits := folder.plan(x, dim, 1 / factors)):
            for edit in edits:
                edit()
        elif is_static and gain >= _LEAST_GAIN_FOR_A_PASS and self._comes_in_float(x, readers[0], region):
            x = product = channel_scaling.insert_multiplication(x, dim, 1 / factors, readers, "smooth")
        else:
            return
        for layer in readers:
            channel_scaling.scale_inputs(layer, factors)
            for lookup in self._tied.get(layer, ()):
                self.added.add(ir.identity(channel_scaling.retie_lookup(lookup, layer, factors)))
        self._note(readers, x, headroom, product)

    def _note(self, layers: Sequence[Node], tensor: Node, headroom: float, added: Node | None) -> None:
        self.layers.update(map(ir.identity, layers))
        if added:
            self.added.add(ir.identity(added))
        # The ops that only move a tensor take their range from the one that computes it.
        for source in _list_sources(tensor):
            self.headroom[ir.identity(source)] = headroom

    def _is_static(self, layer: Node) -> bool:
        return self._precisions[ir.identity(layer)] == INT8

    def _goes_on_in_float(self, tensor: Node, region: StaticRegion) -> bool:
        """Return whether the ops that compute with a tensor are in float, or could be at little cost."""
        for user in tensor.users:
            if user.op == "output":
                is_float = not self._has_int8_borders and not self._roles.needs_int8(tensor)
            elif ir.is_getitem(user) or op_info.only_moves_data(user):
                is_float = self._goes_on_in_float(user, region)
            else:
                is_float = user not in region.nodes
            if not is_float:
                return False
        return True

    def _comes_in_float(self, x: Node, reader: Node, region: StaticRegion) -> bool:
        """Return whether a tensor is computed in float, so that a multiplication can come before it is rounded."""
        sources = _list_sources(x)
        is_an_input = any(source.op == "placeholder" for source in sources)
        if is_an_input and (self._has_int8_borders or self._roles.needs_int8(reader)):
            return False
        return not any(source in region.nodes and not op_info.only_moves_data(source) for source in sources)


def _list_sources(tensor: Node) -> list[Node]:
    """Return the tensor, and those from which it takes its values unchanged."""
    if ir.is_getitem(tensor) or only_picks_values(tensor):
        return [tensor, *(source for x in tensor.all_input_nodes for source in _list_sources(x))]
    return [tensor]


def _key(tensor: Node, layer: Node) -> tuple[OpId, int]:
    return ir.identity(tensor), op_info.channel_dim(layer)


def _choose_for_one_range(layers: Sequence[Node], channels: Channels) -> _Scaling:
    """Return the factors with which static layers lose least."""
    excess = channels.excess
    unscaled = _predict_static_noise(layers, channels, torch.ones_like(excess), 1)
    noises = {
        power: _predict_static_noise(layers, channels, excess**power, channels.find_headroom(power))
        for power in _POWERS
    }
    best = min(noises, key=noises.__getitem__)
    return _Scaling(excess**best, unscaled / noises[best] if noises[best] > 0 else 0, channels.find_headroom(best))


def _predict_static_noise(layers: Sequence[Node], channels: Channels, factors: Tensor, headroom: float) -> float:
    """Return what rounding the activation and the weights adds to the layers' results, up to a constant factor."""
    activation_step, noise = channels.measure_span(factors) * headroom / 255, 0.0
    for layer in layers:
        scaled, dim = read_weight(layer)
        scaled = scaled * channel_scaling.spread_over_inputs(layer, factors)
        weight_steps = int8_scales(scaled, dim)
        energies = channel_scaling.spread_over_inputs(layer, channels.mean_squares / factors.square())
        noise += activation_step**2 * float(scaled.square().sum())
        noise += float((weight_steps.square() * energies).expand_as(scaled).sum())
    return noise


def _choose_for_rows(layers: Sequence[Node], channels: Channels) -> _Scaling:
    """Do the same for dynamic layers. Their noise is the product of the mean squares of activations and weights."""
    of_weights = torch.zeros_like(channels.low)
    for layer in layers:
        data, dim = read_weight(layer)
        for block in lazy.read_blocks(data if dim == 0 else data.t()):
            of_weights += block.square().sum(0)
    x_sizes, weight_sizes = (one.sqrt() + _FLOOR * one.sqrt().mean() for one in (channels.mean_squares, of_weights))
    if not (x_sizes.all() and weight_sizes.all()):
        return _Scaling(torch.ones_like(x_sizes), 0, 1)
    factors = (x_sizes / weight_sizes) ** _POWER_FOR_ROWS
    before, after = ((x_sizes / one).norm() * (weight_sizes * one).norm() for one in (1, factors))
    return _Scaling(factors / factors.median(), float(before / after) ** 2, 1)
