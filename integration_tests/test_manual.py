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
from lowerkit.upstream import runtime

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "docs/examples"
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("example", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.name)
def test_an_example_runs(example, tmp_path):
    assert run(sys.executable, example, cwd=tmp_path).startswith("Verified")
    assert list(tmp_path.glob("*.pte"))


def test_the_quick_start_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    text = (ROOT / "docs/quick-start.md").read_text(encoding="utf-8")
    exec("".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {})
    assert capsys.readouterr().out.startswith("Verified")


def test_the_cpp_example_builds_against_the_wheel_and_agrees_with_pytorch(tmp_path):
    model = nn.Sequential(nn.Linear(3, 4), nn.Softsign(), nn.Softshrink(0.1)).eval()
    lowerkit.lower(model, torch.ones(1, 3)).save(tmp_path / "model.pte")
    run("cmake", "-S", EXAMPLES / "cpp", "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={runtime.HOME}")
    run("cmake", "--build", tmp_path)
    printed = run(tmp_path / "run_pte", tmp_path / "model.pte", "1", "-2", "0.5").split()
    assert list(map(float, printed)) == pytest.approx(model(torch.tensor([1, -2, 0.5])).tolist(), abs=1e-5)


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
    links = re.findall(r"(?<!\")\]\((?!http|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []
