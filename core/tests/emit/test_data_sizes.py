"""Sizes that depend on the values in a tensor, from none selected to all."""

import pytest
import torch
from torch.export import Dim
from torch.nn import functional as F

import lowerkit
from harness import Fn, check
from lowerkit import LowerkitError, LowerkitWarning
from lowerkit.driver.passes import PASSES, Stage
from lowerkit.ir.evaluate import run

SOME = torch.tensor([[1.0, -2, 3, 4], [-1, 2, 0.5, -4], [2, 1, -3, 5], [3, -1, -2, 1], [-2, 4, 1, 2]])
ONE = torch.cat([SOME[:1].abs(), -SOME[1:].abs()])
FROM_NONE_TO_ALL = [[-SOME.abs()], [ONE], [SOME.abs()], [SOME]]


def kept(x):
    return x[x[:, 0] > 0]


def attend(x):
    rows = kept(x)[None]
    return F.scaled_dot_product_attention(rows, rows, rows)


def skip_if_empty(x):
    rows = kept(x)
    if rows.shape[0] == 0:
        return rows
    return rows * 2


def write_back(x):
    y, mask = x.clone(), x[:, 0] > 0
    y[mask] = x[mask].sin()
    return y


SELECTIONS = {
    "columns": lambda x: kept(x)[:, 1:3] * 2,
    "powers": lambda x: (kept(x) ** 2, 2 ** kept(x), kept(x).abs() ** kept(x)),
    "a roll, which divides by the size": lambda x: kept(x).roll(1, 0),
    "one row at most": lambda x: kept(x[:1]).T[None].repeat(2, 1, 1).sin(),
    "the first few": lambda x: kept(x)[:2],
    "all but the first": lambda x: kept(x)[1:],
    "sort": lambda x: kept(x)[kept(x)[:, 1].argsort(descending=True, stable=True)],
    "cat": lambda x: torch.cat([kept(x), x, kept(-x)]),
    "stack": lambda x: torch.stack(kept(x).unbind(1), -1),
    "attention": attend,
    "pairs": lambda x: kept(x) @ kept(x).T,
    "sums": lambda x: (kept(x).sum(0), kept(x).sum(1), kept(x).T @ kept(x), kept(x).cumsum(0)),
    "largest of each row": lambda x: kept(x).max(1),
    "twice": lambda x: kept(kept(x).flip(1)),
    "an inner axis": lambda x: x[:, x[0] > 0].exp(),
    "two axes": lambda x: x.reshape(5, 2, 2)[x[:, :2] > 0],
    "a broadcast mask": lambda x: x[0].masked_select(x > 0),
    "places": lambda x: torch.where(x > 0),
    "places among the kept": lambda x: (kept(x) > 1).nonzero(),
    "unique among the kept": lambda x: kept(x).long().unique(return_counts=True),
    "a row by item": lambda x: x[x[:, 0].argmax().item()],
    "a length by item": lambda x: x[: (x[:, 0] > 0).sum().item()].tanh(),
    "a shortcut for none": skip_if_empty,
    "a shortcut by len": lambda x: rows * 2 if len(rows := kept(x)) else rows,
    "an assignment": write_back,
}


@pytest.mark.parametrize("name", SELECTIONS)
def test_a_selection_has_pytorchs_shape_and_values(name):
    check(SELECTIONS[name], SOME, more=FROM_NONE_TO_ALL, backends=[])


def test_the_rows_to_select_from_may_be_dynamic():
    more, shapes = [[SOME[:1]], [-SOME[:2].abs()], [SOME.abs().repeat(2, 1)]], (({0: Dim("n", max=10)},),)
    check(SELECTIONS["sort"], SOME, more=more, backends=[], dynamic_shapes=shapes, verify=True)


@pytest.mark.parametrize(("test", "missing"), [(torch.gt, "something"), (torch.lt, "nothing")])
def test_verification_tries_a_selection_of_nothing_and_of_something(test, missing):
    program = lowerkit.lower(Fn(lambda x: x[test(x[:, 0], 500)] * 2), SOME, [])
    verification = program.report.to_dict()["verification"]
    assert verification["status"] == "passed"
    assert any(one["label"].startswith(f"inputs for a selection of {missing}") for one in verification["inputs"])


def test_a_shortcut_for_none_that_verification_finds_to_give_something_else_is_refused():
    def detect(model, x):
        rows = kept(x + model.calls.add_(1) * 0)
        return rows if rows.numel() else x[:1]

    with pytest.raises(LowerkitError, match=r"another way for an empty tensor at .*test_data_sizes.py:\d+"):
        lowerkit.lower(Fn(detect, calls=torch.nn.Buffer(torch.zeros(1))), SOME, [])


def test_a_size_without_a_limit_gets_one_from_the_example_and_a_warning():
    counts = torch.tensor([2, 0, 1, 3, 1])
    with pytest.warns(LowerkitWarning, match="It is 7 in the example, and memory is planned for 256"):
        program = check(lambda x, n: x.repeat_interleave(n, 0), SOME, counts, more=[[SOME, counts * 36]], backends=[])
    with pytest.raises(LowerkitError, match="a size from the data that is above its bound"):
        program(SOME, counts * 37)


def test_an_offset_from_data_may_leave_room_for_a_length_of_one(monkeypatch):
    def read_from(m, x, offset):
        start = offset.item()
        torch._check(start >= 0)
        torch._check(start + x.shape[0] <= 8)
        return x + m.table.narrow(0, start, x.shape[0])

    model, last = Fn(read_from, table=torch.nn.Parameter(torch.randn(8))), (torch.ones(1), torch.tensor(7))
    shapes = (({0: Dim("length", max=8)}, None),)
    graphs = []
    monkeypatch.setitem(PASSES, Stage.IN_FLOAT, [*PASSES[Stage.IN_FLOAT], lambda graph, _: graphs.append(graph.copy())])
    program = lowerkit.lower(model, (torch.ones(3), torch.tensor(2)), [], shapes, verify=False)
    assert [program(*last)] == run(graphs[0], last, {}) == [model(*last)]


def test_a_limit_that_the_model_states_is_taken():
    def repeat(x, counts):
        rows = x.repeat_interleave(counts, 0)
        torch._check(rows.shape[0] <= 1000)
        return rows

    check(repeat, SOME, torch.ones(5).long(), more=[[SOME, torch.full((5,), 200)]], backends=[])


def suppress(boxes, scores, threshold):
    """This is non-maximum suppression by its definition."""
    kept = []
    for index in scores.argsort(descending=True, stable=True).tolist():
        box, others = boxes[index], boxes[kept]
        shared = (torch.minimum(box[2:], others[:, 2:]) - torch.maximum(box[:2], others[:, :2])).clamp(min=0).prod(1)
        union = (box[2:] - box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(1) - shared
        if not (shared / union > threshold).any():
            kept.append(index)
    return torch.tensor(kept, dtype=torch.int64)


@pytest.fixture(scope="module")
def nms():
    """Return an op with torchvision's name and schema."""
    if hasattr(torch.ops.torchvision, "nms"):
        return torch.ops.torchvision.nms
    schema = "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
    op = torch.library.custom_op("torchvision::nms", suppress, mutates_args=(), schema=schema)
    op.register_fake(lambda boxes, *_: boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64))
    return op


def test_a_detector_suppresses_overlaps_and_may_find_nothing(nms):
    def detect(boxes, scores):
        is_likely = scores > 0.3
        boxes, scores = boxes[is_likely], scores[is_likely]
        return boxes[nms(boxes, scores, 0.4)[:10]]

    def draw():
        corners = torch.rand(30, 2) * 20
        return torch.cat([corners, corners + 5 + torch.rand(30, 2) * 20], 1)

    more = [[draw(), torch.zeros(30)], [draw(), torch.ones(30)], [draw(), torch.rand(30)]]
    program = check(detect, draw(), torch.rand(30), more=more, backends=[], verify=True)
    assert program(draw(), torch.zeros(30)).shape == (0, 4)


def test_the_best_class_is_found_only_for_the_rows_that_are_kept():
    def detect(x):
        rows = x[0].T
        scores, labels = rows[:, 1:].max(1)
        return rows[scores > 1], labels[scores > 1], rows.argmin(1, keepdim=True)[scores > 1]

    more = [[torch.zeros(1, 5, 30)], [torch.rand(1, 5, 30) + 1]]
    program = check(detect, (1, 5, 30), more=more, backends=[])
    searches = [op for op in program.report.to_dict()["ops"] if op["op"].startswith("aten.arg")]
    assert [op["results"][0]["shape"][0] != 30 for op in searches] == [True, True]


def test_selected_rows_are_written_as_whole_rows():
    def write(x, rows):
        y, places = x.clone(), (x[:, 0] > 0).nonzero()[:, 0]
        y[places - 5] = rows[places]
        return y

    more = [[sign * torch.rand(5, 64), (5, 64)] for sign in (1, -1)]
    program = check(write, (5, 64), (5, 64), more=more, backends=[])
    writes = [op for op in program.report.to_dict()["ops"] if op["op"].startswith(("aten.index_put", "aten.scatter"))]
    assert [op["results"][0]["shape"] for op in writes] == [[5]]


def test_a_tensor_like_a_transposed_one_is_made():
    def swap(x):
        rows = kept(x).T
        y = torch.empty_like(rows)
        y[:2], y[2:] = rows[2:], rows[:2]
        return y

    check(swap, SOME, more=FROM_NONE_TO_ALL, backends=[])


def test_a_condition_on_a_size_for_each_of_many_classes_is_decided():
    def gather(x):
        rows = torch.cat([x[x[:, 0] > threshold] for threshold in torch.linspace(-2, 2, 14).tolist()])
        return rows.sort(0).values

    check(gather, SOME, more=FROM_NONE_TO_ALL, backends=[])


def make_narrow_table(x, sides):
    height, width = sides[0].item(), sides[1].item()
    for side in (height, width):
        torch._check(side >= 1)
        torch._check(side <= 30_000)
    torch._check(torch.sym_min(height, width) <= 3)
    return x.narrow(0, 0, height)[:, None] * x.narrow(0, 0, width)


def test_a_result_keeps_the_bound_of_each_size_and_is_refused_if_that_is_too_large():
    with pytest.raises(LowerkitError, match=r"3\.6 GB at shape .30000, 30000."):
        lowerkit.lower(Fn(make_narrow_table).eval(), (torch.rand(30_000), torch.tensor([2, 5])), [], verify=False)


def test_memory_is_not_planned_for_two_large_sizes_if_a_check_keeps_one_small():
    def find_largest(x, sides):
        return make_narrow_table(x, sides).amax()

    x = torch.rand(30_000)
    more = [(x, torch.tensor(sides)) for sides in ([3, 30_000], [30_000, 3])]
    program = check(find_largest, x, torch.tensor([2, 5]), backends=[], more=more)  # The whole square has 3.6 GB.
    assert program.report.to_dict()["methods"]["forward"]["arena_bytes"] < 1e6
    with pytest.raises(LowerkitError):
        program(x, torch.tensor([4, 4]))
