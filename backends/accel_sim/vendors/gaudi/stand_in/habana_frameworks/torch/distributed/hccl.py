"""Choosing a card from the launcher's variables."""

from __future__ import annotations

import os as _os

from accel_sim.vendors import gaudi as _gaudi
from accel_sim.vendors.gaudi.machine import machine as _machine

_VARIABLES = ("WORLD_SIZE", "RANK", "LOCAL_RANK")
_OPEN_MPI = ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK")


def initialize_distributed_hpu(
    world_size: int | None = None, rank: int | None = None, local_rank: int | None = None
) -> tuple[int, int, int]:
    variables = _os.environ
    if None not in (world_size, rank, local_rank):
        variables.update(zip(_VARIABLES, map(str, (world_size, rank, local_rank)), strict=True))
    elif not variables.keys() >= set(_VARIABLES):
        if variables.keys() >= set(_OPEN_MPI):
            variables.update(zip(_VARIABLES, [variables[name] for name in _OPEN_MPI], strict=True))
        variables.setdefault("MASTER_ADDR", "localhost")
        variables.setdefault("MASTER_PORT", "12345")
    size, number, local = (int(variables.get(name, unset)) for name, unset in zip(_VARIABLES, (1, -1, -1), strict=True))
    if size > 1 and local >= 0 and _gaudi.MODULE_ID not in variables:
        mask = variables.get(_gaudi.VISIBLE_MODULES)
        if mask is not None and local >= len(mask.split(",")):
            _machine.refuse("mask-too-short", f"{local} has no card in {_gaudi.VISIBLE_MODULES}={mask}")
        variables[_gaudi.MODULE_ID] = str(local) if mask is None else mask.split(",")[local]
    if number >= 0:
        variables["ID"] = str(number)
    return size, number, local
