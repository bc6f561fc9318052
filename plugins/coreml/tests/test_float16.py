"""What float16 cannot hold stays in float32, with a harmless example and without verification, and little else does."""

import pytest
import torch
from torch.export import Dim
from torch.nn import functional as F

import lowerkit
from harness import Fn, ops_on
from lowerkit.testing import assert_agrees

LOWEST = torch.finfo(torch.float32).min
GENERATOR = torch.Generator().manual_seed(0)
X, WEIGHT = torch.randn(2, 6, 8, generator=GENERATOR), torch.randn(8, 8, generator=GENERATOR) / 3
RATES, BANK, TABLE = 10000 ** -torch.linspace(0, 0.75, 8), WEIGHT.abs(), WEIGHT * 3e5
# With padding on the left of a causal mask, the first rows are masked whole.
CAUSAL = torch.ones(6, 6).tril()
MASKS = [(X, CAUSAL), (X, CAUSAL * (torch.arange(6) >= 2))]
QUIET = [(X,), (X * 1e-5,), (X * (torch.arange(6) >= 3)[:, None],)]
LOUD = [(X,), (X * 300,)]
POSITIONS = [(torch.arange(start, start + 6),) for start in (0, 3001, 20001)]


def scores(x):
    return (x @ WEIGHT) @ x.mT / 3


def attend(x, mask):
    return F.scaled_dot_product_attention(x @ WEIGHT, x, x, mask)


def entropy(x):
    p = x.sigmoid().clamp(1e-4, 1 - 1e-4)
    return p.log() + (1 - p).log()


CASES = {
    "masked_fill": (lambda x, m: scores(x).masked_fill(m == 0, -1e9).softmax(-1) @ x, MASKS),
    "where, then a scale": (lambda x, m: (torch.where(m > 0, scores(x), LOWEST) / 2).softmax(-1) @ x, MASKS),
    "the lowest float": (lambda x, m: (scores(x) + (1 - m) * LOWEST).softmax(-1) @ x, MASKS),
    "a mask that fits": (lambda x, m: (scores(x) + ((1 - m) * -1e4)[None]).log_softmax(-1).exp() @ x, MASKS),
    "a mask as an input": (
        lambda x, m: (scores(x) + m[None]).softmax(-1) @ x,
        [(X, CAUSAL * 0), (X, (1 - MASKS[1][1]) * LOWEST)],
    ),
    "attention with the lowest float": (lambda x, m: attend(x, (1 - m) * LOWEST), MASKS),
    "attention with a mask that fits": (lambda x, m: attend(x, (1 - m) * -1e4), MASKS),
    "attention with infinity": (lambda x, m: attend(x, torch.where(m > 0, 0.0, -torch.inf)), MASKS),
    "attention with bools": (lambda x, m: attend(x, m > 0), MASKS),
    "a masked maximum": (lambda x, m: scores(x).masked_fill(m == 0, -1e9).amax(-1).tanh(), MASKS),
    "a floor under a logarithm": (lambda x: (x @ WEIGHT).square().sum(-1).clamp(min=1e-12).log10(), QUIET[::2]),
    "a filter bank": (lambda x: (x.square() @ BANK + 1e-10).log(), QUIET + LOUD),
    "a maximum": (lambda x: torch.maximum(x.abs(), torch.tensor(1e-9)).log(), QUIET),
    "normalize": (lambda x: F.normalize(x, dim=-1), QUIET + LOUD),
    "cosine": (lambda x: F.cosine_similarity(x, x.flip(-1) + x, dim=-1), QUIET + LOUD),
    "an RMS norm by hand": (lambda x: x * (x.pow(2).mean(-1, keepdim=True) + 1e-12).rsqrt(), QUIET + LOUD),
    "a standard deviation": (lambda x: x / (x.std(-1, keepdim=True) + 1e-8), QUIET + LOUD),
    "a norm's epsilon": (lambda x: F.layer_norm(x, [8], eps=1e-12), QUIET),
    "a masked mean": (lambda x, m: (m @ x) / m.sum(-1, keepdim=True).clamp(min=1e-9), MASKS),
    "a bound near one": (entropy, LOUD),
    "the logarithm of a softmax": (lambda x: x.softmax(-1).log(), [(X,), (X * 15,)]),
    "a softmax by hand": (lambda x: (e := x.exp()) / e.sum(-1, keepdim=True), [(X,), (X * 15,)]),
    "a sum of squares": (lambda x: (x @ WEIGHT).square().sum(-1), LOUD),
    "positions": (lambda p: (p[:, None] * RATES).sin(), POSITIONS),
    "positions in a product": (
        lambda p: (p[:, None].float() @ RATES[None]).repeat(1, 2).cos() @ WEIGHT.repeat(2, 1),
        POSITIONS,
    ),
    "a time": (lambda t: (t[:, None] * RATES).cos(), [(torch.zeros(2),), (torch.tensor([999.3, 700.7]),)]),
    "a phase": (lambda f: (f.sigmoid().cumsum(-1) * 6.28).sin(), [(torch.zeros(500),), (torch.linspace(-1, 3, 500),)]),
    "a difference of positions": (lambda p: (p.float()[:, None] - p.float()).tanh(), POSITIONS),
    "a large weight": (lambda x: F.layer_norm((x @ TABLE).relu(), [8]) @ WEIGHT, [(X,)]),
    "a small weight": (lambda x: (x @ (WEIGHT * 1e-7)).relu() * 1e7, [(X,)]),
    "16-bit samples": (lambda x: ((x * 32768) @ WEIGHT).abs() / 32768, [(X,)]),
}


def widened(program):
    return [op["op"].split(".")[1] for op in program.report.to_dict()["verification"]["widened"]]


@pytest.mark.parametrize("case", CASES)
def test_later_calls_are_right_although_the_example_is_harmless(case):
    function, calls = CASES[case]
    program = lowerkit.lower(Fn(function), calls[0], ["coreml"], verify=False)
    assert program.report.to_dict()["delegated_share"] > 0.5
    for call in calls:
        assert_agrees(program(*call), function(*call), 1e-2)


@pytest.mark.parametrize(
    ("case", "ops"),
    [
        ("the lowest float", ["sub", "mul", "add", "_softmax"]),
        ("attention with the lowest float", ["sub", "mul"]),
        ("a floor under a logarithm", ["pow", "sum", "clamp", "log10"]),
        ("an RMS norm by hand", ["pow", "mean", "add", "rsqrt", "mul"]),
        ("attention with bools", []),
    ],
)
def test_only_the_ops_on_the_way_are_kept_in_float32(case, ops):
    function, calls = CASES[case]
    assert widened(lowerkit.lower(Fn(function), calls[0], ["coreml"], verify=False)) == ops


def test_a_range_of_dynamic_length_is_followed_to_its_sine():
    model = Fn(lambda x: x + (torch.arange(x.shape[0])[:, None] * RATES).sin())
    program = lowerkit.lower(model, X[0], ["coreml"], (({0: Dim("length", max=4000)},),), verify=False)
    assert "sin" in widened(program)
    assert_agrees(program(torch.zeros(4000, 8)), model(torch.zeros(4000, 8)), 1e-2)


@pytest.mark.parametrize("backend", ["portable", lowerkit.backend("coreml", precision="fp32")])
def test_nothing_is_listed_for_a_backend_that_computes_in_float32(backend):
    function, calls = CASES["the lowest float"]
    assert widened(lowerkit.lower(Fn(function), calls[0], [backend], verify=False)) == []


def resnet():
    import transformers

    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    return Fn(lambda m, x: m.net(x).pooler_output, net=transformers.ResNetModel(config)), torch.randn(1, 3, 32, 32)


def transformer(kind, attention):
    import transformers

    def embed(m, ids, mask):
        hidden = m.net(ids, attention_mask=mask, use_cache=False).last_hidden_state
        return F.normalize((hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).float().clamp(min=1e-9))

    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes, num_hidden_layers=2)
    net = transformers.AutoModel.from_config(config, attn_implementation=attention)
    return Fn(embed, net=net), (torch.randint(50, (1, 6)), torch.ones(1, 6, dtype=torch.int64))


@pytest.mark.parametrize(
    "build",
    [resnet, lambda: transformer("bert", "sdpa"), lambda: transformer("llama", "eager")],
    ids=["ResNet", "BERT", "Llama"],
)
def test_the_layers_of_usual_models_stay_in_float16(build):
    model, inputs = build()
    program = lowerkit.lower(model.eval(), inputs, ["coreml"], verify=False)
    layers = {"linear", "matmul", "bmm", "mm", "addmm", "convolution", "scaled_dot_product_attention"}
    assert sum(op in layers for op in ops_on(program, "coreml")) >= 8
    assert layers.isdisjoint(widened(program))


@pytest.mark.slow
def test_what_leads_to_a_ranking_of_near_ties_is_kept_in_float32_and_what_follows_is_not():
    def pick(x):
        for _ in range(4):
            x = (x @ WEIGHT).tanh()
        return x[x[:, 0].topk(100).indices] @ WEIGHT

    report = lowerkit.lower(Fn(pick), torch.randn(400, 8), ["coreml"]).report.to_dict()
    assert (report["verification"]["status"], report["verification"]["demoted"]) == ("passed", [])
    widened = report["verification"]["widened"]
    assert "it leads to a ranking whose order float16 changes" in {op["reason"] for op in widened}
    assert sum(op["op"] in ("aten.linear.default", "aten.matmul.default") for op in widened) == 4


def test_the_mode_fp16_keeps_what_it_skips_in_float32():
    model, x = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 64)).eval(), torch.randn(2, 64)
    whole, partly = (
        lowerkit.lower(model, x, ["coreml"], quantize=lowerkit.Quantize("fp16", skip=skip)) for skip in ((), "1")
    )
    assert len(partly.buffer) - len(whole.buffer) == pytest.approx(64 * 64 * 2, rel=0.15)
    assert not ops_on(partly, "portable")
    with pytest.raises(lowerkit.LowerkitError, match="no backend can run quantize='fp16'"):
        lowerkit.lower(model, x, [lowerkit.backend("coreml", precision="fp32")], quantize="fp16")


def test_the_places_of_a_resize_stay_in_float32_up_to_the_rounding_of_its_levels():
    def shrink(pixels):
        length = pixels.shape[0]
        centres = (torch.arange(8, dtype=torch.float64) + 0.3) * torch.scalar_tensor(length, dtype=torch.float64) / 8
        weights = (1 - (torch.arange(length, dtype=torch.float32) - centres.float()[:, None]).abs()).clamp(min=0)
        return ((weights @ pixels + 0.5).floor() / 255) @ WEIGHT

    calls = [(torch.randint(256, (length, 8)).float(),) for length in (16, 1999)]
    shapes = (({0: Dim("length", min=9, max=2048)},),)
    program = lowerkit.lower(Fn(shrink).eval(), calls[0], ["coreml"], dynamic_shapes=shapes, verify=False)
    assert_agrees([program(*call) for call in calls], [shrink(*call) for call in calls], 1e-2)
    assert widened(program)[-3:] == ["matmul", "add", "floor"] and "floor" in ops_on(program, "coreml")
