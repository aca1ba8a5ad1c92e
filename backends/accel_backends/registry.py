"""Every backend that is installed, built in or from a plugin. Needs no torch."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator

from accel_backends.ascend import Ascend
from accel_backends.base import Backend, Verdict
from accel_backends.cpu import Cpu
from accel_backends.cuda import Cuda
from accel_backends.gaudi import Gaudi
from accel_backends.limits import Declaration, Limit

ENTRY_POINT_GROUP = "accel.backends"
BUILT_IN = (Gaudi, Ascend, Cuda, Cpu)  # CUDA follows the two that can pose as it.


class BrokenPlugin(Backend):
    """Stands for a plugin that failed to load, so that detection can say why it was passed over."""

    def __init__(self, name: str, error: Exception) -> None:
        self.name = name
        self.reason = f"its plugin failed to load ({type(error).__name__}: {error})"

    def probe(self, requested: bool) -> Verdict:
        return Verdict(False, self.reason, "Repair or uninstall the package that provides it.")


def backends() -> list[Backend]:
    """A new instance of each backend, best first. A plugin replaces a built-in backend of the same name."""
    found: dict[str, Backend] = {}
    for backend in (*_plugins(), *(kind() for kind in BUILT_IN)):
        found.setdefault(backend.name, backend)
    return list(found.values())


def prepare_imports() -> None:
    """Call this ahead of ``import torch``, which loads the vendors' packages."""
    for kind in BUILT_IN:
        kind().prepare_import()


def _plugins() -> Iterator[Backend]:
    if not _may_have_plugins():
        return
    from importlib.metadata import entry_points

    for entry in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda entry: entry.name):
        try:
            backend = entry.load()()
            if not isinstance(backend, Backend) or backend.name != entry.name:
                raise TypeError(f"{entry.value} must be a Backend subclass whose name is {entry.name!r}")
            _check_limits(backend)
            yield backend
        except Exception as error:
            yield BrokenPlugin(entry.name, error)


def _check_limits(backend: Backend) -> None:
    """A mistyped key or chip would otherwise read as a limit that never holds."""
    for limit in backend.limits:
        declarations = backend.declarations(limit)
        are_declarations = [isinstance(each, Declaration) for each in declarations]
        names_a_limit = isinstance(limit, Limit) or str(limit).upper().replace("-", "_") in Limit.__members__
        if not names_a_limit and not any(are_declarations):
            continue  # A plugin may have had an attribute of this name before accel gave it a meaning.
        if not isinstance(limit, Limit) or not all(are_declarations):
            raise TypeError(f"limits must map each Limit to a Refused, Silent or Unsupported, but {limit!r} does not")
        named = {chip for declaration in declarations for chip in (*declaration.chips, *declaration.not_on)}
        if named and (unknown := named - set(backend.chips)):
            raise ValueError(f"the limit {limit.id} names {min(unknown)!r}, which is not a key of chips")


def _may_have_plugins() -> bool:
    """importlib.metadata parses every installed package's entry points; searching their bytes is far quicker."""
    heading = ENTRY_POINT_GROUP.encode()
    for folder in sys.path:
        try:
            entries = os.listdir(folder or ".")
        except NotADirectoryError:  # A zip archive.
            return True
        except OSError:
            continue
        for entry in entries:
            if entry.endswith((".dist-info", ".egg-info")):
                try:
                    with open(os.path.join(folder, entry, "entry_points.txt"), "rb") as file:
                        if heading in file.read():
                            return True
                except OSError:
                    continue
    return False
