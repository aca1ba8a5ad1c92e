"""Where a marked test runs: a backend, a number of ranks, and the environment that gives them."""

from __future__ import annotations

import dataclasses
import functools
import os
import sys
from collections.abc import Callable

import accel
from accel import children
from accel_sim.config import why_cannot_simulate

_COUNT_SECONDS = 300
# An outer job's or backend's settings must not leak into the children.
_OUTER = (
    "ACCEL_BACKEND",
    "ACCEL_SIMULATE_ANNOUNCED",
    "PT_HPU_LAZY_MODE",
    "HLS_MODULE_ID",
    "DS_ACCELERATOR",
    "RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "LOCAL_SIZE",
    "CROSS_RANK",
    "MASTER_",
    "TORCHELASTIC_",
    "SLURM_",
    "OMPI_COMM_",
    "PMI_",
    "PMIX_",
    "PALS_",
    "PYTEST_XDIST_",
    "PYTEST_ADDOPTS",
)
_CHIPS = {"hpu": ("hpu", "gaudi1", "gaudi2", "gaudi3"), "npu": ("npu", "ascend910a", "ascend910b")}
_LAZY = "-lazy"


@dataclasses.dataclass(frozen=True, order=True)
class Target:
    backend: str
    ranks: int
    variables: tuple[tuple[str, str], ...] = ()
    strict: bool = False
    hardware: bool = False

    @property
    def _chip(self) -> str:
        return self.backend.removesuffix(_LAZY)

    @property
    def _backend_name(self) -> str:
        return next((name for name, chips in _CHIPS.items() if self._chip in chips), self.backend)

    @property
    def _simulated(self) -> bool:
        return self._backend_name in _CHIPS and not self.hardware

    def why_not_here(self) -> str | None:
        """Why the test must be skipped, if this machine cannot provide the cards that it asks for."""
        if self.backend == "cpu":
            return None
        if self._simulated:
            return why_cannot_simulate(self._chip)
        if (count := _count_cards(self._backend_name)) >= self.ranks:
            return None
        return f"needs {self.ranks} {self.backend} device(s), and this machine has {count}"

    def environment(self, rank: int, port: int) -> dict[str, str]:
        variables = {name: value for name, value in os.environ.items() if not name.startswith(_OUTER)}
        variables.update(ACCEL_BACKEND=self._backend_name, ACCEL_SIMULATE=self._chip if self._simulated else "")
        if self._chip in _CHIPS["hpu"]:
            variables["PT_HPU_LAZY_MODE"] = str(int(self.backend.endswith(_LAZY)))
        if self.strict:
            variables["ACCEL_SIMULATE_STRICT"] = "1"
        if self.ranks > 1:
            variables.setdefault("OMP_NUM_THREADS", "1")
            variables.update(dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)))
            variables.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(self.ranks)))
            variables.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        variables["GLOO_SOCKET_IFNAME"] = "lo0" if os.uname().sysname == "Darwin" else "lo"
        return {**variables, **dict(self.variables)}


@functools.cache
def _count_cards(backend: str) -> int:
    environment = Target(backend, 1, hardware=True).environment(0, 0)
    try:
        with children.start(f"{__name__}:_count_in_child", environment=environment) as child:
            return int(child.receive(_COUNT_SECONDS))
    except children.ChildLostError:  # A mistyped name, say, should fail in the test's own process, not be skipped.
        return sys.maxsize


def _count_in_child(send: Callable[[int], None]) -> None:
    try:
        send(accel.device_count())
    except accel.DeviceError:
        send(0)
