"""A program makes its own checks, so the bare runtime refuses each call that the model or the signature refuses."""

import contextlib
import textwrap

import pytest
import torch
from executorch.extension.pybindings import portable_lib
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import lowerkit
from harness import Fn, check, ops_on
from lowerkit import LowerkitError, Method
from lowerkit.cli.inspection import describe_program, format_description
from lowerkit.testing import assert_agrees

T = torch.tensor


def as_an_app(program):
    """Return ExecuTorch's own Module with its default settings, which has none of lowerkit's Python."""
    return portable_lib._load_for_executorch_from_buffer(program.buffer)


def assert_refused(app, *inputs, method="forward"):
    with pytest.raises(RuntimeError, match="0x12"):
        app.run_method(method, list(inputs))


def model_that(statements, **names):
    """Compile a model here, since pytest would rewrite an `assert` in this file."""
    source = f"def forward(x):\n{textwrap.indent(textwrap.dedent(statements), '    ')}\n    return 2 * x"
    names |= {"torch": torch, "contextlib": contextlib}
    exec(compile(source, "/private/folder/net.py", "exec"), names)
    return Fn(names["forward"])


# Each model is held to PyTorch on all of these: it must refuse the same ones.
CALLS = [T([a, b]) for a in (0.5, -3.0, 7.0) for b in (0.25, -3.0, 7.0)]
ASSERTIONS = [
    "assert x.max() <= 1",
    "assert x.max().item() <= 1",
    "assert (x > 1).sum().item() != 1",
    "assert int(x[0]) <= 1 and float(x[1]) > 0",
    "assert bool((x < 1).all())",
    "assert x[x > 1].numel() < 2",
    "assert x[0] < 1 and x[1] > 0",
    "assert x[0] > 0 or x[1] > 0",
    "assert x[0] > 0 or ALWAYS",
    "if x[0] > 1 and x[1] > 1 or x[0] < 0: raise ValueError",
    "if (x < 0).any() and ALWAYS: raise ValueError",
    "if not (x > 0).all(): raise ValueError",
    "for row in x:\n    if row > 1: raise ValueError",
    "try:\n    assert x.min() > 0\nexcept KeyError:\n    return x",
    "x[x > 0].max()",
    "x.narrow(0, x[0].long().item(), 1)",
    "torch._assert(x.max() <= 1, 'too large')",
    "torch._assert_async((x < 1).sum())",
    "torch._check((x < 1).all().item())",
    "torch._check(x.max().item() <= 1)",
    "torch._check(torch.sym_not((x > 1).any().item()))",
    "torch._check((x > 0).sum().item() == 2)",
    "torch._check((x > 1).sum().item() <= 1)",
    "torch._check(x[0].long().item() >= -2)",
    "torch._check(x[x < 1].shape[0] > 0)",
    "torch._check((x > 1).sum().item() == (x < 0).sum().item())",
]


@pytest.mark.parametrize("statements", ASSERTIONS)
def test_an_app_refuses_the_calls_that_the_model_refuses(statements):
    model = model_that(statements, ALWAYS=True)
    app = as_an_app(program := lowerkit.lower(model, CALLS[0], [], verify=False))
    for x in CALLS:
        try:
            wanted = model(x)
        except (AssertionError, IndexError, RuntimeError, ValueError):
            assert_refused(app, x)
        else:
            assert_agrees(app.forward([x])[0], wanted)
    assert b"private" not in program.buffer


def test_python_and_inspect_say_which_check_fails(tmp_path, capfd):
    model = model_that("assert x.min() >= 0\nassert x.max() <= 1, f'pixels go up to 1, not {x.shape}'")
    program = check(model, CALLS[0], backends=[], verify=True)
    with pytest.raises(LowerkitError, match=r"'forward' refuses this call: a check in the model fails \(net\.py:2\)$"):
        program(T([-1.0, 0]))
    with pytest.raises(LowerkitError, match=r"refuses this call: pixels go up to 1, not \.\.\. \(net\.py:3\)$"):
        program(T([2.0, 0]))
    assert "KernelCall" not in capfd.readouterr().err

    assert_refused(as_an_app(program), T([2.0, 0]))
    program.save(tmp_path / "m.pte")
    facts = describe_program(tmp_path / "m.pte")
    _, second = facts["methods"]["forward"]["checks"]
    assert f"KernelCall failed at instruction 0:{second} " in capfd.readouterr().err
    assert f"refuses a call at instruction {second}: pixels go up to 1" in format_description(facts)


@pytest.mark.parametrize(
    "statements",
    [
        "try:\n    assert x.max() <= 1\nexcept AssertionError:\n    return x",
        "def f():\n    if x.max() > 1: raise OverflowError\ntry:\n    with torch.no_grad(): f()\nexcept:\n    x = -x",
        "with contextlib.suppress(ValueError):\n    if x.max() > 1: raise ValueError\n    x = -x",
        "try:\n    if x.max() > 1 and ALWAYS: raise ValueError\nexcept ValueError:\n    return x",
    ],
)
def test_an_error_that_the_model_catches_is_a_branch(statements):
    with pytest.raises(LowerkitError, match=r"net\.py:\d.*depends on the values in a tensor.*torch\.cond"):
        lowerkit.lower(model_that(statements, ALWAYS=True), CALLS[0], [], verify=False)


def test_the_checks_of_a_saved_program_are_made(tmp_path):
    model = model_that("torch._check((x > 0).sum().item() == 2)\ntorch._check(torch.sym_not((x > 5).any().item()))")
    torch.export.save(torch.export.export(model, (CALLS[0],)), tmp_path / "m.pt2")
    app = as_an_app(lowerkit.lower(torch.export.load(tmp_path / "m.pt2"), backends=[], verify=False))
    assert_agrees(app.forward([CALLS[0]])[0], 2 * CALLS[0])
    assert_refused(app, T([-1.0, 1]))
    assert_refused(app, T([7.0, 1]))


def test_an_assert_bounds_a_size_and_keeps_its_message():
    model = model_that("n = x[0].long().item()\nassert 0 <= n <= 300, 'too long'\nx = torch.ones(n)")
    program = check(model, T([2.0]), more=[[T([300.0])]], backends=[])
    with pytest.raises(LowerkitError, match="too long"):
        program(T([301.0]))


def test_a_model_with_a_way_for_an_empty_tensor_still_takes_one():
    def shifted(x):
        kept = x[x > 0]
        return kept if kept.numel() == 0 else kept - kept.max()

    check(shifted, CALLS[0], more=[[T([-1.0, -2])]], backends=[])


def test_a_check_in_a_branch_is_made_only_on_that_way():
    def root(x):
        torch._assert_async(x.min() >= 0, "no root of a negative number")
        return x.sqrt()

    model = Fn(lambda x: torch.cond(x[0] > 0, root, torch.neg, (x,)))
    program = check(model, T([1.0, 4]), more=[[T([-1.0, -4])]], backends=[])
    with pytest.raises(LowerkitError, match="no root of a negative number"):
        program(T([1.0, -4]))


def test_one_hot_refuses_an_id_out_of_range():
    app = as_an_app(check(lambda ids: F.one_hot(ids, 4), T([3, 0]), more=[[T([1, 2])]], backends=[]))
    assert_refused(app, T([-1, 2]))
    assert_refused(app, T([4, 0]))


def test_a_refused_call_leaves_the_state_as_it_was():
    def step(m, place, row):
        torch._assert_async((row.cumsum(1).sin() < 0.99).all(), "not this row")
        m.calls.add_(1)
        return m.rows.index_copy_(0, place, row).sum(0) + m.calls

    model = Fn(step, rows=nn.Buffer(torch.zeros(3, 2)), calls=nn.Buffer(torch.zeros(1)))
    program = lowerkit.lower(model, (T([0]), torch.zeros(1, 2)), [], verify=False)
    assert program(T([0]), T([[0.5, 0]])).tolist() == [1.5, 1]
    with pytest.raises(LowerkitError, match="not this row"):
        program(T([1]), T([[1.57, 0]]))
    with pytest.raises(LowerkitError, match=r"the runtime failed.*The state is kept"):
        program(T([9]), T([[0.0, 0]]))
    assert program(T([2]), T([[0.0, 0]])).tolist() == [2.5, 2]


def test_a_call_that_a_fresh_program_refuses_can_be_profiled():
    def step(m, place):
        torch._assert_async(place == m.count, "it skips")
        return m.count.add_(1) * 2

    program = lowerkit.lower(Fn(step, count=nn.Buffer(T(0))), T(0), [], verify=False)
    assert "aten.mul.Tensor" in [step["name"] for step in program.profile(T(5)).to_dict()["steps"]]
    with pytest.raises(LowerkitError, match="it skips"):
        program(T(5))


def test_an_interrupt_does_not_reset_the_state(monkeypatch):
    program = lowerkit.lower(Fn(lambda m: m.calls.add_(1) * 1, calls=nn.Buffer(T(0))), (), [], verify=False)
    assert program() == 1
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("lowerkit.runtime.loaded.LoadedProgram.call", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        program()
    assert program() == 2


def test_an_app_refuses_sizes_that_the_program_was_not_lowered_for():
    rows, length = Dim("rows", min=3, max=8), Dim("length", max=16)
    shapes = ({0: rows, 1: length}, {0: rows}, {0: 2 * rows})
    model = Fn(lambda a, b, c: (a.sum(1) + b.sum(1), c * 2))
    good = [torch.ones(4, 5), torch.ones(4, 2), torch.ones(8)]
    app = as_an_app(lowerkit.lower(model, tuple(good), [], (shapes,), verify=False))
    for bad in [
        [(2, 5), (2, 2), (4,)],  # Below the smallest size.
        [(4, 0), (4, 2), (8,)],
        [(4, 17), (4, 2), (8,)],  # Above the largest, although there is room for so many elements.
        [(4, 5), (1, 2), (8,)],  # Another size for the same dim, which the kernel would broadcast.
        [(4, 5), (4, 3), (8,)],  # Another size for a fixed dim.
        [(4, 5), (4, 2), (9,)],
    ]:
        assert_refused(app, *map(torch.ones, bad))
    assert_agrees(app.forward(good), list(model(*good)))


@pytest.mark.filterwarnings("ignore:.*was traced for sizes with")
def test_an_app_refuses_a_length_of_another_remainder():
    def frame_means(x):
        return (F.pad(x, (0, 4 - x.shape[0] % 4)) if x.shape[0] % 4 else x).view(-1, 4).mean(1)

    program = lowerkit.lower(Fn(frame_means), torch.ones(18), [], (({0: Dim("n", min=8, max=64)},),), verify=False)
    app = as_an_app(program)
    for x in map(torch.arange, map(float, range(8, 25))):
        if len(x) % 4:
            assert_agrees(app.forward([x])[0], frame_means(x))
        else:
            assert_refused(app, x)


def test_an_app_refuses_a_dynamic_int_out_of_its_bounds():
    shapes = ((None, Dim("count", min=2, max=5)),)
    app = as_an_app(lowerkit.lower(Fn(lambda x, count: x * count), (torch.ones(1), 3), [], shapes, verify=False))
    assert [app.forward([torch.ones(1), T(count)])[0].item() for count in (2, 5)] == [2, 5]
    for count in (1, 6):
        assert_refused(app, torch.ones(1), T(count))


def test_methods_that_share_state_run_only_where_it_is_shared():
    total, x = nn.Buffer(torch.zeros(2)), torch.ones(2)
    methods = {
        "add": Method(Fn(lambda m, x: m.total.add_(x) * 2, total=total), x),
        "read": Method(Fn(lambda m: m.total * 1, total=total), ()),
        "apart": Method(Fn(lambda m, x: m.total.add_(x) * 2, total=nn.Buffer(torch.zeros(2))), x),
    }
    program = lowerkit.lower(methods, backends=[])
    app = as_an_app(program)
    assert_refused(app, x, method="add")
    assert_refused(app, method="read")
    assert app.run_method("apart", [x])[0].tolist() == [2, 2]

    # These methods have one memory. Loading the second after a call of the first would set the state back.
    sharing = portable_lib._load_program_from_buffer(program.buffer)
    add = sharing.load_method("add")
    with pytest.raises(RuntimeError, match="0x12"):
        add([x])
    read = sharing.load_method("read")
    add([x])
    assert read([])[0].tolist() == [1, 1]


def test_a_check_that_always_holds_leaves_no_op():
    def scaled(m, x):
        torch._assert_async(m.scale > 0)
        return x[x > 0] * m.scale

    program = check(Fn(scaled, scale=nn.Buffer(T(2.0))), CALLS[0], backends=[])
    assert "_assert_async" not in ops_on(program, "portable")
