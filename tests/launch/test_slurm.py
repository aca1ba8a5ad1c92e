"""Jobs under Slurm, replayed from the variables that Slurm 22.05, Open MPI 4.1 and MPICH 4.0 gave their processes.

Nodes n1 to n3 are renamed 127.0.0.1 to 127.0.0.3. Every such address reaches any store here, so the tests also check
that MASTER_ADDR ends up naming rank 0's node.
"""

import os
import re
import sys

import pytest

import accel
from support import forked_jobs, parse_variables, run

JOB = os.getpid()  # Ports derive from it, so simultaneous test runs keep apart.
REPORT = """
    import os, accel, torch.distributed as dist
    for _ in range(2):
        accel.init_distributed(timeout=20)
        report = accel.rank(), accel.local_rank(), accel.local_world_size(), accel.all_reduce(1)
        dist.destroy_process_group()
    print(*report, os.environ["MASTER_ADDR"] if accel.is_rank_0() else "")
"""


def on_loopback(line):
    return re.sub(r"(?<![A-Za-z])n(?=[\d\[])", "127.0.0.", line)


def batch_script(nodes, tasks, per_node):
    return (
        f"SLURM_JOB_ID={JOB} SLURM_JOB_NODELIST={nodes} SLURM_NTASKS={tasks} SLURM_TASKS_PER_NODE={per_node} "
        "SLURMD_NODENAME=n1 SLURM_GTIDS=0 SLURM_LOCALID=0 SLURM_NODEID=0 SLURM_PROCID=0 HOST=n1"
    )


def step(job_nodes, nodes, per_node, *tasks):
    """Each task is its node's name, SLURM_NODEID, SLURM_LOCALID and SLURM_GTIDS."""
    common = (
        f"SLURM_JOB_ID={JOB} SLURM_JOB_NODELIST={job_nodes} SLURM_STEP_ID=1 SLURM_STEP_NODELIST={nodes} "
        f"SLURM_NTASKS={len(tasks)} SLURM_STEP_NUM_TASKS={len(tasks)} "
        f"SLURM_STEP_TASKS_PER_NODE={per_node} SLURM_TASKS_PER_NODE={per_node}"
    )
    return [
        f"{common} SLURM_PROCID={number} SLURMD_NODENAME={name} HOST={name} "
        f"SLURM_NODEID={node} SLURM_LOCALID={local} SLURM_GTIDS={neighbours}"
        for number, (name, node, local, neighbours) in enumerate(map(str.split, tasks))
    ]


def open_mpi(*ranks):
    """Each rank is the variables that it inherits, its local rank and its local size."""
    return [
        f"{inherited} OMPI_COMM_WORLD_RANK={rank} OMPI_COMM_WORLD_SIZE={len(ranks)} PMIX_RANK={rank} "
        f"OMPI_COMM_WORLD_LOCAL_RANK={local} OMPI_COMM_WORLD_LOCAL_SIZE={size} PMIX_NAMESPACE={JOB}"
        for rank, (inherited, local, size) in enumerate(ranks)
    ]


def mpich(*ranks):
    return [
        f"{inherited} SLURMD_NODENAME=n1 PMI_RANK={rank} PMI_SIZE={len(ranks)} "
        f"MPI_LOCALRANKID={local} MPI_LOCALNRANKS={size}"
        for rank, (inherited, local, size) in enumerate(ranks)
    ]


BATCH = batch_script("n[1-2]", 3, "2,1")
(DAEMON_ON_N2,) = step("n[1-2]", "n2", "1", "n2 0 0 0")
DAEMONS = step("n[1-2]", "n[1-2]", "1(x2)", "n1 0 0 0", "n2 1 0 1")
DAEMONS_ELSEWHERE = step("n[1-3]", "n[2-3]", "1(x2)", "n2 0 0 0", "n3 1 0 1")
UNEVEN = step("n[1-2]", "n[1-2]", "2,1", "n1 0 0 0,1", "n1 0 1 0,1", "n2 1 0 2")
ARBITRARY = step("n[1-3]", "n[1,3]", "1,2", "n3 1 0 0,2", "n1 0 0 1", "n3 1 1 0,2")
HETEROGENEOUS = step("n[1-3]", "n[1-3]", "2,1(x2)", "n3 0 0 0", "n1 1 0 1,2", "n1 1 1 1,2", "n2 2 0 3")

# Each rank's expected rank, local rank, local world size and world size. Rank 0 adds MASTER_ADDR.
TWO_AND_ONE = ["0 0 2 3 n1", "1 1 2 3", "2 0 1 3"]
ON_N2_AND_N3 = ["0 0 1 2 n2", "1 0 1 2"]
AS_ARBITRARY = ["0 0 2 3 n3", "1 0 1 3", "2 1 2 3"]
LAYOUTS = {
    "srun on uneven nodes": (UNEVEN, TWO_AND_ONE),
    "srun -m arbitrary": (ARBITRARY, AS_ARBITRARY),
    "srun -m arbitrary with the first node as MASTER_ADDR": (
        [f"{task} MASTER_ADDR=n1" for task in ARBITRARY],
        AS_ARBITRARY,
    ),
    "srun -m arbitrary --mpi=pmi2": (
        [f"{task} PMI_JOBID={JOB}.1 PMI_RANK={rank} PMI_SIZE=3" for rank, task in enumerate(ARBITRARY)],
        AS_ARBITRARY,
    ),
    "heterogeneous job": (HETEROGENEOUS, ["0 0 1 4 n3", "1 0 2 4", "2 1 2 4", "3 0 1 4"]),
    "Open MPI in sbatch": (open_mpi((BATCH, 0, 2), (BATCH, 1, 2), (DAEMON_ON_N2, 0, 1)), TWO_AND_ONE),
    "Open MPI on some of the nodes": (open_mpi(*((daemon, 0, 1) for daemon in DAEMONS_ELSEWHERE)), ON_N2_AND_N3),
    "MPICH in sbatch": (mpich((DAEMONS[0], 0, 2), (DAEMONS[0], 1, 2), (DAEMONS[1], 0, 1)), TWO_AND_ONE),
    "MPICH on some of the nodes": (mpich(*((daemon, 0, 1) for daemon in DAEMONS_ELSEWHERE)), ON_N2_AND_N3),
    "MPICH in a job that a task on n3 submitted": (
        mpich(*((f"{daemon} SLURM_STEP_NODELIST=n3", 0, 1) for daemon in DAEMONS)),
        ["0 0 1 2 n1", "1 0 1 2"],
    ),
    # Not recorded: a PMI launcher that, like Open MPI, leaves its own node out of the step.
    "PMI outside the step": (mpich((BATCH, 0, 2), (BATCH, 1, 2), (DAEMON_ON_N2, 0, 1)), TWO_AND_ONE),
}


@pytest.fixture(scope="module")
def reports():
    return forked_jobs(REPORT, {name: list(map(on_loopback, ranks)) for name, (ranks, _) in LAYOUTS.items()})


@pytest.mark.parametrize("layout", LAYOUTS)
def test_ranks_meet(reports, layout):
    assert reports[layout] == list(map(on_loopback, LAYOUTS[layout][1]))


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        # mpirun --rankfile, with rank 0 on the last node.
        (open_mpi((DAEMONS_ELSEWHERE[1], 0, 1), (BATCH, 0, 1))[0], "Rank 0 runs on n3, but the other ranks will look"),
        # `export RANK=$SLURM_PROCID` in the batch script.
        (f"{DAEMONS[1]} RANK=0 WORLD_SIZE=2 MASTER_ADDR=n1", "rank 0 and runs on n2, but MASTER_ADDR=n1 is another"),
    ],
    ids=["rankfile", "RANK exported once"],
)
def test_a_rank_0_that_nobody_would_find_fails_at_once(launched, variables, message):
    launched(on_loopback(variables))
    with pytest.raises(accel.DistributedError, match=on_loopback(message)):
        accel.init_distributed(timeout=1)


def test_every_form_of_node_list_is_understood(launched):
    task = (
        f"{DAEMONS[0]} RANK=0 WORLD_SIZE=4 SLURMD_NODENAME=127.0.0.9 SLURM_JOB_NODELIST=127.0.[0-1].[7-9,12],127.0.0.20"
    )
    for node in ("127.0.0.7", "127.0.1.8", "127.0.1.12", "127.0.0.20"):
        launched(f"{task} MASTER_ADDR={node}")
        with pytest.raises(accel.DistributedError, match="is another node"):
            accel.init_distributed(timeout=1)
    launched(f"{task} MASTER_ADDR=127.0.0.1 SLURM_JOB_NODELIST=n[1-]")
    with pytest.raises(accel.ArgumentError, match=r"SLURM_JOB_NODELIST='n\[1-\]' is malformed"):
        accel.init_distributed(timeout=1)


def test_processes_spawned_by_one_task_do_not_share_its_local_rank(tmp_path):
    code = f"""
        import os, accel, torch.distributed as dist
        dist.init_process_group("gloo", "file://{tmp_path}/store", rank=int(os.environ["CHILD"]), world_size=2)
        print(accel.local_rank(), accel.local_world_size())
    """
    children = [on_loopback(f"{DAEMON_ON_N2} CHILD={child}") for child in range(2)]
    assert forked_jobs(code, {"job": children})["job"] == ["0 2", "1 2"]


@pytest.mark.parametrize(("daemon", "world_size"), [(f"{JOB}.batch", 1), (f"{JOB}.1", 2)], ids=["script", "task"])
def test_a_batch_script_submitted_by_a_task_is_not_a_task(daemon, world_size):
    """It inherits every variable of the old step, so only the title of Slurm's daemon above it tells."""
    script = f"{sys.executable} -c 'import accel; print(accel.world_size())'; true"
    command = ["bash", "-c", 'exec -a "$0" bash -c "$1"', f"slurmstepd: [{daemon}]", script]
    assert run(command, **parse_variables(on_loopback(DAEMONS[0]))).stdout == f"{world_size}\n"
