"""lowerkit's own reader of a .pte must see what ExecuTorch's does."""

from types import SimpleNamespace

import torch
from torch import nn
from torch.export import Dim

import lowerkit
from harness import Fn
from lowerkit.upstream import file_format, file_outline
from toy import Scaler


def assert_same(ours, theirs):
    if isinstance(ours, SimpleNamespace):
        assert type(ours).__name__ == type(theirs).__name__
        for name, field in vars(ours).items():
            assert_same(field, getattr(theirs, name, None))  # A list that is newer than the schema is empty.
    elif isinstance(ours, list):
        for pair in zip(ours, theirs or [], strict=True):
            assert_same(*pair)
    else:
        assert ours == theirs or (ours, theirs) == ("", None)


def test_every_field_agrees_with_executorchs_reader(tmp_path):
    def forward(m, x, scale, flag):
        y = torch.cond(x.sum() > 0, lambda y: y * 2, lambda y: y.sin(), (m.fc(x) * 2,))
        return torch.cat([y, y * scale + m.total.add_(1)]).permute(1, 0), flag, None, x.shape[0]

    model = Fn(forward, fc=nn.Linear(3, 3), total=nn.Buffer(torch.ones(3)))
    shapes = (({0: Dim("rows", max=5)}, None, None),)
    program = lowerkit.lower(model, (torch.ones(2, 3), 0.5, True), [Scaler()], shapes, verify=False)
    program.save(tmp_path / "a.pte", weights=tmp_path / "a.ptd")
    for data in (program.buffer, (tmp_path / "a.pte").read_bytes()):
        layout = file_outline.read_pte_layout(data)
        assert layout.file_end == len(data)
        assert_same(file_outline.read_outline(data), file_format.read_program(data[: layout.flatbuffer_end]))
    weights = (tmp_path / "a.ptd").read_bytes()
    assert file_outline.read_ptd_layout(weights).file_end == len(weights)


def test_the_dtypes_are_executorchs():
    assert all(file_format.get_scalar_type(number) == dtype for number, dtype in file_outline.DTYPES.items())
