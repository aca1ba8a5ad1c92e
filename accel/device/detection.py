"""Choosing a backend, with a reason for each one that was passed over."""

import os
import sys
from collections.abc import Callable
from typing import NamedTuple

from accel.errors import ArgumentError, DeviceError
from accel_backends import Backend, Verdict, registry
from accel_backends.generic import Generic, backend_for
from accel_hooks.flags import is_off

_PROBE_SECONDS = 120


class Detection(NamedTuple):
    backend: Backend
    requested: bool
    verdicts: dict[str, Verdict]

    def problems(self) -> list[str]:
        return [describe(name, verdict) for name, verdict in self.verdicts.items() if verdict.remedy]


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
    found = {backend.name: backend for backend in registry.backends()}
    if (other := Generic.reported_name()) and other not in found:
        found[other] = backend_for(other)
    return sorted(found.values(), key=lambda backend: backend.name == "cpu")  # The CPU always works, so it comes last.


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
        verdicts[backend.name] = probe(backend)
        if verdicts[backend.name].usable:
            return Detection(backend, False, verdicts)
    raise DeviceError("No backend can work. " + " ".join(describe(*item) for item in verdicts.items()))


def probe(backend: Backend) -> Verdict:
    """Probe a backend that may be passed over. A package whose import is risky is tried in a child first."""
    if backend.risky_import and backend.is_installed() and not backend._is_loaded():
        from accel import children

        try:
            with children.start(f"{__name__}:_probe_in_child", backend.name) as child:
                verdict = child.receive(_PROBE_SECONDS)
        except children.ChildLostError as error:
            return Verdict(False, f"importing {backend.package} crashed or hung ({error})", backend.setup_hint)
        if not verdict.usable:
            return verdict
    return backend.probe(requested=False)


def _probe_in_child(send: Callable[[Verdict], None], name: str) -> None:
    send(_named(name, registry.backends()).probe(requested=True))


def import_torch() -> None:
    registry.prepare_imports()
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
    close = [backend.name for backend in backends if name in backend.other_names]
    close += difflib.get_close_matches(name, names)
    hint = f" Did you mean {close[0]}?" if close else ""
    raise ArgumentError(f"ACCEL_BACKEND={name!r} is not a backend. The valid names are {', '.join(names)}.{hint}")
