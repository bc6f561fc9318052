"""A package adds a task through the hook, and the core needs no change for it."""

import json
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import torch
import transformers as hf
from click.testing import CliRunner

import lowerkit
from lowerkit import LowerkitError, LowerkitWarning
from lowerkit.cli.main import main
from lowerkit.protocols import Lowerable, Plan
from lowerkit.tasks import StoredTask, registry

EXAMPLE = Path(__file__).parents[2] / "docs/examples/lowerkit-fill-mask"
TEXT = "the [MASK] sat"
HOOK = """
from lowerkit.tasks import TaskSpec, hookimpl
@hookimpl
def lowerkit_tasks():
    return [TaskSpec({})]
"""


@pytest.fixture(autouse=True)
def _tasks_found_anew():
    registry.list_tasks.cache_clear()
    yield
    registry.list_tasks.cache_clear()


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Return a function that installs a module as a plugin for tasks."""

    def install(source):
        (tmp_path / "other_tasks.py").write_text(source)
        (info := tmp_path / "other_tasks-1.dist-info").mkdir()
        (info / "METADATA").write_text("Name: other-tasks\nVersion: 1\n")
        (info / "entry_points.txt").write_text("[lowerkit.tasks]\nother = other_tasks\n")
        monkeypatch.syspath_prepend(tmp_path)

    yield install
    sys.modules.pop("other_tasks", None)


def command(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.mark.slow
def test_the_manuals_example_is_installed_lowered_and_run(checkpoint, tmp_path, monkeypatch):
    folder, site, file = checkpoint("masked_model"), tmp_path / "site", tmp_path / "model.pte"
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, EXAMPLE], check=True)
    with monkeypatch.context() as installed:
        installed.syspath_prepend(site)
        assert metadata.version("lowerkit-fill-mask")
        report = json.loads(command("lower", folder, "--task", "auto", "-o", file, "--json"))
        assert report["task"]["name"] == "fill-mask" and report["task"]["checks"][0]["difference"] < 1e-5
        assert report["verification"]["status"] == "passed" and report["delegated_share"] > 0.9

        wanted = hf.pipeline("fill-mask", str(folder), device="cpu")(TEXT, top_k=2)
        found = [{"word": one["token_str"], "score": pytest.approx(one["score"], abs=1e-5)} for one in wanted]
        run = lowerkit.pipeline(file)
        assert run(TEXT, top_k=2) == found and run([TEXT, TEXT], top_k=2) == [found, found]
        assert json.loads(command("run", file, TEXT, "--top-k", 2, "--json"))["result"] == found
        assert command("run", file, TEXT, "--top-k", 1).split() == [f"{wanted[0]['score']:.4f}", found[0]["word"]]
        with pytest.raises(LowerkitError, match="the text must have one gap"):
            run("the cat sat")

    script = f"import sys, lowerkit; print(lowerkit.pipeline({str(file)!r})({TEXT!r})[0]['word'], *sys.modules)"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(site), *sys.path])}
    word, *modules = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).split()
    assert word == found[0]["word"] and not {"transformers", "lowerkit.ir"} & set(modules)

    registry.list_tasks.cache_clear()
    with pytest.raises(LowerkitError, match=r"the task 'fill-mask' is .* of a package that is not installed"):
        lowerkit.pipeline(file)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import what_is_not_there", "ModuleNotFoundError"),
        ("def lowerkit_tasks(): return []", "no lowerkit_tasks that is decorated with hookimpl"),
        (HOOK.format('"embedding", "text", ["a:B"], "a:C"'), "the name 'embedding' is taken"),
        (HOOK.format('"smelling", "text", ["a:B"], "a:C", measure="taste"'), "no measure 'taste'"),
        (HOOK.format('"smelling", "odour", ["a:B"], "a:C"'), "no medium 'odour'"),
        (HOOK.format('"smelling", "text", ["what_is_not_there:B"], "a:C"'), "what_is_not_there:B, .* fails to import"),
    ],
)
def test_a_broken_package_is_named_and_the_other_tasks_still_work(checkpoint, install, source, cause):
    install(source)
    with pytest.warns(LowerkitWarning, match=f"is left out: .*{cause}"):
        recipe = lowerkit.pretrained(checkpoint("embedder"))
    assert type(recipe).__module__ == "lowerkit.tasks.embedding.recipe"


SORTING = """
from lowerkit.tasks import Handler
class Sorter(Handler):
    def run(self, given, /, *, top_k=1):
        return [{"label": "long" if len(given) > 3 else "short", "score": 1.0}]
"""


def test_a_package_names_the_measure_of_its_task(install):
    install(HOOK.format('"sorting", "text", ["a:B"], "other_tasks:Sorter", measure="top-1"') + SORTING)
    stored = StoredTask("sorting", "a rule", {}, {"labels.txt": b"short\nlong\n"})

    class Sorting(Lowerable):
        def plan(self, given, verify):
            return Plan(lowerkit.Method(torch.nn.ReLU(), torch.ones(1), []), verify, stored.to_named_data())

    data = [("a", "short"), ("many", "Long"), ("words", 1), ("too", "long")]
    assert lowerkit.evaluate(lowerkit.lower(Sorting(), verify=False), data).measures == {"top-1": 75}


def test_the_code_of_each_built_in_task_can_be_imported():
    tasks = registry.list_tasks().values()
    assert len(tasks) == 18
    for task in tasks:
        assert callable(registry.import_part(task, task.pipeline))
        assert {registry.import_part(task, place).name for place in task.recipes} == {task.name}
