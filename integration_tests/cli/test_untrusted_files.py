"""A command runs no code from a file of data, and takes from a file only what it needs."""

import io
import json
import os
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from torch import nn

import lowerkit
from lowerkit.cli.main import main
from lowerkit.cli.sources import load_file


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def saved(anything):
    torch.save(anything, file := io.BytesIO())
    return file.getvalue()


def in_the_example(members):
    members["plain/data/sample_inputs/model.pt"] = saved(((torch.ones(2),), {"extra": MakesAFolder()}))


def in_a_weight(members):
    config = json.loads(members[name := "plain/data/weights/model_weights_config.json"])
    config["config"]["bias"]["use_pickle"] = True
    members[f"plain/data/weights/{config['config']['bias']['path_name']}"] = saved(MakesAFolder())
    members[name] = json.dumps(config)


def in_a_constant(members):
    entry = {"path_name": "opaque_obj_0", "is_param": False, "use_pickle": True, "tensor_meta": None}
    members["plain/data/constants/model_constants_config.json"] = json.dumps({"config": {"extra": entry}})
    members["plain/data/constants/opaque_obj_0"] = pickle.dumps(MakesAFolder())


@pytest.mark.parametrize("plant", [in_the_example, in_a_weight, in_a_constant])
def test_a_pt2_runs_its_pickles_only_if_that_is_allowed(plant):
    torch.export.save(torch.export.export(nn.Linear(2, 2), (torch.ones(2),)), "plain.pt2")
    with zipfile.ZipFile("plain.pt2") as plain, zipfile.ZipFile("model.pt2", "w") as changed:
        plant(members := {name: plain.read(name) for name in plain.namelist()})
        for name, data in members.items():
            changed.writestr(name, data)

    assert isinstance(load_file("plain.pt2").model, torch.export.ExportedProgram)
    with pytest.raises(lowerkit.LowerkitError, match=r"model\.pt2 holds pickled objects.*--allow-pickle"):
        load_file("model.pt2")
    assert not Path("unpickled").exists()
    CliRunner().invoke(main, ["lower", "model.pt2", "-o", "m.pte", "--no-verify", "--allow-pickle"])
    assert Path("unpickled").exists()


def test_run_ignores_the_arrays_that_the_program_does_not_take():
    lowerkit.lower(nn.ReLU(), torch.ones(2), backends=[], verify=False).save("m.pte")
    extras = {"files": np.array(["a.jpg"]), "notes": np.array([MakesAFolder()]), "days": np.zeros(1, "datetime64[D]")}
    np.savez("in.npz", input=np.array([-1.0, 2.0]), labels=np.array([7, 8]), **extras)
    result = CliRunner().invoke(main, ["run", "m.pte", "--inputs", "in.npz", "--json"])
    assert json.loads(result.stdout)["outputs"][0]["first"] == [0, 2]
    assert not Path("unpickled").exists()

    np.savez("in.npz", input=np.array(["a.jpg", "b.jpg"]), scores=np.array([0.5, 0.5]))
    result = CliRunner().invoke(main, ["run", "m.pte", "--inputs", "in.npz"])
    assert result.exit_code == 1
    assert "'input' is a numpy array of <U5" in result.stderr
