"""The manual's examples run, and its tables and links hold."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import lowerkit

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "docs/examples"
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def list_examples():
    """The language model of chat.py is calibrated for minutes."""
    marks = lambda path: pytest.mark.long if path.name == "chat.py" else pytest.mark.slow
    return [pytest.param(path, marks=marks(path), id=path.name) for path in sorted(EXAMPLES.glob("*.py"))]


@pytest.mark.parametrize("example", list_examples())
def test_an_example_runs(example, tmp_path):
    seeded = "import runpy, sys, torch; torch.manual_seed(0); runpy.run_path(sys.argv.pop(), run_name='__main__')"
    assert "\nVerified: agrees" in run(sys.executable, "-c", seeded, example, cwd=tmp_path)
    assert list(tmp_path.glob("*.pte"))


def test_the_cpp_example_builds_against_the_wheel_and_agrees_with_pytorch(cpp_examples, tmp_path):
    model = nn.Sequential(nn.Linear(3, 4), nn.Softsign(), nn.Softshrink(0.1)).eval()
    lowerkit.lower(model, torch.ones(1, 3)).save(tmp_path / "model.pte")
    printed = run(cpp_examples / "run_pte", tmp_path / "model.pte", "1", "-2", "0.5").split()
    assert list(map(float, printed)) == pytest.approx(model(torch.tensor([1, -2, 0.5])).tolist(), abs=1e-5)


@pytest.mark.slow
def test_a_cpp_program_generates_pytorchs_text_with_the_weight_cache_on(cpp_examples, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompt = AutoTokenizer.from_pretrained(name).encode("The three primary colors of light, and why we see them, are")
    lowerkit.lower(lowerkit.causal_lm(model, 32, max_prompt=8), verify=False).save(tmp_path / "model.pte")
    poisoned = {**os.environ, "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.perturb=165"}
    printed = run(cpp_examples / "generate", tmp_path / "model.pte", "100", *map(str, prompt), env=poisoned)
    want = model.generate(torch.tensor([prompt]), max_length=32, do_sample=False)[0, len(prompt) :].tolist()
    assert len(prompt) > 8 and len(prompt) + len(want) == 32
    assert list(map(int, printed.split())) == want


@pytest.mark.slow
def test_the_tutorials_backend_installs_and_passes_its_tests(tmp_path):
    project = EXAMPLES / "lowerkit-tape"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path, project)
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    assert "tape (lowerkit-tape 0.1.0): runs here: simulated" in run(
        sys.executable, "-m", "lowerkit", "backends", env=environment
    )
    assert " passed" in run(sys.executable, "-m", "pytest", "-q", project / "tests", env=environment, cwd=ROOT)


@pytest.mark.parametrize("backend", ["xnnpack", "nxp", "coreml"])
def test_a_backends_table_of_ops_follows_its_rules(backend):
    path, text = runpy.run_path(str(ROOT / "docs/op_tables.py"))["page"](backend)
    assert "`convolution`" in text
    assert path.read_text(encoding="utf-8") == text, "run nox -s docs"


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    links = re.findall(r"(?<!\")\]\((?!http|#)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []
