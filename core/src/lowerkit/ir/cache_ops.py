"""The two ops that lowerkit adds for a KV cache. Neither has a kernel in the runtime, and neither needs one."""

import torch
from torch import Tensor

torch.library.define("lowerkit::cache_view", "(Tensor(a) cache, int head, SymInt count) -> Tensor(a)")


@torch.library.impl("lowerkit::cache_view", "CompositeExplicitAutograd")
def _view_head(cache: Tensor, head: int, count: int) -> Tensor:
    return cache[:, head : head + 1, :count]


@torch.library.custom_op("lowerkit::round_to_float16", mutates_args=())
def _round_to_float16(x: Tensor) -> Tensor:
    return x.half().float()


_round_to_float16.register_fake(lambda x: x.new_empty(x.shape))

# This op gives the first `count` places of one head of a cache of [1, heads, places, width]. They are one run of
# memory, so a program reads them where they lie.
CACHE_VIEW = torch.ops.lowerkit.cache_view.default
# This op goes from float32 to float32. In a quantized graph it marks the rows that a cache will hold in float16.
ROUND_TO_FLOAT16 = torch.ops.lowerkit.round_to_float16.default
