"""Compiling the native part, once per user, torch build and source."""

from __future__ import annotations

import fcntl
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import torch

from accel_sim.core.config import Refusal
from accel_sim.core.vendor import Vendor

_SOURCES = Path(__file__).parent / "native"
_OLDEST, _NEWEST_TRIED = (2, 6), (2, 14)
_CANDIDATE = "ACCEL_SIMULATE_CANDIDATE"  # The library that a trial process should load.
_TRIAL = """
import copy, torch
device = torch.accelerator.current_accelerator()
layer = copy.deepcopy(torch.nn.Linear(2, 2).to(device))
layer(torch.rand(2, device=device)).sum().backward()
assert layer.bias.grad.tolist() == [1, 1]
"""


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("ACCEL_CACHE_DIR") or Path(home) / "accel")


def _torch_version() -> tuple[int, ...]:
    return tuple(int(part) for part in torch.__version__.split(".")[:2])


def native_library(vendor: Vendor) -> Path:
    if candidate := os.environ.get(_CANDIDATE):
        return Path(candidate)
    if not _OLDEST <= _torch_version() < (3, 0):
        raise Refusal(f"torch {torch.__version__} is not supported. Install a release from 2.6 to 2.14.")
    identity = f"{torch.__version__} {torch.version.git_version} {os.uname().machine} {_flags()}".encode()
    digest = hashlib.sha256(b"".join([identity, *(path.read_bytes() for path in sorted(_SOURCES.iterdir()))]))
    library = cache_folder() / f"simulator-{digest.hexdigest()[:16]}.so"
    if library.exists():
        return library
    try:
        library.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(library.with_suffix(".lock"), "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # The kernel releases it if the builder is killed.
            if not library.exists():
                _build(library, vendor)
    except OSError as error:
        raise Refusal(
            f"cannot write to {library.parent} ({error}). Set ACCEL_CACHE_DIR to a folder of yours."
        ) from None
    return library


def _flags() -> list[str]:
    standard = "c++20" if _torch_version() >= (2, 12) else "c++17"
    abi = int(torch.compiled_with_cxx11_abi())
    return [f"-std={standard}", "-O1", "-shared", "-fPIC", "-w", f"-D_GLIBCXX_USE_CXX11_ABI={abi}"]


def _compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    missing = f"CXX={chosen[0]} was not found" if chosen else "there is none on the PATH"
    raise Refusal(f"a C++ compiler is needed once, but {missing}. Install g++ or clang, or set CXX.")


def _build(library: Path, vendor: Vendor) -> None:
    root, unfinished = Path(torch.__file__).parent, library.with_suffix(f".{os.getpid()}.tmp")
    # conda-forge's torch keeps its headers with the environment's.
    headers = root / "include" if (root / "include/ATen").is_dir() else Path(sys.base_prefix) / "include"
    includes = [f"-I{headers}", f"-I{headers / 'torch/csrc/api/include'}"]
    links = [f"-L{root / 'lib'}", "-lc10", "-ltorch_cpu"]
    command = [*_compiler(), *_flags(), *includes, str(_SOURCES / "simulator.cpp"), *links, "-o", str(unfinished)]
    print("accel simulator: compiling its native part, once.", file=sys.stderr, flush=True)
    try:
        _run(command, dict(os.environ), f"its native part does not compile against torch {torch.__version__}")
        if _torch_version() > _NEWEST_TRIED:  # Should it crash, let that happen in another process.
            environment = _trial_environment(unfinished, vendor)
            _run([sys.executable, "-c", _TRIAL], environment, f"it does not work with torch {torch.__version__}")
        unfinished.replace(library)
    finally:
        unfinished.unlink(missing_ok=True)


def _trial_environment(candidate: Path, vendor: Vendor) -> dict[str, str]:
    """This process's chip, with one card and none of the job's limits on cards or memory."""
    dropped = ("ACCEL_SIMULATE_MEMORY", vendor.mask_variable, *vendor.process_variables)
    environment = {name: value for name, value in os.environ.items() if name not in dropped}
    environment.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", ACCEL_SIMULATE_DEVICES="1")
    return {**environment, _CANDIDATE: str(candidate), "TORCH_DEVICE_BACKEND_AUTOLOAD": "1"}


def _run(command: list[str], environment: dict[str, str], problem: str) -> None:
    result = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
    if result.returncode:
        errors = [line for line in result.stderr.splitlines() if "error" in line.lower()] or [result.stderr[-1000:]]
        advice = "Use torch 2.6 to 2.14, with g++ 12 or later."
        raise Refusal("\n".join([f"{problem} (exit status {result.returncode}). {advice}", *errors[:10]]))
