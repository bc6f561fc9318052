"""Loads a .pt2 without running the code that it may hold. `torch.export.load` has no argument for that."""

import os
import pickle
from contextlib import suppress
from typing import BinaryIO
from unittest import mock

import torch
from torch.export import ExportedProgram
from torch.export.pt2_archive import PT2ArchiveReader, constants

# torch unpickles or links these members itself, without `torch.load`.
_MEMBERS_WITH_CODE = (
    constants.AOTINDUCTOR_DIR,
    constants.CONSTANTS_DIR + constants.CUSTOM_OBJ_FILENAME_PREFIX,
    constants.CONSTANTS_DIR + constants.OPAQUE_OBJ_FILENAME_PREFIX,
)
# With these, `torch.load` takes only tensors and plain data, whatever its caller asks for.
_WEIGHTS_ONLY = {"TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "0"}


def load_without_pickled_code(file: BinaryIO) -> ExportedProgram:
    """Load an archive of `torch.export.save`. If it holds more than tensors and plain data, raise UnpicklingError."""
    with suppress(RuntimeError):  # An archive of torch 2.7 has another layout, and is read only by `torch.load`.
        for name in PT2ArchiveReader(file).get_file_names():
            if name.lower().startswith(_MEMBERS_WITH_CODE):  # torch finds a member in any letter case.
                raise pickle.UnpicklingError(f"{name} holds code")
    file.seek(0)
    with mock.patch.dict(os.environ, _WEIGHTS_ONLY):
        return torch.export.load(file)
