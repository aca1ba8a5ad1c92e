"""Where a marked test runs: a backend, a number of ranks, and the environment that gives them."""

import dataclasses
import functools
import os
import sys
from collections.abc import Callable

import accel
from accel import children
from accel.launch.placement import without_outer_job
from accel_hooks.pytest_plugin import REAL_BACKENDS
from accel_sim.config import Setup, find_setup, process_variables, why_cannot_simulate

_COUNT_SECONDS = 300
_OUTER = ("PYTEST_XDIST_", "PYTEST_ADDOPTS")


@dataclasses.dataclass(frozen=True, order=True)
class Target:
    backend: str
    ranks: int
    variables: tuple[tuple[str, str], ...] = ()
    hardware: bool = False

    @property
    def _setup(self) -> Setup:
        """A name that the simulator does not know is a backend's."""
        return find_setup(self.backend) or Setup("", self.backend, {})

    @property
    def _simulated_chip(self) -> str:
        return "" if self.hardware or self.backend in REAL_BACKENDS else self._setup.chip

    def why_not_here(self) -> str | None:
        """Why the test must be skipped, if this machine cannot provide the cards that it asks for."""
        if self.backend == "cpu":
            return None
        if self._simulated_chip:
            return why_cannot_simulate(self._simulated_chip)
        if (count := _count_cards(self._setup.device_type)) >= self.ranks:
            return None
        return f"needs {self.ranks} {self.backend} device(s), and this machine has {count}"

    def environment(self, rank: int, port: int) -> dict[str, str]:
        outer = (*_OUTER, *process_variables())
        variables = {name: value for name, value in without_outer_job(os.environ).items() if not name.startswith(outer)}
        variables.update(ACCEL_BACKEND=self._setup.device_type, ACCEL_SIMULATE=self._simulated_chip)
        variables.update(self._setup.variables)
        if self._simulated_chip:  # The outer mask is about the machine's real cards.
            variables.pop(self._setup.mask_variable or "", None)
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
