"""The backends that are tried on every machine."""

from accel_backends.cuda import Cuda
from accel_backends.hpu import Gaudi
from accel_backends.npu import Ascend

BUILT_IN = (Gaudi, Ascend, Cuda)  # CUDA comes last because the other two can pose as it.


def prepare_imports() -> None:
    """Call this ahead of ``import torch``, which loads the vendors' packages."""
    for kind in BUILT_IN:
        kind().prepare_import()
