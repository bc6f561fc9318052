import pickle
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest

import checkpoints
import lowerkit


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
def lowered(checkpoint, tmp_path_factory):
    """Return a function that lowers a tiny checkpoint, once for all the tests that a process runs."""

    @cache
    def lower(name, **limits):
        program = lowerkit.lower(lowerkit.pretrained(checkpoint(name), **limits))
        program.save(path := tmp_path_factory.mktemp("programs") / f"{name}.pte")
        facts = program.report.to_dict()
        assert facts["verification"]["status"] == "passed" and not facts["share_state"]
        assert facts["task"]["checks"] and facts["delegated_share"] > 0.9
        assert checkpoint(name).parent.name.encode() not in pickle.dumps(program)  # That is the file and its report.
        return Lowered(checkpoint(name), path, facts, lowerkit.pipeline(path))

    return lower
