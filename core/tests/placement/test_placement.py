import pytest
import torch
from torch import nn

import lowerkit
from harness import Fn, ops_on, partitions, reasons
from lowerkit.plugin import Claim, Compiled, Decline, constant, hookimpl
from toy import Toy, aten

X = torch.randn(2, 3)
ARITHMETIC = [aten.relu.default, aten.add.Tensor, aten.mul.Tensor, aten.linear.default]


def lower(function, backends, x=X):
    return lowerkit.lower(function if isinstance(function, nn.Module) else Fn(function), x, backends, verify=False)


def test_a_path_through_a_fallback_cuts_the_partition_and_makes_no_cycle():
    program = lower(lambda x: (y := x.relu()) + y.erf(), [Toy(ARITHMETIC)])
    assert [one["ops"] for one in partitions(program)] == [1, 1]


def test_independent_branches_share_one_delegate_call():
    program = lower(lambda x: (x.relu(), x.erf() * 2, x + 1), [Toy(ARITHMETIC)])
    assert [one["ops"] for one in partitions(program)] == [3]


def test_no_partition_only_moves_data():
    program = lower(lambda x: x.permute(1, 0).erf(), [Toy([aten.permute.default])])
    assert partitions(program) == []
    assert "only move data" in reasons(program, "toy")[0]


def test_a_large_transposition_is_worth_a_partition():
    model, backends = Fn(lambda x: x.permute(1, 0).erf()), [Toy([aten.permute.default])]
    assert ops_on(lower(model, backends, torch.rand(256, 256)), "toy") == ["permute"]
    assert partitions(lower(model, backends, torch.rand(1, 2**16))) == []


def test_an_early_move_joins_the_partition_that_uses_it():
    first, second = Toy([aten.permute.default, aten.add.Tensor], name="first"), Toy([aten.relu.default], name="second")
    program = lower(lambda x: x.permute(1, 0) + x.relu(), [first, second], torch.randn(3, 3))
    assert ops_on(program, "first") == ["permute", "add"]
    assert len(partitions(program)) == 2


class Pairs(Toy):
    """Claims a relu together with the add that uses it."""

    @hookimpl
    def lowerkit_op_support(self, node):
        return (
            Claim((node, *[x for x in node.users if x.target is aten.add.Tensor]))
            if node.target is aten.relu.default
            else Decline("no")
        )


def test_a_claim_of_several_nodes_is_not_split():
    program = lower(lambda x: x.relu() + x.erf(), [Pairs()])
    assert [one["ops"] for one in partitions(program)] == [2]


def test_a_claim_that_would_make_a_cycle_is_withdrawn():
    program = lower(lambda x: (y := x.relu()) + y.erf(), [Pairs()])
    assert partitions(program) == []
    assert "must run between" in reasons(program, "toy")[0]


def test_a_partition_that_compile_declines_goes_to_the_next_backend():
    class Full(Toy):
        @hookimpl
        def lowerkit_compile(self, partitions):
            return {method: [Decline("out of memory") for _ in listed] for method, listed in partitions.items()}

    program = lower(torch.relu, [Full(ARITHMETIC, name="full"), Toy(ARITHMETIC)])
    assert ops_on(program, "toy") == ["relu"]
    assert reasons(program, "full") == ["out of memory"]


def test_constants_are_folded_before_a_backend_sees_them():
    toy = Toy(ARITHMETIC)
    model = Fn(lambda m, x: x * (m.scale.exp() + torch.arange(3)), scale=nn.Parameter(torch.zeros(3)))
    program = lower(model, [toy])
    assert [op["op"] for op in program.report.to_dict()["ops"]] == ["aten.mul.Tensor"]
    assert constant(toy.partitions[0].nodes[0].args[1]).tolist() == [1, 2, 3]


def test_folding_does_not_blow_up_the_file():
    program = lower(lambda x: x.sum() + torch.arange(2000.0)[:, None] * torch.arange(2000.0), [])
    assert len(program.buffer) < 100_000


def test_random_ops_are_neither_folded_nor_merged():
    with pytest.warns(lowerkit.LowerkitWarning, match="not verified.*random numbers"):
        program = lowerkit.lower(Fn(lambda x: (x + torch.rand(2, 3), x + torch.rand(2, 3))), X, [])
    first, second = program(X)
    assert not torch.equal(first, second)
    assert not torch.equal(first, program(X)[0])
    assert "random numbers" in str(program.report)


def test_repeated_ops_are_computed_once():
    assert ops_on(lower(lambda x: x.erf() + x.erf(), []), "portable") == ["erf", "add"]


def test_compile_specs_and_named_data_reach_the_file():
    class Stores(Toy):
        @hookimpl
        def lowerkit_compile(self, partitions):
            data = {"a-key": torch.tensor(list(b"the weights"), dtype=torch.uint8)}
            return {"forward": [Compiled(b"the payload", {"a-spec": b"its value"}, data, delegate_id="OtherId")]}

    buffer = lower(torch.relu, [Stores(ARITHMETIC)]).buffer
    assert all(
        text in buffer for text in (b"the payload", b"a-spec", b"its value", b"a-key", b"the weights", b"OtherId")
    )


def test_a_program_that_this_host_cannot_run_is_returned_with_a_warning():
    with pytest.warns(lowerkit.LowerkitWarning, match="cannot run the delegate of toy"):
        program = lowerkit.lower(nn.ReLU(), X, [Toy(ARITHMETIC)])
    assert program.report.to_dict()["verification"]["status"] == "skipped"
    with pytest.raises(lowerkit.LowerkitError, match="ToyBackend"):
        program(X)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(3, 3), nn.ReLU(inplace=True)) for _ in range(2))
        self.head = nn.Linear(3, 3)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x) + 1


@pytest.mark.parametrize(
    ("skip", "kept"),
    [
        (["head"], "linear relu linear relu add"),
        ("blocks", "linear add"),
        (["blocks.*.1"], "linear linear linear add"),
        ([nn.Linear], "relu relu add"),
        (lambda net: [net.blocks[1]], "linear relu linear add"),
        ([aten.add], "linear relu linear relu linear"),
        ([aten.relu.default, "aten::add"], "linear linear linear"),
        (["ReLU"], "linear linear linear add"),
        (["aten.linear"], "relu relu add"),
    ],
)
def test_skip_keeps_modules_and_ops_off_a_backend(skip, kept):
    net, toy = Net(), Toy([*ARITHMETIC, aten.addmm.default], [aten.linear.default])
    program = lower(net, [lowerkit.backend(toy, skip=skip(net) if callable(skip) else skip)])
    assert ops_on(program, "toy") == kept.split()
    assert all("skip=" in reason for reason in reasons(program, "toy"))


class Sliced(torch.nn.Module):
    """With a module under two names, torch.export names the items of a slice in its own way."""

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(4, 4) for _ in range(3))
        self.first = self.layers[0]

    def forward(self, x):
        for layer in self.layers[1:]:
            x = layer(x)
        return x


def test_skip_knows_the_items_of_a_sliced_list_by_their_own_names():
    backend = lowerkit.backend(Toy([*ARITHMETIC, aten.addmm.default], [aten.linear.default]), skip=["layers.2"])
    program = lowerkit.lower(Sliced().eval(), torch.ones(1, 4), [backend], verify=False)
    assert ops_on(program, "toy") == ["linear"] and "in layers.2" in str(program.report)


def test_a_skip_that_matches_nothing_is_an_error():
    with pytest.raises(lowerkit.LowerkitError, match=r"'haed' matches no module.*'head'"):
        lower(Net(), [lowerkit.backend(Toy(), skip=["haed"])])
