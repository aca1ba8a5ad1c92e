"""Redirecting torch as soon as a process has imported it. accel_run.pth calls this when Python starts."""

import importlib
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

from accel.errors import ArgumentError
from accel_backends.registry import BUILT_IN
from accel_hooks.flags import read_flag

SWITCH = "ACCEL_RUN"
# The command passes plugins' packages on, since loading a plugin while Python starts might import torch too soon.
PLUGIN_PACKAGES = "ACCEL_RUN_PLUGIN_PACKAGES"
VENDOR_PACKAGES = (*filter(None, (kind.package for kind in BUILT_IN)), *os.environ.get(PLUGIN_PACKAGES, "").split())
# A vendor's package imports torch and then patches it, so whichever import began first must end first.
_WATCHED = ("torch", *VENDOR_PACKAGES)
_PARTS = "devices tensors checkpoints generators namespace precision graphs collectives parallel batch_norm"


class _Watcher:
    """An import hook that redirects torch once the outermost import of a watched package has ended."""

    def __init__(self) -> None:
        self._unfinished = 0

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _WATCHED:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_redirect(module: ModuleType) -> None:
            read_flag(SWITCH, ArgumentError)  # Not sooner: Python carries on after an error in a .pth file.
            self._unfinished += 1
            has_torch = False
            try:
                execute(module)
                has_torch = True
            finally:
                self._unfinished -= 1
                # A script may survive the failed import of a vendor's package, and go on with torch.
                has_torch = (has_torch or name != "torch") and "torch" in sys.modules
                if has_torch and not self._unfinished and self in sys.meta_path:
                    sys.meta_path.remove(self)
                    _redirect()

        spec.loader.exec_module = execute_and_redirect  # type: ignore[method-assign]
        return spec


def watch_imports() -> None:
    if not any(isinstance(finder, _Watcher) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Watcher())


def _redirect() -> None:
    from accel.device.binding import get_backend

    switch = os.environ.pop(SWITCH, None)  # Detection may try a vendor's package in a child, which must not detect too.
    try:
        backend = get_backend()
    finally:
        if switch is not None:
            os.environ[SWITCH] = switch
    if backend.name != "cuda":
        for part in _PARTS.split():
            importlib.import_module(f"{__package__}.{part}").install()
