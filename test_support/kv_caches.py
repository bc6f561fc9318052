"""A layer of attention with a long KV cache, and a check of a program that reads that cache in place."""

import copy

import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import lowerkit
from harness import Linked, ops_on
from lowerkit import assembly as asm
from lowerkit.runtime.loaded import Loadable
from lowerkit.runtime.plugins import choose_options
from lowerkit.testing import assert_agrees
from lowerkit.upstream.file_format import schema
from lowerkit.upstream.file_outline import STATE_MEMORY

CAPACITY, WIDTH, MOST_TOKENS = 1024, 32, 4
_TOKENS = Dim("tokens", max=MOST_TOKENS)
DYNAMIC_SHAPES = ({1: _TOKENS}, {0: _TOKENS})


class CachedAttention(nn.Module):
    """Four queries share two heads of keys and values. The cache starts full, so that a wrong address shows."""

    def __init__(self, norm=None, capacity=CAPACITY):
        super().__init__()
        self.table, self.norm = nn.Embedding(50, 64), nn.RMSNorm(64) if norm is None else norm
        self.q, self.k, self.v = (nn.Linear(64, heads * WIDTH) for heads in (4, 2, 2))
        self.keys, self.values = (nn.Buffer(torch.randn(1, 2, capacity, WIDTH).half().float()) for _ in "kv")
        self.eval().requires_grad_(False)

    def forward(self, ids, positions):
        x = self.norm(self.table(ids) if ids.dtype == torch.int64 else ids)
        q, k, v = (layer(x).unflatten(2, (-1, WIDTH)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        keys, values = self.keys.index_copy_(2, positions, k), self.values.index_copy_(2, positions, v)
        return F.scaled_dot_product_attention(q * 8, keys, values, self.mask(positions), enable_gqa=True)

    def mask(self, positions):
        return torch.arange(self.keys.shape[2]) <= positions[:, None]


def make_call(start, count):
    return torch.randint(50, (1, count)), torch.arange(start, start + count)


def make_calls():
    """The used part grows, shrinks, and reaches the end of the cache."""
    return [make_call(*span) for span in [(0, 3), (3, 1), (14, 4), (CAPACITY - 2, 2), (0, 1), (40, 1)]]


def list_views(program, method="forward"):
    """Return the dtype of each tensor that the method only resizes, and that lies within its state."""
    from executorch.exir._serialize._program import deserialize_pte_binary

    [plan] = [plan for plan in deserialize_pte_binary(program.buffer).program.execution_plan if plan.name == method]
    calls = [one.instr_args for one in plan.chains[0].instructions if isinstance(one.instr_args, schema.KernelCall)]
    resized = [plan.values[call.args[-1]].val for call in calls if plan.operators[call.op_index].name == "aten::empty"]
    is_alone = len(plan.non_const_buffer_sizes) <= STATE_MEMORY
    return [x.scalar_type.name for x in resized if is_alone or x.allocation_info.memory_id >= STATE_MEMORY]


def check_reading_in_place(device, *, quantize, shares, **options):
    """Compare two methods that share a cache, or else a method and a routine that calls it, as a phone loads them."""
    model, calls = CachedAttention(), make_calls()
    names = ["forward", "other"] if shares else ["forward"]
    methods = {name: lowerkit.Method(model, calls[0], dynamic_shapes=DYNAMIC_SHAPES) for name in names}
    parameters = [
        asm.Parameter("ids", torch.int64, [1, "n"], [1, MOST_TOKENS]),
        asm.Parameter("positions", torch.int64, ["n"], [MOST_TOKENS]),
    ]
    routine = asm.Routine(lambda ids, positions: asm.call("forward", ids, positions), parameters)
    routines = {} if shares else {"routine": routine}
    program = lowerkit.lower(Linked(methods, routines), quantize=quantize, verify=False, **options)
    for name in (*names, *routines):
        assert list_views(program, name) == ["HALF" if quantize and not shares else "FLOAT"] * 4
    assert ops_on(program, "xnnpack").count("scaled_dot_product_attention") == 2 * len(names)

    # The routine has a cache of its own. Its calls come between the methods', and in another order.
    turns = []
    for at, call in enumerate(calls):
        turns += [(names[at % len(names)], call), *((name, calls[-1 - at]) for name in routines)]
    references = dict.fromkeys(names, copy.deepcopy(model)) | {"routine": copy.deepcopy(model)}
    loadable = Loadable(program.buffer, options=choose_options())
    results = device.run(loadable, [(name, list(call)) for name, call in turns], 600)
    for (name, call), [result] in zip(turns, results, strict=True):
        assert_agrees(result, references[name](*call), 0.1 if quantize else None)
