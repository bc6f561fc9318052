"""How XNNPACK's delegate is loaded, linked and profiled. `lowerkit.load` reads this, so it imports no compiler."""

from lowerkit_xnnpack.needs import find_needs

INFO = {
    "backend": "xnnpack",
    # With the weight cache, delegate calls share their packed weights, and every named constant is freed after loading.
    "app_options": {"weight_cache_enabled": True},
    "libraries": ["executorch_backend_xnnpack"],
    # The profiler numbers the kernels of a kind, as in "Add (ND) #2".
    "kernel_numbering": r" #.*",
    "find_needs": find_needs,
}
