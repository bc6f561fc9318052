"""What a new process would inherit from its parent. The worker outlives a lowering, so it gets this with each job."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import invalidate_caches
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

# Between jobs the worker is in this folder, which nobody will delete.
ROOT = Path(sys.executable).anchor


@dataclass(frozen=True)
class Surroundings:
    folder: str
    temporary_folder: str
    variables: dict[str, str]
    search_path: list[str]

    @classmethod
    def capture(cls) -> "Surroundings":
        """Return those of this process, as they are now."""
        try:
            folder = str(Path.cwd())
        except OSError:  # It has been deleted.
            folder = ROOT
        # A module may have come from a folder that has left the search path since, or that was never on it.
        entries = [*(entry for entry in sys.path if entry and isinstance(entry, str)), *_list_module_folders()]
        search_path = [str(Path(folder, entry)) for entry in dict.fromkeys(entries)]
        return cls(folder, tempfile.gettempdir(), dict(os.environ), search_path)

    @contextmanager
    def adopt(self) -> Iterator[None]:
        """Make them those of this process."""
        os.environ.clear()
        os.environ.update(self.variables)
        tempfile.tempdir = self.temporary_folder
        sys.path[:] = self.search_path
        invalidate_caches()
        with suppress(OSError):
            os.chdir(self.folder)
        try:
            yield
        finally:
            os.chdir(ROOT)


def list_imports() -> dict[str, ModuleSpec]:
    """Return the spec of each module that came from a file. A module that is imported again gets a new spec."""
    specs = {}
    for name, module in sys.modules.copy().items():
        if issubclass(type(module), ModuleType):
            # A lazy module would load itself if it were asked in the usual way.
            spec = object.__getattribute__(module, "__dict__").get("__spec__")
            if isinstance(spec, ModuleSpec) and spec.has_location:
                specs[name] = spec
    return specs


def _list_module_folders() -> Iterator[str]:
    """Yield the folder from which each top-level module or package was imported."""
    for name, spec in list_imports().items():
        if "." not in name and spec.name == name and spec.origin:
            is_package = spec.submodule_search_locations is not None
            yield str(Path(spec.origin).parents[1] if is_package else Path(spec.origin).parent)
