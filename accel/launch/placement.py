"""What the launcher's environment variables say about this process's place in the job."""

import os
from collections.abc import Mapping
from typing import NamedTuple

from accel.errors import ArgumentError
from accel.launch import slurm


class Placement(NamedTuple):
    """A process's place in its job. None stands for a number that the launcher did not give."""

    launcher: str | None
    rank: int | None
    world_size: int | None
    local_rank: int | None
    local_world_size: int | None


class _Variables(NamedTuple):
    rank: tuple[str, ...]
    world_size: tuple[str, ...]
    local_rank: tuple[str, ...]
    local_world_size: tuple[str, ...]


ALONE = Placement(None, 0, 1, 0, 1)
SCHEDULERS = ("Open MPI", "PMI", "PALS", "PMIx", "Slurm")

# Innermost first: torchrun may run under mpirun, and mpirun inside a Slurm step.
_LAUNCHERS = {
    "environment": _Variables(("RANK",), ("WORLD_SIZE",), ("LOCAL_RANK",), ("LOCAL_WORLD_SIZE", "LOCAL_SIZE")),
    "Open MPI": _Variables(
        ("OMPI_COMM_WORLD_RANK",),
        ("OMPI_COMM_WORLD_SIZE",),
        ("OMPI_COMM_WORLD_LOCAL_RANK",),
        ("OMPI_COMM_WORLD_LOCAL_SIZE",),
    ),
    "PMI": _Variables(
        ("PMI_RANK", "MV2_COMM_WORLD_RANK", "PMI_ID"),  # MPICH's -pmi-port gives PMI_ID, and no size.
        ("PMI_SIZE", "MV2_COMM_WORLD_SIZE"),
        ("MPI_LOCALRANKID", "PMI_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_RANK"),
        ("MPI_LOCALNRANKS", "PMI_LOCAL_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE"),
    ),
    "PALS": _Variables(("PALS_RANKID",), (), ("PALS_LOCAL_RANKID",), ("PALS_LOCAL_SIZE",)),
    "PMIx": _Variables(("PMIX_RANK",), (), (), ()),
    "Slurm": _Variables(("SLURM_PROCID",), ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"), ("SLURM_LOCALID",), ()),
}
# Launchers that set RANK and its kind, and can be told by a variable of their own.
_MARKERS = {"TORCHELASTIC_RUN_ID": "torchrun", "CROSS_RANK": "DeepSpeed"}
_OF_A_JOB = (
    *("ACCEL_BACKEND", "DS_ACCELERATOR", "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "LOCAL_SIZE"),
    *("CROSS_RANK", "MASTER_", "TORCHELASTIC_", "SLURM_", "OMPI_COMM_", "PMI_", "PMIX_", "PALS_"),
)


def without_outer_job(variables: Mapping[str, str]) -> dict[str, str]:
    """For a process that starts a job of its own, with its own ranks and backend."""
    return {name: value for name, value in variables.items() if not name.startswith(_OF_A_JOB)}


def read_placement() -> Placement:
    """Read the environment afresh, since programs set these variables after importing accel.

    The launcher is "Slurm" only if the ranks are the tasks of a step.
    """
    placements = [_read(name) for name in _LAUNCHERS if _started_by(name)]
    if not placements:
        partial = _read("environment")
        is_alone = not partial.local_rank and partial.world_size in (None, 1)
        return ALONE if is_alone else partial
    place = placements[0]
    marker = next((name for variable, name in _MARKERS.items() if variable in os.environ), None)
    if marker and place.launcher == "environment":
        return _complete(place._replace(launcher=marker))
    for outer in placements[1:]:
        place = _merge(place, outer)
    if None in place:  # The user may supply what the launcher leaves out, as WORLD_SIZE and its kind.
        place = _fill(place, _read("environment"))
    return _complete(place)


def _merge(inner: Placement, outer: Placement) -> Placement:
    """Combine two launchers' numbers if they count the same processes. If not, the outer only started the inner."""
    if inner.rank != outer.rank:
        return inner
    sizes_agree = inner.world_size in (None, outer.world_size)
    if inner.launcher == "environment":  # If they agree, RANK and its kind were copied from the scheduler's variables.
        return _fill(outer, inner) if sizes_agree else inner
    if not sizes_agree and outer.world_size is not None:
        return inner
    if outer.launcher == "Slurm":
        # A launcher that numbers each node's ranks started them itself. The step's tasks are its daemons, whose
        # numbers may equal those of some ranks by chance.
        return _fill(outer, inner) if inner.local_rank is None else inner
    return _fill(inner, outer)


def _fill(place: Placement, source: Placement) -> Placement:
    """Take from ``source`` the numbers that ``place`` lacks."""
    return Placement._make(theirs if ours is None else ours for ours, theirs in zip(place, source, strict=True))


def _started_by(launcher: str) -> bool:
    if launcher == "Slurm":
        return slurm.started_by_srun()
    _, rank = _number(_LAUNCHERS[launcher].rank, 0)
    return rank is not None and not _written_by_srun(launcher)


def _written_by_srun(launcher: str) -> bool:
    """``srun --mpi=...`` only repeats Slurm's numbers, even in an interactive shell, which is no rank."""
    if launcher == "PMIx":  # Slurm names the namespace in src/plugins/mpi/pmix/pmixp_info.c.
        return os.environ.get("PMIX_NAMESPACE", "").startswith("slurm.pmix.")
    in_slurm_job = "PMI_JOBID" in os.environ and slurm.job_id() is not None
    return launcher == "PMI" and in_slurm_job and _read(launcher).local_rank is None


def _complete(place: Placement) -> Placement:
    """Fill in the sizes of a job that has only one process."""
    size_is_one = place.world_size == 1 or (place.world_size is None and place.local_world_size in (None, 1))
    if place.rank == 0 and size_is_one:
        return place._replace(world_size=1, local_rank=place.local_rank or 0, local_world_size=1)
    return place


def _number(variables: tuple[str, ...], minimum: int) -> tuple[str, int | None]:
    """The name and the value of the first variable that is set."""
    for variable in variables:
        text = os.environ.get(variable, "").strip()
        if not text or (text == "-1" and variable in ("RANK", "LOCAL_RANK")):  # -1 is a common "not distributed".
            continue
        if not (text.isascii() and text.isdigit()) or int(text) < minimum:
            raise ArgumentError(f"{variable}={text!r} must be an integer of at least {minimum}. Correct or unset it.")
        return variable, int(text)
    return "", None


def _read(launcher: str) -> Placement:
    variables = _LAUNCHERS[launcher]
    rank, world = _number(variables.rank, 0), _number(variables.world_size, 1)
    local, local_world = _number(variables.local_rank, 0), _number(variables.local_world_size, 1)
    if launcher == "Slurm":
        local_world = "the node's entry in SLURM_STEP_TASKS_PER_NODE", slurm.tasks_on_this_node()
    for (name, index), (limit_name, limit) in ((rank, world), (local, local_world)):
        if index is not None and limit is not None and index >= limit:
            raise ArgumentError(
                f"{name}={index} must be below {limit_name}={limit}. Correct or unset the one that is stale."
            )
    return Placement(launcher, rank[1], world[1], local[1], local_world[1])
