"""Where the job's store listens, and which process hosts it."""

import os
import socket
import zlib
from typing import NamedTuple

from accel.errors import ArgumentError, DistributedError
from accel.launch import slurm
from accel.launch.placement import SCHEDULERS, Placement
from accel.launch.ranks import LOOPBACK

_MPI_LAUNCHERS = set(SCHEDULERS) - {"Slurm"}
_DEFAULT_PORT = 29500  # torchrun's.
_DERIVED_PORTS = range(15000, 30000)  # Below the ports that Linux hands to outgoing connections.
_REMEDY = (
    "Set MASTER_ADDR, in every process, to the address of rank 0's node (with Open MPI: mpirun -x MASTER_ADDR=...)."
)


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


class StoreLocation(NamedTuple):
    candidates: list[Address]  # The store is at one of these. For the host there is exactly one.
    is_host: bool
    hosted_by_node: bool = False  # The host is a given node's first task, which need not be rank 0.


def store_location(place: Placement, placeholder_port: str | None) -> StoreLocation:
    """``placeholder_port`` is what a vendor's import writes to an unset MASTER_PORT."""
    job_port, step_port = _ports(place, placeholder_port)
    host = _given_host(place)
    if host is None and place.local_world_size == place.world_size:
        return StoreLocation([Address("127.0.0.1", step_port)], place.rank == 0)
    if place.launcher == "Slurm" and (nodes := slurm.step_nodes() or slurm.job_nodes()):
        host = host or nodes[0]
        # Heterogeneous steps and `srun -m arbitrary` put rank 0 anywhere, and no variable says where.
        if host in nodes and slurm.this_node() in nodes:
            is_host = slurm.this_node() == host and place.local_rank == 0
            return StoreLocation([Address(host, step_port)], is_host, hosted_by_node=True)
    if host is None:
        return _location_under_mpirun(place, job_port, step_port)
    node = _known_node(place)
    hosts_store = place.rank == 0 and place.launcher != "torchrun"  # Under torchrun an agent does.
    if hosts_store and node not in (None, host) and host in slurm.job_nodes():
        raise DistributedError(
            f"This process is rank 0 and runs on {node}, but MASTER_ADDR={host} is another node. "
            f"{_REMEDY} If a batch script exports RANK, remove that line: it gives every task the same rank."
        )
    mpirun_spans_nodes = place.launcher in _MPI_LAUNCHERS and place.local_world_size != place.world_size
    return StoreLocation([Address(host, job_port if mpirun_spans_nodes else step_port)], place.rank == 0)


def run_name(place: Placement) -> str | None:
    """The launcher's name for this run, which all its ranks share."""
    return os.environ.get("PMIX_NAMESPACE") if place.launcher == "Open MPI" else None


def _given_host(place: Placement) -> str | None:
    """MASTER_ADDR, unless the other nodes of a scheduler's job could not reach it."""
    host = os.environ.get("MASTER_ADDR") or None
    if place.launcher not in SCHEDULERS or place.local_world_size == place.world_size:
        return host
    # https://github.com/HabanaAI/gaudi-pytorch-bridge/blob/v1.19.0/python_packages/habana_frameworks/torch/distributed/hccl/__init__.py#L78
    if host == "localhost":  # Gaudi's bridge writes this on import when the variable is unset.
        return None
    nodes_are_machines = place.launcher == "Slurm" and slurm.this_node() == _short_host_name()
    return None if host in LOOPBACK and nodes_are_machines else host


def _location_under_mpirun(place: Placement, job_port: int, step_port: int) -> StoreLocation:
    """Inside a Slurm job, mpirun uses a step to start its daemons, and the ranks inherit that step's variables.

    Open MPI leaves its own node out of the step. So rank 0 is on the job's first node or, if mpirun was given only
    some of the nodes, on the step's. A rank in the step cannot tell which, and tries both.
    """
    in_job = [Address(node, job_port) for node in slurm.job_nodes()[:1]]
    in_step = [Address(node, step_port) for node in slurm.step_nodes()[:1]]
    if place.launcher not in SCHEDULERS or not (in_job or in_step):
        raise DistributedError(
            f"The job has {place.world_size} processes that may span nodes, but MASTER_ADDR is "
            f"{os.environ.get('MASTER_ADDR') or 'unset'}. {_REMEDY}"
        )
    if in_job and not set(slurm.step_nodes()) <= set(slurm.job_nodes()):
        in_step = []  # MPICH passes on the step variables that this job inherited from the one that submitted it.
    if in_step and job_port == step_port and run_name(place) is None:
        in_job = []  # Nothing would tell this run's store from another's on the job's first node.
    candidates = list(dict.fromkeys(in_step + in_job))
    if place.rank != 0:
        return StoreLocation(candidates, is_host=False)
    node = _known_node(place)
    if node is None and os.environ.get("SLURM_NODEID", "0") == "0":
        node = candidates[0].host
    for address in candidates:
        if address.host == node:
            return StoreLocation([address], is_host=True)
    raise DistributedError(
        f"Rank 0 runs on {node or 'another node'}, but the other ranks will look for it on {candidates[0].host}. "
        f"{_REMEDY}"
    )


def _known_node(place: Placement) -> str | None:
    """Slurm's name for this node, where that is certain."""
    if _short_host_name() in slurm.job_nodes():
        return _short_host_name()
    # MPICH, for one, copies SLURMD_NODENAME from mpirun's node to all the others.
    is_reliable = place.launcher in ("environment", "Open MPI") and slurm.this_node() in slurm.job_nodes()
    return slurm.this_node() if is_reliable else None


def _short_host_name() -> str:
    return socket.gethostname().partition(".")[0]


def _ports(place: Placement, placeholder: str | None) -> tuple[int, int]:
    """The port that all the job's processes agree on, and the one that those of this step agree on.

    Unless MASTER_PORT is set, both are unlikely to be in use by another run on the same node.
    """
    job, step = slurm.job_id(), slurm.step_id()
    given = os.environ.get("MASTER_PORT")
    if given == placeholder and place.launcher in SCHEDULERS and job is not None:
        given = None
    if given:
        if not (given.isascii() and given.isdigit()) or not 0 < int(given) <= 65535:
            raise ArgumentError(f"MASTER_PORT={given!r} must be a port number from 1 to 65535. Correct or unset it.")
        return int(given), int(given)
    # Between nodes outside Slurm, a firewall may leave only the usual port open.
    run = run_name(place)
    if run and (job is not None or place.local_world_size == place.world_size):
        port = _derived_port(zlib.crc32(run.encode()))
        return port, port
    if job is None:
        return _DEFAULT_PORT, _DEFAULT_PORT
    job_port = _derived_port(job * 31 - 1)
    return job_port, job_port if step is None else _derived_port(job * 31 + step)


def _derived_port(number: int) -> int:
    return _DERIVED_PORTS[number % len(_DERIVED_PORTS)]
