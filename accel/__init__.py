"""One PyTorch training script for NVIDIA GPUs, Intel Gaudi, Huawei Ascend and CPU.

Names load on first use, so importing accel imports no torch and takes no device. It sets a variable only where
``import torch`` would fail without it.
"""

import lazy_loader as _lazy_loader

from accel import moved as _moved
from accel_backends.registry import prepare_imports as _prepare_imports

__version__ = "0.1.0"

_prepare_imports()  # The program's own `import torch` may come next.
_moved.install()

_load, _, _names = _lazy_loader.attach_stub(__name__, __file__)
# `from accel import *` must not hide torch's `nn`, or the program's `data`.
__all__ = [name for name in _names if name not in ("data", "hf", "nn")]


def __getattr__(name: str) -> object:
    _prepare_imports()  # The program may have set its rank since, and most names import torch.
    return globals().setdefault(name, _load(name))  # lazy-loader 0.4 keeps nothing.


def __dir__() -> list[str]:
    return [*_names, "__version__"]
