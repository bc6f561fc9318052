"""The wheels, the direction of imports, and the manual."""

import ast
import importlib
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from lowerkit_xnnpack.ops import rule

ROOT = Path(__file__).parents[1]
PACKAGES = {"lowerkit": ROOT / "core", "lowerkit_xnnpack": ROOT / "plugins/xnnpack"}


def imports(package):
    """(file, module, name) for each import in a package."""
    for file in (PACKAGES[package] / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                yield from ((file, node.module, alias.name) for alias in node.names)
            elif isinstance(node, ast.Import):
                yield from ((file, alias.name, "") for alias in node.names)


@pytest.mark.parametrize("package", PACKAGES)
def test_a_wheel_is_pure_typed_licensed_and_names_no_local_path(package, tmp_path):
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, PACKAGES[package]], check=True
    )
    [wheel] = tmp_path.glob("*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        metadata = archive.read(next(name for name in names if name.endswith("METADATA"))).decode()
    assert f"{package}/py.typed" in names
    assert any(name.endswith("LICENSE") for name in names)
    assert "file:" not in metadata.replace("License-File:", "")


def test_the_core_imports_no_plugin():
    assert not [module for _, module, _ in imports("lowerkit") if module.startswith("lowerkit_")]


def test_a_plugin_uses_only_public_names_of_the_core():
    used = {(module, name) for _, module, name in imports("lowerkit_xnnpack") if module.split(".")[0] == "lowerkit"}
    assert used
    assert all(module in ("lowerkit", "lowerkit.plugin") for module, _ in used)
    assert all(name in importlib.import_module(module).__all__ for module, name in used)


@pytest.mark.parametrize("package", PACKAGES)
def test_private_names_of_torch_and_executorch_are_imported_in_one_place(package):
    private = {file.parent.name for file, module, name in imports(package) if re.search(r"\._\w", f"{module}.{name}")}
    assert private <= {"upstream"}


def test_the_manual_lists_every_op_that_has_a_rule():
    listed = set(re.findall(r"`(\w+)`", (ROOT / "docs/xnnpack.md").read_text(encoding="utf-8")))
    assert {op.overloadpacket.__name__ for op in rule.ops} - listed == set()


@pytest.mark.parametrize("example", sorted((ROOT / "docs/examples").glob("*.py")), ids=lambda path: path.name)
def test_an_example_runs(example, tmp_path):
    done = subprocess.run([sys.executable, example], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.startswith("Verified"), done.stderr
    assert done.returncode == 0
    assert list(tmp_path.glob("*.pte"))
