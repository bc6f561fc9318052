"""The Python on every page of the manual runs: a page's blocks in order, in one namespace."""

import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch import nn
from torch.export import Dim

import checkpoints
import lowerkit
from harness import Fn
from lowerkit import ir
from lowerkit.driver.passes import PASSES, Stage
from lowerkit.files import user_cache
from lowerkit_xnnpack.ops import rule

pytestmark = pytest.mark.slow

REAL_CACHE = user_cache.locate("")
ROOT = Path(__file__).parents[2]
BLOCKS = {
    page.name: blocks
    for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))
}


def a_model():
    model, inputs = nn.Sequential(nn.Linear(64, 64), nn.ReLU()).eval(), (torch.randn(2, 64),)
    return {"lowerkit": lowerkit, "model": model, "inputs": inputs}


def a_program():
    given = a_model()
    return {**given, "program": lowerkit.lower(given["model"], given["inputs"])}


def a_model_to_quantize():
    return {**a_model(), "batches": [torch.randn(2, 64) for _ in range(4)], "accuracy": lambda model: 1.0}


def an_image_model():
    images = [torch.randn(1, 3, 8, 8) for _ in range(4)]
    return {"lowerkit": lowerkit, "Path": Path, "model": nn.Conv2d(3, 8, 3), "image": images[0], "images": images}


def an_encoder_and_a_decoder():
    class Text(nn.Embedding):
        def forward(self, input_ids):
            return super().forward(input_ids)

    decoder = Fn(lambda m, ids, audio: m.head(m.embed(ids) + audio), embed=nn.Embedding(9, 32), head=nn.Linear(32, 9))
    return {
        "lowerkit": lowerkit,
        "Dim": Dim,
        "model": Text(9, 4),
        "tokens": {"input_ids": torch.randint(9, (2, 5))},
        "encoder": nn.Linear(8, 32),
        "features": torch.randn(1, 1, 8),
        "decoder": decoder,
        "ids": torch.randint(9, (1, 3)),
        "audio": torch.randn(1, 1, 32),
        "shapes": (({1: Dim("length", max=8)}, None),),
    }


def a_language_model():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, **sizes)).save_pretrained("tiny")
    return {
        "lowerkit": lowerkit,
        "torch": torch,
        "AutoModelForCausalLM": transformers.AutoModelForCausalLM,
        "name": "tiny",
        "prompt": torch.randint(50, (1, 5)),
    }


def a_checkpoint():
    name = checkpoints.save("text_classifier", "classifier")
    return {"lowerkit": lowerkit, "name": name, "texts": ["a cat", "the dog sat"], "other_texts": ["why not?"]}


def a_chat_model():
    lowerkit.lower(lowerkit.pretrained(checkpoints.save("chat_model", "chat")), verify=False).save("chat.pte")
    return {"lowerkit": lowerkit}


# What each page takes for granted that its reader has at hand. The other pages define all that they use.
GIVEN = {
    "README.md": a_model,
    "command-line.md": a_program,
    "deploying.md": a_program,
    "devices.md": a_model,
    "generating-text.md": a_chat_model,
    "language-models.md": a_language_model,
    "migrating.md": a_model,
    "nxp.md": an_image_model,
    "performance.md": a_program,
    "quantization.md": a_model_to_quantize,
    "report.md": a_program,
    "shapes-and-state.md": an_encoder_and_a_decoder,
    "tasks.md": a_checkpoint,
    "verification.md": a_model,
}


@pytest.fixture
def run_page(tmp_path, monkeypatch, empty_cache):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(rule, "_rules", dict(rule._rules))  # A page may add a rule.

    def run(page):
        names = GIVEN.get(page, dict)()
        for block in BLOCKS[page]:
            # A file gives a model's ops their source lines.
            path = tmp_path / f"block{len(list(tmp_path.glob('block*')))}.py"
            path.write_text(block, encoding="utf-8")
            exec(compile(block, path, "exec"), names)
        return SimpleNamespace(**names)

    return run


@pytest.mark.filterwarnings("ignore:the program was not verified.*Vulkan")
@pytest.mark.parametrize("page", BLOCKS)
def test_a_page_runs(page, run_page, request, empty_cache):
    if page == "devices.md":  # QEMU and the runner are in the user's real cache.
        empty_cache.symlink_to(REAL_CACHE)
        request.getfixturevalue("emulator")
    names = vars(run_page(page))
    programs = [value for value in names.values() if isinstance(value, lowerkit.Program)]
    for program in programs:
        assert not program.report.to_dict()["verification"]["demoted"]


def test_the_page_on_fallbacks_quotes_its_report(run_page):
    page = run_page("fallbacks.md")
    quoted = re.search(r"# Fallbacks: (.*) at \.\.\.", BLOCKS["fallbacks.md"][0])[1]
    assert quoted in str(page.program.report)


def test_the_pass_that_the_manual_adds_works(run_page, monkeypatch):
    page, seen = run_page("extending.md"), []
    passes = [page.drop_repeated_relu, lambda method, _: seen.extend(map(ir.op_name, method.ops()))]
    monkeypatch.setitem(PASSES, Stage.AFTER_CAPTURE, passes)
    x = torch.randn(3)
    program = lowerkit.lower(Fn(lambda x: x.relu().relu()), x)
    assert seen == ["aten.relu.default"]
    torch.testing.assert_close(program(x), x.relu())


def test_the_walkthrough_shows_what_the_stages_do():
    script = runpy.run_path(str(ROOT / "docs/walkthrough.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["make_page"](), "run nox -s docs"
