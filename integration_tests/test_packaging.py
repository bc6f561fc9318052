"""The wheels, and the names that each package imports. `lint-imports` checks which modules it imports."""

import ast
import functools
import importlib
import re
import subprocess
import sys
import tomllib
import zipfile
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PLUGINS = {f"lowerkit_{path.name}": path for path in sorted(ROOT.glob("plugins/*"))}
PACKAGES = {"lowerkit": ROOT / "core", **PLUGINS}


@functools.cache
def imports(package):
    """Return (file, module, name) for each import in a package."""
    rows = []
    for file in (PACKAGES[package] / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                rows += [(file, node.module, alias.name) for alias in node.names]
            elif isinstance(node, ast.Import):
                rows += [(file, alias.name, "") for alias in node.names]
    return rows


@pytest.mark.slow
@pytest.mark.parametrize("package", PACKAGES)
def test_a_wheel_is_pure_typed_licensed_and_names_no_local_path(package, tmp_path):
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, PACKAGES[package]], check=True
    )
    [wheel] = tmp_path.glob("*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        metadata = archive.read(next(name for name in names if name.endswith("METADATA"))).decode()
    source = PACKAGES[package] / "src"
    files = {path.relative_to(source).as_posix() for path in source.rglob("*.*") if path.suffix != ".pyc"}
    assert {f"{package}/py.typed", *files} <= set(names)
    assert any(name.endswith("LICENSE") for name in names)
    assert "file:" not in metadata.replace("License-File:", "")


@pytest.mark.parametrize("plugin", PLUGINS)
def test_a_plugin_is_released_with_the_core_and_requires_that_release(plugin):
    core, own = (
        tomllib.loads((PACKAGES[name] / "pyproject.toml").read_text())["project"] for name in ("lowerkit", plugin)
    )
    major, minor, _ = map(int, core["version"].split("."))
    assert own["version"] == core["version"]
    assert f"lowerkit>={major}.{minor},<{major}.{minor + 1}" in own["dependencies"]
    assert f"\n## {core['version']}\n" in (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("plugin", PLUGINS)
def test_a_plugin_uses_only_public_names_of_the_core(plugin):
    used = {(module, name) for _, module, name in imports(plugin) if module.split(".")[0] == "lowerkit"}
    assert used
    assert all(module in ("lowerkit", "lowerkit.plugin") for module, _ in used)
    assert all(name in importlib.import_module(module).__all__ for module, name in used)


@pytest.mark.parametrize("package", PACKAGES)
def test_private_names_of_torch_and_executorch_are_imported_in_one_place(package):
    private = {file.parent.name for file, module, name in imports(package) if re.search(r"\._\w", f"{module}.{name}")}
    assert private <= {"upstream"}


def test_no_two_public_classes_have_one_name():
    sources = [path.read_text(encoding="utf-8") for folder in PACKAGES.values() for path in folder.glob("src/**/*.py")]
    names = Counter(name for source in sources for name in re.findall(r"^class ([A-Z]\w*)", source, re.MULTILINE))
    assert [name for name, count in names.items() if count > 1] == []
