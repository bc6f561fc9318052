import subprocess
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def cpp_examples(tmp_path_factory):
    """Return the folder of the manual's C++ programs, built against the libraries in ExecuTorch's wheel."""
    from lowerkit.upstream import runtime

    source, folder = Path(__file__).parents[1] / "docs/examples/cpp", tmp_path_factory.mktemp("cpp")
    for arguments in (["-S", source, "-B", folder, f"-DCMAKE_PREFIX_PATH={runtime.HOME}"], ["--build", folder]):
        done = subprocess.run(["cmake", *arguments], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
    return folder
