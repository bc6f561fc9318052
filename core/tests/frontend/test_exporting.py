"""Models that torch.export alone refuses, or traces only for the example's sizes."""

import pytest
import torch
from torch import nn
from torch._higher_order_ops import associative_scan
from torch.export import Dim
from torch.nn import functional as F

import lowerkit
from harness import Fn, check
from lowerkit import LowerkitError, LowerkitWarning

N = Dim("n", min=2, max=40)


def notes(program):
    return "\n".join(program.report.to_dict()["notes"])


def bounds(program):
    return program.report.to_dict()["methods"]["forward"]["inputs"][0]["bounds"]


def check_lengths(model, shape, lengths, dim=N, **options):
    """The -1 in the shape takes each of the lengths in turn."""
    axis = shape.index(-1)
    example, *more = [[(*shape[:axis], length, *shape[axis + 1 :])] for length in lengths]
    model = model if isinstance(model, Fn) else Fn(lambda m, x: m.inner(x), inner=model)
    return check(model, *example, more=more, backends=[], dynamic_shapes=(({axis: dim},),), **options)


def spectrum(x):
    return torch.stft(x, 16, 4, window=torch.hann_window(16), return_complex=True).abs()


def attend_to_frames(m, x):
    frames = m.conv(x).transpose(1, 2)
    return (frames @ frames.transpose(1, 2)).softmax(-1).reshape(1, -1)


STRIDED = {
    "convolutions": nn.Sequential(nn.Conv1d(1, 2, 10, 5), nn.Conv1d(2, 2, 3, 2), nn.Flatten()),
    "frames": Fn(lambda x: x.unfold(-1, 16, 7).sum(-1).flatten()),
    "spectrum": Fn(lambda x: spectrum(x[0])),
}


@pytest.mark.parametrize("name", STRIDED)
def test_a_strided_length_keeps_the_users_bounds(name):
    program = check_lengths(STRIDED[name], (1, 1, -1), [100, 61, 203, 300], Dim("samples", min=60, max=300))
    assert bounds(program)[2] == [60, 300]
    with pytest.raises(LowerkitError, match="60 <= samples <= 300"):
        program(torch.ones(1, 1, 301))


@pytest.mark.parametrize("dim", [Dim("samples", min=10, max=99), Dim("samples", max=99)])
def test_a_strided_length_may_come_to_one_frame_but_not_to_none(dim):
    model = Fn(attend_to_frames, conv=nn.Conv1d(1, 4, 10, 5))
    assert bounds(check_lengths(model, (1, 1, -1), [40, 10, 14, 15, 99], dim, verify=True))[2] == [10, 99]


def test_a_guard_that_remains_is_warned_of_and_checked_on_each_call():
    with pytest.warns(LowerkitWarning, match=r"traced for sizes with .*n % 2"):
        program = check_lengths(Fn(lambda x: x.view(-1, 2).sum(1)), (-1,), [6, 40])
    with pytest.raises(LowerkitError, match="exported for shapes with"):
        program(torch.ones(7))


def test_a_slice_that_only_some_lengths_reach_holds_for_all():
    check_lengths(Fn(lambda x: x[:10] * 2), (-1,), [20, 3, 10, 40])


def test_a_python_loop_over_a_dynamic_size_is_refused_with_its_module_and_line():
    with pytest.raises(LowerkitError, match=r"in inner.1 at .*test_exporting.py:\d+ .*holds only if n == 8\."):
        check_lengths(nn.Sequential(nn.ReLU(), Fn(lambda x: sum(row for row in x))), (-1,), [8])


def pad_to_whole_frames(m, x):
    frames = torch.ceil((x.shape[-1] - m.width) / m.stride).long()
    return F.pad(x, (0, frames * m.stride + m.width - x.shape[-1])).unfold(-1, 4, 3)


def warp(x):
    theta = torch.tensor([[[0.9, 0.2, 0.1], [-0.2, 1.1, 0.0]]])
    return [F.affine_grid(theta, x.shape, align_corners=aligns) for aligns in (False, True)]


def decode(m, x):
    mask = nn.Transformer.generate_square_subsequent_mask(x.shape[0])
    return m.transformer(x, x, tgt_mask=mask)


SIZED = {
    "linspace": (Fn(lambda x: x * torch.linspace(-1, 3, x.shape[0])), (-1,)),
    "logspace": (Fn(lambda x: x * torch.logspace(0, 1, x.shape[0])), (-1,)),
    "windows": (Fn(lambda x: x * torch.hann_window(x.shape[0]) + torch.hamming_window(x.shape[0], False)), (-1,)),
    "max_pool1d": (nn.Sequential(nn.MaxPool1d(3, 2, 1), nn.MaxPool1d(2, ceil_mode=True)), (1, 2, -1)),
    "len": (Fn(lambda x: x.sum() / len(x)), (-1,)),
    "int": (Fn(lambda x: x[: int(x.shape[0] * 0.5)] / float(x.shape[0])), (-1,)),
    "affine_grid": (Fn(warp), (1, 1, -1, 3)),
    "cdist": (Fn(lambda x: [torch.cdist(x, x + 1, p) for p in (1.0, 2.0)]), (-1, 3)),
    "transformer": (Fn(decode, transformer=nn.Transformer(8, 2, 1, 1, 8)), (-1, 1, 8)),
    "padding from tensors": (
        Fn(pad_to_whole_frames, width=nn.Buffer(torch.tensor(4)), stride=nn.Buffer(torch.tensor(3))),
        (1, -1),
    ),
}


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("name", SIZED)
def test_a_function_of_a_dynamic_size(name):
    check_lengths(*SIZED[name], [12, 8, 9, 40], Dim("n", min=8, max=40))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.vmap(torch.dot)(x, x.flip(0)),
        lambda x: torch.vmap(torch.vmap(lambda a: a.sin() * 2), in_dims=1)(x),
        lambda x: associative_scan(lambda a, b: a * b, x, 0, combine_mode="generic"),
    ],
)
def test_a_transformed_function(function):
    check(function, (5, 3), more=[[(5, 3)]], backends=[])


def test_a_branch_on_a_buffer_that_never_changes_is_decided():
    check(Fn(lambda m, x: x + 1 if m.flag else x - 1, flag=nn.Buffer(torch.tensor(True))), (3,), backends=[])


def test_a_branch_on_state_is_not_decided_by_its_first_value():
    def step(m, x):
        y = x + 1 if m.calls > 0 else x - 1
        m.calls.add_(1)
        return y

    with pytest.raises(LowerkitError, match="depends on the values in a tensor"):
        lowerkit.lower(Fn(step, calls=nn.Buffer(torch.tensor(0))), torch.ones(3), [], verify=False)


def test_a_branch_on_an_input_names_the_module_the_line_and_the_cure():
    model = nn.Sequential(nn.ReLU(), Fn(lambda x: x + 1 if x.sum() > 0 else x - 1))
    with pytest.raises(LowerkitError, match=r"in 1 at .*test_exporting.py:\d+ \(`.*x.sum\(\) > 0.*torch.cond"):
        lowerkit.lower(model, torch.ones(3), [])


def test_a_failed_export_leaves_no_mode_behind():
    with pytest.raises(LowerkitError, match="ZeroDivisionError"):
        lowerkit.lower(Fn(lambda x: x + 1 // 0), torch.ones(3), [])
    assert not torch.overrides.has_torch_function((torch.ones(1),))


def test_an_int_argument_may_be_dynamic():
    shapes = ((None, Dim("count", min=1, max=6)),)
    more = [[(6,), 1], [(6,), 6]]
    program = check(lambda x, n: x[:n] * n, (6,), 4, more=more, backends=[], dynamic_shapes=shapes, verify=True)
    assert lowerkit.load(program.buffer)(torch.ones(6), 2).tolist() == [2, 2]
    with pytest.raises(LowerkitError, match="1 <= count <= 6"):
        program(torch.ones(6), 7)
    with pytest.raises(LowerkitError, match="must be an int, not float"):
        program(torch.ones(6), 2.5)


def test_a_dynamic_int_needs_a_largest_value():
    with pytest.raises(LowerkitError, match=r"is a dynamic int and has no largest value.*Dim"):
        lowerkit.lower(Fn(lambda x, n: x * n), (torch.ones(3), 4), [], ((None, Dim.DYNAMIC),))
