import fcntl
import hashlib
import os
import pickle
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest

import checkpoints
import lowerkit
from lowerkit.tasks.handler import make_handler
from lowerkit.tasks.pipeline import Pipeline
from lowerkit.tasks.plan import list_modules


@dataclass
class Lowered:
    folder: Path
    path: Path
    facts: dict
    run: object


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Return a function that gives the folder of a tiny checkpoint."""
    return cache(lambda name: checkpoints.save(name, tmp_path_factory.mktemp("checkpoints") / name))


@pytest.fixture(scope="session")
def in_pytorch(checkpoint):
    """Return a function that gives the pipeline of a tiny checkpoint, which calls PyTorch's modules and no program."""

    def prepare(name, **limits):
        task = lowerkit.pretrained(checkpoint(name), **limits)
        return Pipeline(make_handler(task.stored, list_modules(task.methods)))

    return prepare


@pytest.fixture(scope="session")
def lowered(checkpoint, tmp_path_factory):
    """Return a function that lowers a tiny checkpoint, once for all the tests of a run."""
    own = tmp_path_factory.getbasetemp()
    shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own

    def write(path, name, limits):
        program = lowerkit.lower(lowerkit.pretrained(checkpoint(name), **limits))
        facts = program.report.to_dict()
        assert facts["verification"]["status"] == "passed" and not facts["share_state"]
        assert facts["task"]["checks"] and facts["delegated_share"] > 0.9
        assert checkpoint(name).parent.name.encode() not in pickle.dumps(program)  # That is the file and its report.
        path.with_suffix(".pickle").write_bytes(pickle.dumps(facts))
        program.save(path)

    @cache
    def lower(name, **limits):
        path = shared / f"lowered-{name}-{hashlib.sha256(repr(limits).encode()).hexdigest()[:8]}" / f"{name}.pte"
        path.parent.mkdir(exist_ok=True)
        with path.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                write(path, name, limits)
        facts = pickle.loads(path.with_suffix(".pickle").read_bytes())
        return Lowered(checkpoint(name), path, facts, lowerkit.pipeline(path))

    return lower
