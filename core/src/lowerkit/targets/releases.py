"""The releases of ExecuTorch that a file can be made for, and the kernels of each."""

import json
import re
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from lowerkit.errors import LowerkitError


class Release(NamedTuple):
    """A release of ExecuTorch with all its patches. It compares with a tuple, as in `runtime < (1, 5)`."""

    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"

    @classmethod
    def from_version(cls, version: str) -> "Release":
        return cls(*map(int, version.split(".")[:2]))


# The versions of ExecuTorch's wheels, from the oldest.
WHEELS = ("1.1.0", "1.2.0", "1.3.1", "1.4.0", "1.4.1", "1.5.0", "1.5.1", "1.6.0")
RELEASES = tuple(dict.fromkeys(map(Release.from_version, WHEELS)))
# React Native's and Flutter's packages of ExecuTorch have this release.
DEFAULT_RUNTIME = Release(1, 4)
# lowerkit itself runs on this release and later ones. It uses no newer kernel, so any of them can verify any file.
OLDEST_INSTALLED = Release(1, 5)
# For each release, this has the kernels that its wheel added and removed. `nox -s runtimes` checks or rewrites it.
KERNEL_TABLE = Path(__file__).with_name("kernels.json")


def read_runtime(given: Any) -> tuple[Release, str | None]:
    """Return the release that the argument `runtime` names, and the version of its wheel unless it is the default."""
    if given is None:
        return DEFAULT_RUNTIME, None
    found = re.fullmatch(r"v?(\d{1,4}\.\d{1,4}(\.\d+)?)(\.[x*])?", str(given).strip().lower())
    if not found or (release := Release.from_version(found[1])) not in RELEASES:
        raise LowerkitError(
            f"no runtime {given!r}. It is the oldest release of ExecuTorch that must load the file. The choices: "
            f"{', '.join(map(str, RELEASES))}"
        )
    patches = [wheel for wheel in WHEELS if Release.from_version(wheel) == release]
    return release, found[1] if found[1] in patches else patches[-1]


@cache
def list_kernels(release: Release) -> frozenset[str]:
    """Return the names of the kernels that the release has, among them the runtime's built-in functions."""
    table = json.loads(KERNEL_TABLE.read_text(encoding="utf-8"))
    kernels: set[str] = set()
    for earlier in RELEASES[: RELEASES.index(release) + 1]:
        changes = table[str(earlier)]
        kernels = kernels.union(changes["added"]).difference(changes["removed"])
    return frozenset(kernels)
