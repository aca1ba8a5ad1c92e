"""The one description of a machine, for the reports of ``doctor`` and ``selftest``. Only ``device()`` needs torch."""

import contextlib
import os
import platform
import re
import textwrap
from collections.abc import Iterable
from importlib import metadata
from typing import Any

import accel
from accel_backends import Backend, Limit

AUTOLOAD = "TORCH_DEVICE_BACKEND_AUTOLOAD"
_LIBRARIES = ("torch", "numpy", "deepspeed", "transformers", "accelerate")
_DTYPES = ("float32", "bfloat16", "float16", "float64", "int64", "complex64", "float8_e4m3fn")


def software(backends: Iterable[Backend]) -> dict[str, Any]:
    """The versions and environment variables that matter to accel and to these backends."""
    distributions, variables = list(_LIBRARIES), {"DS_ACCELERATOR", AUTOLOAD, None}
    for backend in backends:
        distributions += [backend.distribution] if backend.distribution else []
        variables |= {backend.visible_devices_variable, backend.card_variable, *backend.mode_variables}
    versions = {"accel": accel.__version__, "python": platform.python_version()}
    for name in distributions:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    shown = [name for name in os.environ if name in variables or re.match("ACCEL_(?!.*ANNOUNCED)|.*_VISIBLE_", name)]
    return {"versions": versions, "variables": {name: os.environ[name] for name in sorted(shown)}}


def update_software(report: dict[str, Any], from_child: dict[str, Any]) -> None:
    """Add what a child learnt from plugins, which the parent does not load since they may import torch."""
    report["versions"].update(from_child["versions"])
    report["variables"].update({name: os.environ[name] for name in from_child["variables"] if name in os.environ})


def device() -> dict[str, Any]:
    """This process's device. Takes it."""
    import torch

    name, backend = str(accel.get_device()), accel.get_backend()
    holding = {limit: declaration for limit in Limit if (declaration := backend.find_limit(limit))}
    return {
        "name": name,
        "backend": backend.name,
        "hardware": accel.hardware_name(),
        "release": backend.installed_release(),
        "simulated": backend.simulated,
        "count": accel.device_count(),
        "memory": accel.memory_stats()["total"],
        "collectives": backend.collectives,
        "dtypes": [dtype for dtype in _DTYPES if accel.supports(getattr(torch, dtype))],
        "preferred_dtype": str(accel.preferred_dtype()).removeprefix("torch."),
        "limits": {limit.id: type(declaration).__name__.lower() for limit, declaration in holding.items()},
    }


def labelled(label: str, text: str) -> str:
    """One entry of a report, wrapped beside its label."""
    indents: dict[str, Any] = {"initial_indent": f"{label:<10} ", "subsequent_indent": " " * 11}
    return textwrap.fill(text, 120, break_on_hyphens=False, break_long_words=False, **indents)


def software_lines(report: dict[str, Any]) -> list[str]:
    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    variables = " ".join(f"{name}={value}" for name, value in report["variables"].items())
    return [f"{label:<10} {text}" for label, text in (("Versions", versions), ("Variables", variables)) if text]


def device_line(label: str, device: dict[str, Any]) -> str:
    simulated = " (simulated)" if device["simulated"] else ""
    return (
        f"Device     {label}: {device['hardware']}{simulated}, {device['memory'] / 2**30:.1f} GiB, "
        f"{device['count']} visible, collectives over {device['collectives']}"
    )
