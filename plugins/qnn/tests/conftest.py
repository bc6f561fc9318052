import os

import pytest

from lowerkit import LowerkitError
from lowerkit_qnn import compile as compiling
from lowerkit_qnn.sdk import find_libraries


@pytest.fixture(autouse=True, scope="session")
def libraries():
    """Skip the tests unless Qualcomm's libraries are installed, as .ci/run sees to."""
    try:
        return find_libraries()
    except LowerkitError as missing:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(missing))


@pytest.fixture
def kinds(monkeypatch):
    """The ops that are compiled, each with the dtype of its result."""
    found, describe = [], compiling.describe_graph

    def noting(inputs, outputs):
        description = describe(inputs, outputs)
        dtypes = {name: dtype for name, _, dtype, *_ in description.tensors}
        found.extend(f"{kind}:{dtypes[result]}" for kind, _, result, _ in description.ops)
        return description

    monkeypatch.setattr(compiling, "describe_graph", noting)
    return found
