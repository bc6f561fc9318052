"""What has been learnt, from noisy runs, of how far rounding can move the elements of one tensor."""

import torch

from lowerkit.verify import regions

# In one element, a sound program may be off by this multiple of what a noisy run showed there.
_OWN = 2.5
# It may also be off by this multiple of what the run showed for nine in ten elements.
_TYPICAL = 3
# In the root mean square, it may be off by this multiple.
_OVERALL = 3
# A tie that flips moves an element by the same in every run, so it needs only this multiple.
_FLIPPED = 1.25
# An integer kernel may land this many steps from the exact result, though no noisy run did.
_STEPS = 3
# Along an axis this short, each place is likely to be a quantity of its own, such as a coordinate or a score.
_FEW_FIELDS = 16
# A slice with this number of values shows how far its outliers go.
_MANY_VALUES = 256


def as_float(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor in a real float dtype that holds each of its values."""
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return tensor if tensor.dtype == torch.float32 else tensor.double()


class ErrorBound:
    """The error that rounding explains in one tensor. It grows with each run that it is shown.

    Attributes:
        own: For each element, the error that its own movements explain. A near tie shows only here.
        overall: The root mean square of the errors that rounding explains.
        surprises: How many elements the last noisy run has moved further than the earlier runs explained. In a deep
            quantized model each run upsets other elements, so no number of runs would show them all.
        may_change_shape: Whether a size that depends on data was seen to change.
    """

    def __init__(self, exact: torch.Tensor, step: float = 0) -> None:
        """`step` is the gap between the values that the tensor can have, if it is quantized."""
        self._exact, self._step = as_float(exact), step
        self._typical = 0.0
        self.own = torch.zeros_like(self._exact)
        self.overall = step
        self.surprises = 0
        self.may_change_shape = False

    def add_noisy_run(self, result: torch.Tensor, gain: float) -> None:
        """Learn from a run whose noise was `gain` times that of rounding."""
        if (distances := self._measure(result)) is None:
            return
        distances /= gain
        if self.own.any():
            self.surprises = int((distances > self.own + self.typical).sum())
        self.own = torch.maximum(self.own, _OWN * distances)
        # The zeros that a ReLU leaves would make any tensor look quiet.
        live = distances[(distances > 0) | (self._exact != 0)]
        self._typical = max(self._typical, _TYPICAL * regions.quantile(regions.sample(live), 0.9))
        self.overall = max(self.overall, _OVERALL * root_mean_square(distances))

    def add_flipped_run(self, result: torch.Tensor) -> None:
        """Learn from a run in which the near ties went the other way."""
        if (distances := self._measure(result)) is not None:
            self.own = torch.maximum(self.own, _FLIPPED * distances)

    @property
    def typical(self) -> torch.Tensor:
        """The error that each element is allowed because its neighbours move, which a few runs cannot tell of itself.

        A slice in which most elements moved, and all of them little, does not get what the louder slices need.
        """
        typical = torch.full_like(self.own, self._typical)
        shape = self.own.shape
        for others in regions.list_slicings(shape, 1):
            size = shape.numel() // self.own.amax(others).numel()
            if size >= regions.SMALLEST_SLICE or shape.numel() // size <= _FEW_FIELDS:
                is_live = (self.own > 0).sum(others, keepdim=True) > size * 0.9
                # The smaller a slice, the likelier it is to have been quiet by chance.
                loudest = self.own.amax(others, keepdim=True) * (2 + 32 / size)
                typical = torch.minimum(typical, loudest.where(is_live, torch.inf))
        return typical.clamp(min=_STEPS * self._step)

    @property
    def loudest(self) -> torch.Tensor:
        """For each element, the largest error that is explained in its quietest large slice."""
        shape = self.own.shape
        loudest = self.own.max().expand(shape)
        for others in regions.list_slicings(shape, 1):
            if shape.numel() // (peaks := self.own.amax(others, keepdim=True)).numel() >= _MANY_VALUES:
                loudest = torch.minimum(loudest, peaks)
        return loudest

    def _measure(self, result: torch.Tensor) -> torch.Tensor | None:
        result = as_float(result)
        if result.shape != self._exact.shape:
            self.may_change_shape = True
            return None
        return (result - self._exact).abs().nan_to_num(0, 0, 0)


def root_mean_square(values: torch.Tensor) -> float:
    return float(values.norm(dtype=torch.float64)) / max(values.numel(), 1) ** 0.5
