"""Tuning must choose well on a busy device. The times here are made up, with the noise of one."""

import random

import pytest
import torch

from lowerkit.devices.device import CostUnit, Timing
from lowerkit.tuning.benchmark import MARGINS, find_costs


class BusyDevice:
    """A program is its true cost. The load on the device drifts, and a call is often interrupted for long."""

    def __init__(self, seed, unit=CostUnit.MS, noise=1):
        self.random, self.unit, self.noise, self.loads = random.Random(seed), unit, noise, 0

    def benchmark(self, ptes, inputs, threads, rounds):
        self.loads += 1
        loads = [1 + self.noise * self.random.random() for _ in range(rounds.min_rounds if self.noise else 1)]
        return [Timing([torch.ones(1)], [cost * load * self.draw_delay() for load in loads]) for cost in ptes]

    def draw_delay(self):
        interruption = self.random.uniform(0, 2) if self.random.random() < 0.15 else 0
        return 1 + self.noise * (self.random.uniform(0, 0.15) + interruption)


def choose(device, costs):
    found = find_costs(device, costs, [], 1, 0, 1e-5)
    return min(found, key=lambda name: found[name] * (MARGINS[device.unit] if name == "usual" else 1))


@pytest.mark.parametrize(
    ("costs", "best"),
    [
        ({"usual": 100, "a": 103, "b": 106, "c": 110}, "usual"),
        ({"usual": 100, "a": 100}, "usual"),
        ({"usual": 100, "a": 105, "b": 80, "c": 200}, "b"),
    ],
)
def test_noise_seldom_chooses(costs, best):
    assert sum(choose(BusyDevice(seed), costs) == best for seed in range(200)) >= 192


def test_a_form_that_is_far_slower_is_loaded_once():
    device = BusyDevice(0)
    assert (choose(device, {"usual": 100, "a": 300}), device.loads) == ("usual", 1)


@pytest.mark.parametrize(("count", "chosen"), [(900, "usual"), (800, "a")])
def test_a_count_is_taken_once_and_must_win_by_a_wide_margin(count, chosen):
    device = BusyDevice(0, CostUnit.INSTRUCTIONS, noise=0)
    assert (choose(device, {"usual": 1000, "a": count}), device.loads) == (chosen, 1)
