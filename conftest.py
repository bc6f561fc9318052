import os
import random

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

# Each example is a whole lowering, so shrinking is left to the long profile.
settings.register_profile(
    "quick",
    max_examples=15,
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
settings.register_profile(
    "long", settings.get_profile("quick"), max_examples=700, derandomize=False, phases=[Phase.generate, Phase.shrink]
)
settings.load_profile("quick")
torch.set_num_threads(1)
# Every lowering checks its graph after each pass, in the processes that tests start too.
os.environ["LOWERKIT_CHECK"] = "1"
# No test gets the rounded weights of an earlier run, which other code may have made.
os.environ["LOWERKIT_CACHE_GB"] = "0"


@pytest.fixture
def empty_cache(monkeypatch, tmp_path):
    """Return an empty folder that takes the place of the user's cache."""
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / "cache")
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def emulator():
    """Skip the test unless QEMU and the cross compiler are installed, as .ci/run sees to."""
    from lowerkit.devices import emulated, toolchain
    from lowerkit.errors import DeviceError

    try:
        emulated.find_qemu(), toolchain.find_compiler("aarch64")
    except DeviceError as missing:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(missing))


@pytest.fixture(scope="session")
def running_phone(tmp_path_factory):
    from phone import can_be_served, serve

    if not can_be_served():
        pytest.skip("adbd is not unpacked, as .ci/install-tools does, or it cannot have namespaces of its own")
    with serve(tmp_path_factory.mktemp("phone")) as served:
        yield served


@pytest.fixture
def phone(running_phone, monkeypatch):
    """Return the only phone that the `adb` on the PATH finds."""
    monkeypatch.setenv("PATH", running_phone.search_path)
    monkeypatch.delenv("ANDROID_SERIAL", raising=False)
    running_phone.plug_in()
    yield running_phone
    running_phone.unplug()


def _seed():
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


def pytest_collectstart():
    """Seed what a test's file draws while it is imported."""
    _seed()


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup():
    """Seed each fixture, since one of a wider scope is made by whichever test comes first."""
    _seed()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call():
    _seed()
