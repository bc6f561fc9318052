"""Models that take a gradient inside `forward`."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import lowerkit
from harness import Fn, check, ops_on
from lowerkit import LowerkitError


def make_energy():
    return nn.Sequential(nn.Linear(3, 8), nn.Softplus(), nn.LayerNorm(8), nn.Linear(8, 1), nn.Tanh())


@torch.enable_grad()
def derivatives(m, x):
    x = x.detach().requires_grad_()
    energy = m.energy(x) * x.detach().norm(dim=1, keepdim=True)
    [slope] = torch.autograd.grad(energy, x, torch.ones_like(energy), create_graph=True)
    return energy.detach(), slope.detach(), torch.autograd.grad(slope[:, 0].sum(), x)[0]


@torch.enable_grad()
def saliency(m, x):
    x = x.clone().requires_grad_()
    m.energy(x).sum().backward()
    return x.grad.abs()


WAYS = {
    "first and second derivatives": derivatives,
    "backward": saliency,
    "torch.func.grad": lambda m, x: torch.func.grad(lambda y: m.energy(y).sum())(x),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in ("backward",) else pytest.mark.long) for name in WAYS]
)
def test_a_gradient_is_part_of_the_program(name):
    model, shapes = Fn(WAYS[name], energy=make_energy()), (({0: Dim("atoms", max=9)},),)
    model.energy[0].bias.grad = torch.ones(8)
    check(model, (5, 3), more=[[(1, 3)], [(9, 3)]], backends=["xnnpack"], dynamic_shapes=shapes, verify=True)
    assert model.energy[0].weight.grad is None
    assert torch.equal(model.energy[0].bias.grad, torch.ones(8))


@pytest.mark.long
def test_a_derivative_in_forward_mode_is_part_of_the_program():
    check(Fn(lambda m, x: torch.func.jvp(m.energy, (x,), (x.cos(),)), energy=make_energy()[:2]), (5, 3), backends=[])


def test_a_gradient_without_enable_grad_is_explained():
    model = Fn(lambda x: torch.autograd.grad(x.requires_grad_().square().sum(), x))
    with pytest.raises(LowerkitError, match=r"with torch.enable_grad\(\)"):
        lowerkit.lower(model, torch.ones(3), [])


@pytest.mark.long
def test_the_gradient_of_an_image_goes_through_convolutions_pools_and_attention():
    layers = [nn.Conv2d(2, 4, 3, stride=2, groups=2), nn.MaxPool2d(2), nn.ConvTranspose2d(4, 2, 2), nn.Flatten(2)]
    energy = nn.Sequential(*layers, nn.TransformerEncoderLayer(9, 3, 4, batch_first=True), nn.Softplus())
    program = check(Fn(saliency, energy=energy), (1, 2, 10, 10), more=[[(1, 2, 10, 10)]], backends=["xnnpack"])
    assert not any("backward" in op for op in ops_on(program, "portable"))
