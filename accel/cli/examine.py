"""The part of ``accel doctor`` that imports torch. It reports after each stage, in case the next one kills it."""

from __future__ import annotations

import json
import warnings
from typing import Any

import accel
from accel.cli.doctor import MARKER
from accel.device.detection import candidates

_DTYPES = ("float32", "bfloat16", "float16", "float64", "int64", "complex64", "float8_e4m3fn")


def _say(found: dict[str, Any]) -> None:
    print(MARKER + json.dumps(found), flush=True)


def _try_device() -> dict[str, Any]:
    import torch

    device, backend = accel.get_device(), accel.get_backend()
    total = torch.arange(4.0).to(device).sum().item()
    if total != 6:
        raise RuntimeError(f"0 + 1 + 2 + 3 gave {total} on {device}")
    return {
        "name": str(device),
        "hardware": accel.hardware_name(),
        "count": accel.device_count(),
        "memory": accel.memory_stats()["total"],
        "collectives": backend.collectives,
        "simulated": backend.simulated,
        "dtypes": [name for name in _DTYPES if accel.supports(getattr(torch, name))],
        "preferred_dtype": str(accel.preferred_dtype()).removeprefix("torch."),
    }


def main() -> None:
    warnings.simplefilter("ignore", accel.AccelWarning)
    try:
        import torch  # noqa: F401
    except (Exception, SystemExit) as error:
        cause = error.__cause__ or error
        _say({"failure": f"{type(cause).__name__}: {cause}"})
        return
    found: dict[str, Any] = {"backends": {}, "problems": []}
    for backend in candidates():
        verdict = backend.probe(requested=False)
        found["backends"][backend.name] = verdict._asdict()
        if verdict.remedy:
            found["problems"].append({"problem": f"{backend.name}: {verdict.reason}", "remedy": verdict.remedy})
    _say(found)
    try:
        found["backend"] = accel.get_backend().name
        _say(found)
        found["device"] = _try_device()
    except accel.AccelError as error:
        found["problems"].append({"problem": "accel.get_device() fails.", "remedy": str(error)})
    except Exception as error:
        found["failure"] = f"{type(error).__name__}: {error}"
    _say(found)


if __name__ == "__main__":
    main()
