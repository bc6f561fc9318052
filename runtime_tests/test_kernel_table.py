"""The table of kernels must be what ExecuTorch's wheels have. Run this file as a script to write the table."""

import json
import os
import subprocess
import sys

from lowerkit.devices.host.older_host import install, provide_wheel
from lowerkit.targets.releases import KERNEL_TABLE, WHEELS, Release

LIST_KERNELS = "from lowerkit.upstream import runtime; print(runtime.VERSION, *runtime.kernels())"


def ask_wheel(wheel):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([*map(str, provide_wheel(wheel)), *sys.path])}
    if sys.platform == "linux" and Release.from_version(wheel) >= (1, 6):  # These wheels are CUDA builds.
        [library] = install("nvidia-cuda-runtime", "13.2.86", "--no-deps").rglob("libcudart.so.13")
        environment["LD_PRELOAD"] = str(library)
    version, *kernels = subprocess.check_output(
        [sys.executable, "-c", LIST_KERNELS], env=environment, text=True
    ).split()
    assert version == wheel
    return {name.rstrip(".") for name in kernels}


def make_table():
    table, before = {}, set()
    for wheel in WHEELS:
        release, kernels = str(Release.from_version(wheel)), ask_wheel(wheel)
        assert release not in table or kernels == before, f"the patches of {release} differ in {kernels ^ before}"
        table.setdefault(release, {"added": sorted(kernels - before), "removed": sorted(before - kernels)})
        before = kernels
    return table


def test_the_table_has_the_kernels_of_each_wheel():
    assert json.loads(KERNEL_TABLE.read_text(encoding="utf-8")) == make_table()


if __name__ == "__main__":
    KERNEL_TABLE.write_text(json.dumps(make_table(), indent=2) + "\n", encoding="utf-8")
