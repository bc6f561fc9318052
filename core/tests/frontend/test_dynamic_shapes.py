import itertools
import math

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import lowerkit
from harness import Fn, check
from lowerkit import LowerkitError
from lowerkit.plugin import hookimpl
from toy import Toy

N = Dim("n", max=8)


def dynamic(function, *specs, dims, more=(), **options):
    return check(function, *specs, backends=[], dynamic_shapes=(tuple(dims),), more=more, verify=True, **options)


def labels(program):
    """Return the labels of the calls with the example's values, which come before those with fresh ones."""
    tried = [one["label"] for one in program.report.to_dict()["verification"]["inputs"]]
    return list(itertools.takewhile(lambda label: not label.startswith("fresh values"), tried))


def test_an_example_of_size_one_may_be_dynamic():
    program = dynamic(lambda x, y: x + y, (1, 3), (1, 3), dims=[{0: N}, {0: N}], more=[[(8, 3), (8, 3)]])
    assert program.report.to_dict()["methods"]["forward"]["inputs"][0]["bounds"] == [[1, 8], [3, 3]]


def test_verification_tries_the_ends_of_each_dim():
    program = dynamic(torch.relu, (2, 4), dims=[{0: N, 1: Dim("m", min=3, max=6)}])
    assert labels(program) == ["the example inputs", "n=1, m=3", "n=8, m=6", "n=3, m=5", "n=1, m=4", "n=2, m=3"]


@pytest.mark.parametrize("dim", [Dim("clips"), Dim.DYNAMIC, Dim.AUTO])
def test_a_dim_without_a_bound_shows_how_to_give_one(dim):
    with pytest.raises(LowerkitError, match=r'dimension 0 of .input.*Dim\("(clips|input_dim0)", max=\.\.\.\)'):
        lowerkit.lower(nn.ReLU(), torch.randn(2, 3), [], ({0: dim},))


def test_a_call_outside_the_bounds_is_refused():
    program = dynamic(lambda x, y: x.sum() + y, (3,), (6,), dims=[{0: N}, {0: 2 * N}], more=[[(1,), (2,)]])
    with pytest.raises(LowerkitError, match=r"size 9 in dimension 0.*1 <= n <= 8"):
        program(torch.ones(9), torch.ones(18))
    with pytest.raises(LowerkitError, match=r"must be 2\*n, which is 4"):
        program(torch.ones(2), torch.ones(6))


def test_a_dim_that_is_only_derived():
    program = dynamic(lambda x: x.view(x.shape[0] // 2, 2).sum(1), (6,), dims=[{0: 2 * N}], more=[[(16,)]])
    with pytest.raises(LowerkitError, match=r"must be 2\*n"):
        program(torch.ones(5))


def test_a_branch_that_export_assumed_is_checked_on_each_call():
    program = dynamic(
        lambda x: x + 1 if x.shape[0] % 2 == 0 else x - 1, (4,), dims=[{0: Dim.AUTO(max=9)}], more=[[(8,)]]
    )
    with pytest.raises(LowerkitError, match="exported for shapes with"):
        program(torch.ones(5))


def test_a_model_that_behaves_otherwise_at_size_one_is_caught():
    with pytest.raises(LowerkitError, match=r"n=1.*min=2"):
        dynamic(lambda x: x.squeeze() + 1, (3, 2), dims=[{0: N}])


def test_a_size_of_one_is_not_promised_where_it_leaves_nothing():
    program = dynamic(lambda x: x[1:] * 2, (4,), dims=[{0: Dim.AUTO(max=8)}])
    assert program.report.to_dict()["methods"]["forward"]["inputs"][0]["bounds"][0][0] >= 2


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.sum(0) / x.shape[0] + x.shape[0] ** -0.5,
        lambda x: x.clamp(max=x.shape[0] / 8),
        lambda x: x.flatten()[x.shape[0] :] * torch.arange(x.shape[0] * 2),
        lambda x: F.pad(x, (0, 0, 0, 10 - x.shape[0])),
        lambda x: (x[-1], x.shape[0] * 2),
        lambda x: x.cumprod(0),
        lambda x: x.roll(3, 0),
        lambda x: x.sort(0),
        lambda x: F.scaled_dot_product_attention(x[None], x[None], x[None], is_causal=True),
    ],
)
def test_sizes_as_numbers(function):
    dynamic(function, (5, 3), dims=[{0: Dim("n", min=2, max=8)}], more=[[(2, 3)], [(7, 3)]])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[x[:, 0] > 0].tanh(),
        lambda x: (x > 0).nonzero(),
        lambda x: x.masked_select(x > 0).sum(),
        lambda x: x * (x > 0).sum().item(),
    ],
)
def test_sizes_that_depend_on_data(function):
    check(function, (6, 3), more=[[(6, 3)]], backends=[], verify=True)


def test_an_assumption_about_a_scaled_size_is_checked_too():
    halved = Fn(lambda x: F.adaptive_max_pool2d(F.interpolate(x, scale_factor=0.5), 2))
    program = check(halved, (1, 1, 3, 4), backends=[], dynamic_shapes=(({2: Dim.AUTO(max=9)},),))
    with pytest.raises(LowerkitError, match="exported for shapes with"):
        program(torch.ones(1, 1, 8, 4))


@pytest.mark.parametrize(
    ("function", "largest", "named"), [(torch.relu, 10**9, "'args_0'"), (lambda x: x @ x.T, 10**5, "aten.mm")]
)
def test_a_tensor_past_the_limit_is_refused_before_anything_runs(function, largest, named):
    with pytest.raises(lowerkit.LowerkitError, match=f"{named}.* GB at shape .{largest}.*limit.*2 GB.*max of a Dim"):
        lowerkit.lower(Fn(function), torch.ones(3, 4), [], dynamic_shapes=[({0: Dim("rows", max=largest)},)])


def test_a_keyword_that_forward_takes_as_kwargs_may_be_dynamic():
    class Model(torch.nn.Module):
        def forward(self, x, **kwargs):
            return x + kwargs["y"]

    inputs = {"y": torch.ones(1, 2), "x": torch.ones(1, 2)}
    program = lowerkit.lower(Model(), inputs, [], dict.fromkeys(inputs, {0: Dim("batch", max=5)}))  # noqa: RUF024
    assert program(x=torch.ones(5, 2), y=torch.ones(5, 2)).sum() == 20


def test_a_view_whose_dims_cannot_all_be_largest_at_once_loads():
    dynamic(lambda x: F.pixel_unshuffle(x, 2), (2, 6, 2), dims=[{2: Dim.AUTO(min=2, max=11)}])


class Enumerating(Toy):
    """A backend that takes no op, and only these sizes."""

    def __init__(self, sizes):
        super().__init__(name="enumerating")
        self.sizes = sizes

    @hookimpl
    def lowerkit_enumerated_sizes(self):
        return self.sizes


def enumerated(sizes, function=torch.relu, dims=None, verify=True):
    shapes = ((dims or {0: N, 1: Dim("m", min=3, max=12)},),)
    return lowerkit.lower(Fn(function), torch.randn(2, 4), [Enumerating(sizes)], shapes, verify=verify)


def test_verification_tries_the_enumerated_sizes_and_the_ends_of_other_dims():
    program = enumerated({("n",): [(2,), (5,)]})
    assert labels(program) == ["the example inputs", "n=5, m=4", "n=2, m=3", "n=2, m=12", "n=2, m=5"]
    assert "Method forward takes only these enumerated sizes: n=2; n=5." in program.report.to_dict()["notes"]


def test_of_many_combinations_verification_tries_each_size_and_the_extremes():
    program = enumerated({("n",): [(n,) for n in range(1, 9)], ("m",): [(m,) for m in range(3, 13)]})
    tried = [["n=2", "m=4"], *(label.split(", ") for label in labels(program)[1:])]
    assert (len({n for n, _ in tried}), len({m for _, m in tried}), len(tried)) == (8, 10, 11)
    assert ["n=8", "m=12"] in tried


def test_enumerated_sizes_are_stored_as_a_condition_of_format_1():
    program = enumerated({("n", "m"): [(2, 4), (1, 6)]})
    assert b'"conditions": ["n == 2 and m == 4 or n == 1 and m == 6"]' in program.buffer
    runner = lowerkit.load(program.buffer)
    assert runner(torch.ones(1, 6)).sum() == 6
    for shape in [(2, 6), (9, 4)]:
        with pytest.raises(LowerkitError, match="only for these enumerated sizes: n=2, m=4; n=1, m=6"):
            runner(torch.ones(shape))


def test_a_call_to_verify_must_have_an_enumerated_size():
    with pytest.raises(LowerkitError, match=r"Verify.inputs\[0\].*has n=3"):
        enumerated({("n",): [(2,), (5,)]}, verify=lowerkit.Verify(inputs=[torch.ones(3, 4)]))


def test_an_enumerated_size_must_meet_what_export_assumed():
    with pytest.raises(LowerkitError, match=r"args_0__dim0=5.*exported for shapes with"):
        enumerated(
            {("args_0__dim0",): [(2,), (5,)]}, lambda x: x + 1 if x.shape[0] % 2 else x - 1, {0: Dim.AUTO(max=9)}
        )


@pytest.mark.parametrize(("kernel", "stride"), [(3, 2), (5, 2), (2, 1), (3, 3), (2, 4)])
def test_same_padding_names_a_size_once(kernel, stride):
    def pool_twice(x):
        for _ in range(2):
            amount = max((math.ceil(x.shape[2] / stride) - 1) * stride + kernel - x.shape[2], 0)
            x = F.avg_pool1d(F.pad(x, (amount // 2, amount - amount // 2)), kernel, stride)
        return x

    shapes, more = (({2: Dim("length", min=40, max=100)},),), [[(1, 2, length)] for length in (40, 41, 42, 43, 99)]
    program = check(pool_twice, (1, 2, 64), more=more, backends=[], dynamic_shapes=shapes)
    formula = program.report.to_dict()["ops"][-1]["results"][0]["shape"][-1]
    assert formula.count("length") == 1 or stride > kernel  # Windows with gaps between them leave no such steps.
