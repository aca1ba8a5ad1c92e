"""Choosing a backend, with a reason for each one that was passed over."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from typing import NamedTuple

from accel.errors import ArgumentError, DeviceError
from accel_backends import Backend, Verdict
from accel_backends.built_in import BUILT_IN, prepare_imports
from accel_backends.cpu import Cpu
from accel_backends.generic import Generic, backend_for
from accel_hooks.flags import is_off

ENTRY_POINT_GROUP = "accel.backends"
_OTHER_NAMES = {"gpu": "cuda", "rocm": "cuda", "nvidia": "cuda", "gaudi": "hpu", "habana": "hpu", "ascend": "npu"}


class Detection(NamedTuple):
    backend: Backend
    requested: bool
    verdicts: dict[str, Verdict]

    def problems(self) -> list[str]:
        return [describe(name, verdict) for name, verdict in self.verdicts.items() if verdict.remedy]


class _BrokenPlugin(Backend):
    def __init__(self, name: str, error: Exception) -> None:
        self.name, self._error = name, error

    def probe(self, requested: bool) -> Verdict:
        reason = f"its plugin failed to load ({type(self._error).__name__}: {self._error})"
        return Verdict(False, reason, "Repair or uninstall the package that provides it.")


def describe(name: str, verdict: Verdict) -> str:
    return f"{name}: {verdict.reason}. {verdict.remedy or ''}".rstrip()


def requested_name() -> str | None:
    name = os.environ.get("ACCEL_BACKEND", "").strip().lower()
    return None if name in ("", "auto") else name


def candidates() -> list[Backend]:
    """Every backend, best first. A plugin replaces a built-in backend of the same name."""
    import_torch()
    if not is_off("ACCEL_SIMULATE") and "accel_sim.startup" not in sys.modules:
        raise DeviceError("ACCEL_SIMULATE was set after torch was imported, which is too late. Set it in the shell.")
    found: dict[str, Backend] = {}
    for backend in (*_plugins(), *(kind() for kind in BUILT_IN)):
        found.setdefault(backend.name, backend)
    if (other := Generic.reported_name()) and other not in (*found, "cpu"):
        found[other] = backend_for(other)
    found.setdefault("cpu", Cpu())
    return list(found.values())


def detect(backends: list[Backend]) -> Detection:
    if name := requested_name():
        backend = _named(name, backends)
        verdict = backend.probe(requested=True)
        if not verdict.usable:
            remedy = verdict.remedy or backend.setup_hint
            raise DeviceError(
                f"ACCEL_BACKEND={name} cannot work: {verdict.reason}. {remedy} "
                "Unset ACCEL_BACKEND to use whatever this machine has."
            )
        return Detection(backend, True, {name: verdict})
    verdicts = {}
    for backend in backends:
        verdicts[backend.name] = backend.probe(requested=False)
        if verdicts[backend.name].usable:
            return Detection(backend, False, verdicts)
    raise DeviceError("No backend can work. " + " ".join(describe(*item) for item in verdicts.items()))


def import_torch() -> None:
    prepare_imports()
    try:
        import torch  # noqa: F401
    except Exception as error:
        cause = f", caused by {type(error.__cause__).__name__}: {error.__cause__}" if error.__cause__ else ""
        raise DeviceError(f"`import torch` fails: {error}{cause}. Run `accel doctor` for the remedy.") from error


def _named(name: str, backends: list[Backend]) -> Backend:
    for backend in backends:
        if backend.name == name:
            return backend
    import difflib

    names = sorted(backend.name for backend in backends)
    close = _OTHER_NAMES.get(name) or next(iter(difflib.get_close_matches(name, names)), None)
    hint = f" Did you mean {close}?" if close else ""
    raise ArgumentError(f"ACCEL_BACKEND={name!r} is not a backend. The valid names are {', '.join(names)}.{hint}")


def _plugins() -> Iterator[Backend]:
    if not _may_have_plugins():
        return
    from importlib.metadata import entry_points

    for entry in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda entry: entry.name):
        try:
            backend = entry.load()()
            if not isinstance(backend, Backend) or backend.name != entry.name:
                raise TypeError(f"{entry.value} must be a Backend subclass whose name is {entry.name!r}")
            yield backend
        except Exception as error:
            yield _BrokenPlugin(entry.name, error)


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
