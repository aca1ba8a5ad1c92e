"""Say which backend accel would use on this machine, and what stands in the way of the others.

torch is imported only in a child process, so the report survives a torch that fails, crashes or hangs.
"""

from __future__ import annotations

import argparse
import json
import os
import platform
import subprocess
import sys
import textwrap
from typing import Any

import accel
from accel.errors import AccelError, ArgumentError
from accel.launch.placement import read_placement
from accel_hooks.flags import read_flag

MARKER = "\naccel-doctor:"
_AUTOLOAD = "TORCH_DEVICE_BACKEND_AUTOLOAD"
_DISTRIBUTIONS = ("torch", "numpy", "torch-npu", "habana-torch-plugin", "deepspeed", "transformers", "accelerate")
_FLAGS = ("ACCEL_RUN", "ACCEL_CHECK_COLLECTIVES", "ACCEL_SIMULATE_STRICT")
_PREFIXES = ("ACCEL_", "DS_ACCELERATOR", "PT_HPU_LAZY_MODE", "ASCEND_HOME_PATH", "HLS_MODULE_ID", _AUTOLOAD)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--timeout", type=float, default=180, help="seconds to wait for torch and the device")


def run(options: argparse.Namespace) -> int:
    report = diagnose(options.timeout)
    print(json.dumps(report, indent=2) if options.json else _render(report))
    return 1 if report["problems"] else 0


def diagnose(timeout: float) -> dict[str, Any]:
    report: dict[str, Any] = {
        "versions": _versions(),
        "variables": {
            name: value
            for name, value in sorted(os.environ.items())
            if name.startswith(_PREFIXES) or name.endswith(("_VISIBLE_DEVICES", "_VISIBLE_MODULES"))
        },
        "launcher": None,
        "backend": None,
        "backends": {},
        "device": None,
        "problems": [],
    }
    try:
        report["launcher"] = read_placement()._asdict()
    except AccelError as error:
        report["problems"].append({"problem": "The launcher's variables are unusable.", "remedy": str(error)})
    switched_off = {}
    for name in _FLAGS:
        try:
            read_flag(name, ArgumentError)
        except ArgumentError as error:
            switched_off[name] = "0"
            report["problems"].append({"problem": str(error), "remedy": "Set it to 1, or unset it."})
    found, failure = _examine(timeout, switched_off)
    if failure and "backends" not in found:
        found, second_failure = _examine(timeout, {**switched_off, _AUTOLOAD: "0"})
        if second_failure and "backends" not in found:
            remedy = "Reinstall torch: the vendor's build on an accelerator host, otherwise `pip install torch`."
        else:
            remedy = (
                f"A package that torch loads by itself is at fault. Set {_AUTOLOAD}=0, which the rest of this "
                "report assumes, or repair or uninstall that package."
            )
        report["problems"].append({"problem": f"`import torch` fails: {failure}", "remedy": remedy})
    elif failure:
        remedy = "Check the driver with the vendor's tool (nvidia-smi, hl-smi or npu-smi), and that a card is free."
        report["problems"].append({"problem": f"Trying the device failed: {failure}", "remedy": remedy})
    report["problems"] += found.pop("problems", [])
    return {**report, **found}


def _versions() -> dict[str, str]:
    from importlib import metadata

    versions = {"accel": accel.__version__, "python": platform.python_version()}
    for name in _DISTRIBUTIONS:
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return versions


def _examine(timeout: float, variables: dict[str, str]) -> tuple[dict[str, Any], str | None]:
    """The child's last word, and why it stopped early if it did."""
    command = [sys.executable, "-m", "accel.cli.examine"]
    try:
        child = subprocess.run(command, env={**os.environ, **variables}, capture_output=True, timeout=timeout)
        output, failure = child.stdout, f"the process died with status {child.returncode}" if child.returncode else None
    except subprocess.TimeoutExpired as expired:
        output, failure = expired.stdout or b"", f"no answer within {timeout:g} s"
    _, spoke, last = output.decode(errors="replace").rpartition(MARKER)
    found = json.loads(last.splitlines()[0]) if spoke else {}
    return found, found.pop("failure", failure)


def _render(report: dict[str, Any]) -> str:
    lines = ["Versions   " + ", ".join(f"{name} {version}" for name, version in report["versions"].items())]
    if place := report["launcher"]:
        numbers = "rank {rank} of {world_size}, local rank {local_rank} of {local_world_size}".format(**place)
        lines.append(f"Launcher   {place['launcher'] or 'none'}: {numbers.replace('None', '?')}")
    if report["variables"]:
        lines.append("Variables  " + " ".join(f"{name}={value}" for name, value in report["variables"].items()))
    lines.append("Backends")
    for name, verdict in report["backends"].items():
        word = "chosen" if name == report["backend"] else "usable" if verdict["usable"] else "no"
        lines.append(f"  {name:<5} {word:<7} {verdict['reason']}")
    if device := report["device"]:
        lines += [
            f"Device     {device['name']}: {device['hardware']}{' (simulated)' if device['simulated'] else ''}, "
            f"{device['memory'] / 2**30:.1f} GiB, {device['count']} visible, collectives over {device['collectives']}",
            f"Dtypes     {', '.join(device['dtypes'])} (preferred: {device['preferred_dtype']})",
        ]
    for item in report["problems"]:
        lines.append("")
        for label, text in (("Problem    ", item["problem"]), ("Remedy     ", item["remedy"])):
            lines.append(textwrap.fill(text, 120, initial_indent=label, subsequent_indent=" " * len(label)))
    return "\n".join(lines if report["problems"] else [*lines, "No problems found."])
