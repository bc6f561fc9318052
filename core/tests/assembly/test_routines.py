"""Routines on ExecuTorch's runtime: their operations, their control flow and memory, and their calls to methods."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import lowerkit
from harness import Fn, Linked
from lowerkit import LowerkitError, Method
from lowerkit import assembly as asm
from lowerkit.assembly import Parameter, Routine
from lowerkit.runtime import reading

VECTOR = Parameter("x", torch.int32, ["n"], [100])


def load(write, *parameters):
    return lowerkit.load(asm.write_program({"forward": Routine(write, parameters)}))


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def walk(steps):
    places = [0]
    while places[-1] < len(steps):
        places.append(places[-1] + int(steps[places[-1]]))
    return ints(*places[:-1])


def find_nearest(x, pick, default):
    return ints(*(pick([j for j in range(len(x)) if x[j] > 4], i, default) for i in range(len(x))))


SAME_IN_TORCH = {
    "arithmetic": lambda x: (3 - x) * x + 2 - (x >> 1) + x % 4,
    "bits": lambda x: (x & 6) | (x >> x % 2),
    "comparisons": lambda x: ((x < 3) | ~(x != 7)) & (x >= x * 0) & (x <= 8),
    "a mask": lambda x: x[x > 4],
    "a mask of a mask": lambda x: x[x > 9][x[x > 9] > 0],
    "places": lambda x: x[x * 0],
    "slices": lambda x: x[1:-1][:3][-2:],
    "clamping": lambda x: x.clamp(2, 6).maximum(9 - x).minimum(x * 2),
    "mixed dtypes": lambda x: x.long() * 2**40 % (x + 1_000_003) + (x > 2),
}
OTHERWISE_IN_TORCH = {
    "shifting on": (lambda x: asm.shift(x, 2, -1), lambda x: torch.cat([x, ints(-1, -1)])[2:]),
    "shifting back": (lambda x: asm.shift(x, -2, -1), lambda x: torch.cat([ints(-1, -1), x])[:-2]),
    "sums": (
        lambda x: asm.cat(x.cumsum(), asm.array([asm.sum_up(x > 4)])),
        lambda x: ints(*x.cumsum(0), (x > 4).sum()),
    ),
    "repeats": (lambda x: asm.repeat_indices(x, 1000), torch.repeat_interleave),
    "choices": (
        lambda x: asm.where(x > 4, x, asm.where(x < 2, 7, x * 2)),
        lambda x: x.where(x > 4, (x * 2).where(x >= 2, 7)),
    ),
    "following": (lambda x: asm.follow(x + 1), lambda x: walk(x + 1)),
    "the nearest before": (
        lambda x: asm.nearest_before(x > 4),
        lambda x: find_nearest(x, lambda found, i, none: max([none, *(j for j in found if j <= i)]), -1),
    ),
    "the nearest after": (
        lambda x: asm.nearest_after(x > 4),
        lambda x: find_nearest(x, lambda found, i, none: min([none, *(j for j in found if j > i)]), len(x)),
    ),
}


@pytest.mark.parametrize("name", [*SAME_IN_TORCH, *OTHERWISE_IN_TORCH])
def test_an_operation_agrees_with_torch_at_every_size(name):
    write, compute = OTHERWISE_IN_TORCH.get(name) or (SAME_IN_TORCH[name],) * 2
    run = load(write, VECTOR)
    for size in (100, 0, 1, 2, 17, 0, 64):  # Each call starts from the shapes that the last has left.
        x = torch.randint(10, (size,), dtype=torch.int32)
        assert run(x).tolist() == compute(x).tolist()


def test_numbers_compute_as_in_python():
    def compute(a, b, both, either):
        return [
            a + b,
            3 - a,
            a * b,
            a // b,
            a % b,
            a / b,
            a == b,
            a != b,
            a < b,
            both(a > 1, b > 1),
            either(a > 7, b > 4),
        ]

    def write(x):
        return asm.array(compute(x[0], x[1], lambda p, q: p & q, lambda p, q: p | q), torch.float64)

    run = load(write, VECTOR)
    for a, b in ((7, 2), (0, 5), (3, 3), (9, 1)):
        assert run(ints(a, b)).tolist() == compute(a, b, lambda p, q: p and q, lambda p, q: p or q)


def test_loops_branches_and_writes_in_place():
    def sort(x):
        x = asm.variable(x)
        for end in asm.each(x.size, 1):
            place = asm.variable(end)
            with asm.loop() as sinking:
                sinking.leave_unless(place > 0)
                with asm.when(x[place - 1] <= x[place]):
                    sinking.leave()
                x[place - 1], x[place] = x[place], x[place - 1]
                place.set(place - 1)
        return x

    run = load(sort, VECTOR)
    for size in (0, 1, 50):
        x = torch.randint(-99, 99, (size,), dtype=torch.int32)
        assert run(x).tolist() == sorted(x.tolist())


def test_memory_is_shared_but_not_with_what_a_later_round_reads():
    def write(x):
        doubled, total = x * 2, asm.variable(x * 0)
        for _ in asm.each(3):
            total.set(total + doubled)
            chain = x
            for _ in range(50):
                chain = chain + 1
            total.set(total + chain)
        return total

    pte = asm.write_program({"forward": Routine(write, [VECTOR])})
    assert lowerkit.load(pte)(ints(1, 2)).tolist() == [3 * (2 + 51), 3 * (4 + 52)]
    [plan] = reading.parse(pte)[0].execution_plan
    assert sum(plan.non_const_buffer_sizes) <= 6 * 448


def test_what_nothing_reads_is_left_out():
    def write(x):
        unused = asm.variable(x.cumsum())
        with asm.when(x.size > 1):
            unused.set(unused.topk(1)[0])
        return x + 1

    assert not {"aten::cumsum.out", "aten::topk.values"} & load(write, VECTOR).contents.kernels


def test_what_is_kept_lasts_until_a_reset_and_through_a_refusal():
    def write(x):
        seen, calls = asm.kept_array(8), asm.kept(0)
        asm.require(seen.size + x.size <= 8, "there is no more room")
        seen.set(asm.cat(seen, x))
        calls.set(calls + 1)
        return seen, asm.array([calls])

    run = load(write, VECTOR)
    run(ints(1, 2))
    with pytest.raises(LowerkitError, match="refuses this call: there is no more room"):
        run(ints(*range(7)))
    assert [output.tolist() for output in run(ints(3))] == [[1, 2, 3], [2]]
    run.reset()
    assert [output.tolist() for output in run(ints(4))] == [[4], [1]]


def test_mistakes_in_writing_a_routine_are_told():
    def leak(x):
        with asm.when(x.size > 0):
            inside = x + 1
        return inside * 2

    with pytest.raises(ValueError, match="Carry it out in a variable"):
        load(leak, VECTOR)
    with pytest.raises(TypeError, match="branch on it with `when`"):
        load(lambda x: x if x.size > 0 else x + 1, VECTOR)


@pytest.fixture(scope="module")
def adder():
    """Return a program whose `forward` keeps a running sum, and whose `twice` calls that from two places."""

    def forward(m, x):
        torch._assert_async((x >= 0).all(), "a value is negative")
        return m.total.add_(torch.cond(x.sum() > 9, torch.neg, torch.abs, (m.layer(x),)).sum(0)) * 1

    def twice(x):
        asm.call("forward", x)
        return asm.call("forward", x * 2)

    model = Fn(forward, layer=nn.Linear(2, 50_000), total=nn.Buffer(torch.ones(50_000))).eval().requires_grad_(False)
    method = Method(model, torch.ones(3, 2), dynamic_shapes=(({0: Dim("rows", min=1, max=4)},),))
    rows = Parameter("x", torch.float32, ["rows", 2], [6, 2])
    return model, lowerkit.lower(Linked({"forward": method}, {"twice": Routine(twice, [rows])}), backends=[])


def test_a_routine_runs_a_method_with_state_of_its_own(adder, tmp_path):
    model, program = adder
    program.save(tmp_path / "m.pte", weights=tmp_path / "m.ptd")
    x = torch.ones(3, 2)
    once, doubled = model.layer(x).abs().sum(0), -model.layer(2 * x).sum(0)
    for runner in (lowerkit.load(program.buffer), lowerkit.load(tmp_path / "m.pte", weights=tmp_path / "m.ptd")):
        for calls in (1, 2):
            torch.testing.assert_close(runner["twice"](x), 1 + calls * (once + doubled))
            torch.testing.assert_close(runner["forward"](x), 1 + calls * once)


def test_the_weights_are_in_the_file_once(adder):
    model, program = adder
    assert len(program.buffer) < 1.05 * sum(tensor.nbytes for tensor in model.state_dict().values())


@pytest.mark.parametrize(
    ("x", "message"), [(-torch.ones(2, 2), "a value is negative"), (torch.ones(0, 2), "rows must be from 1 to 4")]
)
def test_a_methods_checks_hold_in_a_routine(adder, x, message):
    with pytest.raises(LowerkitError, match=f"'twice' refuses this call: .*{message}"):
        lowerkit.load(adder[1].buffer)["twice"](x)


def test_a_large_input_is_copied_only_if_the_routine_needs_it_again():
    def once(x):
        return [asm.call("forward", x)[0], asm.array([x.size_of(1)])]

    def repeated(x):
        asm.call("forward", asm.full(5000, 1.0, torch.float32, 5000).reshape(1, 5000))
        return asm.call("forward", x)

    def in_a_loop(x):
        result = asm.variable(asm.full(5000, 0.0, torch.float32, 5000))
        for _ in asm.each(2):
            result.set(asm.call("forward", x)[0])
        return result

    model, x = Fn(lambda x: x.sin().cos().exp().sum(0)), torch.randn(3, 5000)
    method = Method(model, x, dynamic_shapes=(({0: Dim("rows", min=1, max=9)},),))
    writers = {"once": once, "reread": lambda x: [*asm.call("forward", x), x], "repeated": repeated, "loop": in_a_loop}
    rows = Parameter("x", torch.float32, ["rows", 5000], [9, 5000])
    routines = {name: Routine(write, [rows]) for name, write in writers.items()}
    program = lowerkit.lower(Linked({"forward": method}, routines), backends=[], verify=False)
    for x in (torch.randn(9, 5000), torch.randn(2, 5000)):
        torch.testing.assert_close(program["once"](x), (model(x), ints(5000)))
        torch.testing.assert_close(program["reread"](x), (model(x), x))
        for name in ("repeated", "loop"):
            torch.testing.assert_close(program[name](x), model(x))
    memory = {plan.name: sum(plan.non_const_buffer_sizes) for plan in reading.parse(program.buffer)[0].execution_plan}
    assert memory["once"] < memory["forward"] + 9 * 5000 * 4 <= memory["loop"]
    with pytest.raises(LowerkitError, match="rows must be from 1 to 9"):
        program["once"](torch.ones(0, 5000))
