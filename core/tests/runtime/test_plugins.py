"""What `load` learns from the entry points of installed plugins."""

from dataclasses import dataclass, replace
from importlib import metadata

import pytest
import torch

import lowerkit
from harness import Fn
from lowerkit import LowerkitError, LowerkitWarning
from lowerkit.plugin import HostRunner, hookimpl
from lowerkit.runtime import plugins
from toy import Scaler, Toy, simulate

X = torch.arange(3.0)


@dataclass(frozen=True)
class Options:
    simulated_id: str = "ScalerBackend"


class WithOptions(Scaler):
    @hookimpl
    def lowerkit_backend(self):
        return replace(super().lowerkit_backend(), options=Options)

    @hookimpl
    def lowerkit_runner(self, options):
        return HostRunner({options.simulated_id: simulate})


with_options, without_simulator = WithOptions(), Toy()
SOUND = {"backend": "sound", "app_options": {"cache": True, "log": False}}
MISSPELT = {"backend": "misspelt", "app_option": {}}


@pytest.fixture(scope="module")
def pte():
    return lowerkit.lower(Fn(lambda x: x * 2), X, [Scaler()], verify=False).buffer


@pytest.fixture
def install(monkeypatch):
    """Return a function that makes names of this module the only entry points."""

    def install(group, **names):
        entries = metadata.EntryPoints(metadata.EntryPoint(key, f"{__name__}:{names[key]}", group) for key in names)
        monkeypatch.setattr(metadata, "entry_points", entries.select)
        plugins.list_delegates.cache_clear()

    yield install
    plugins.list_delegates.cache_clear()


def test_a_simulator_is_found_with_its_backends_default_options(pte, install):
    install("lowerkit", scaler="with_options")
    assert lowerkit.load(pte)(X).tolist() == [0, 2, 4]


@pytest.mark.parametrize(
    ("names", "advice"), [({}, "its package is lowerkit-scaler"), ({"scaler": "without_simulator"}, "cannot simulate")]
)
def test_a_missing_simulator_is_explained(pte, install, names, advice):
    install("lowerkit", **names)
    with pytest.raises(LowerkitError, match=f"needs the delegate ScalerBackend.*{advice}"):
        lowerkit.load(pte)


def test_a_faulty_description_of_a_delegate_is_left_out(install):
    install("lowerkit.delegates", SoundBackend="SOUND", OtherBackend="MISSPELT")
    with pytest.warns(LowerkitWarning, match="'OtherBackend' of lowerkit.delegates is left out.*app_option"):
        assert plugins.choose_options() == {"SoundBackend": {"cache": True, "log": False}}
    assert plugins.choose_options(lambda _: False) == {"SoundBackend": {"cache": False, "log": True}}
