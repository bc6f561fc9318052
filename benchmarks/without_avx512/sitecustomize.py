"""With this folder on PYTHONPATH, XNNPACK takes the kernels of a CPU that has AVX2 and no AVX-512.

XNNPACK asks the library cpuinfo what the CPU has, so the answers are changed before it asks. Other runtimes, such as
ONNX Runtime, are not affected.
"""

import ctypes
from importlib import metadata

# These are places in the struct `cpuinfo_x86_isa` of ExecuTorch 1.5, which is all booleans.
SIZE, AVX_VNNI, AVX512 = 85, 23, range(29, 47)

executorch = metadata.distribution("executorch")
if not executorch.version.startswith("1.5."):
    raise SystemExit(f"check the struct cpuinfo_x86_isa of ExecuTorch {executorch.version} against {__file__}")
cpuinfo = ctypes.CDLL(str(executorch.locate_file("executorch/lib/libexecutorch_threadpool.so")))
cpuinfo.cpuinfo_initialize()
features = (ctypes.c_bool * SIZE).in_dll(cpuinfo, "cpuinfo_isa")
for place in (AVX_VNNI, *AVX512):
    features[place] = False
