import shutil
import subprocess
import sys

import pytest

import accel
from support import free_port, python, python_ranks, run, torchrun

OMPI = "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=4"
SRUN = "SLURM_PROCID=5 SLURM_LOCALID=1 SLURM_NTASKS=8 SLURM_STEP_ID=0 SLURM_NODEID=2 SLURM_STEP_TASKS_PER_NODE=2(x2),4"
SBATCH = "SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=8 SLURM_TASKS_PER_NODE=4(x2) SLURM_NODEID=0"


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", (0, 1, 0, 1)),
        ("LOCAL_RANK=-1 RANK= MASTER_ADDR=localhost", (0, 1, 0, 1)),
        ("RANK=2 WORLD_SIZE=6 LOCAL_RANK=0 LOCAL_WORLD_SIZE=4", (2, 6, 0, 4)),
        ("RANK=4 WORLD_SIZE=6 LOCAL_RANK=2 LOCAL_SIZE=4", (4, 6, 2, 4)),
        ("RANK=1 WORLD_SIZE=2 MASTER_ADDR=127.0.0.1", (1, 2, 1, 2)),
        (OMPI, (5, 8, 1, 4)),
        (f"{OMPI} RANK=5 WORLD_SIZE=8 LOCAL_RANK=1", (5, 8, 1, 4)),
        (f"{OMPI} {SBATCH}", (5, 8, 1, 4)),
        ("PMI_RANK=5 PMI_SIZE=8 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=4", (5, 8, 1, 4)),
        (SRUN, (5, 8, 1, 4)),
        (f"{SRUN} PMI_RANK=5 PMI_SIZE=8", (5, 8, 1, 4)),
        (f"{SRUN} WORLD_SIZE=8", (5, 8, 1, 4)),
        (f"{SRUN} RANK=3 WORLD_SIZE=16 LOCAL_RANK=0 LOCAL_WORLD_SIZE=1", (3, 16, 0, 1)),
        (f"{SBATCH} SLURM_STEP_ID=1", (0, 8, 0, 4)),
        (SBATCH, (0, 1, 0, 1)),
        (f"{SBATCH} SLURM_STEP_ID=4294967290", (0, 1, 0, 1)),
        ("PMIX_RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2", (3, 4, 1, 2)),
        ("PALS_RANKID=3 PALS_LOCAL_RANKID=1 PALS_LOCAL_SIZE=2 PMIX_RANK=3 WORLD_SIZE=4", (3, 4, 1, 2)),
        ("PALS_RANKID=3 PALS_LOCAL_RANKID=1 PALS_LOCAL_SIZE=2 PMI_RANK=3 PMI_SIZE=4", (3, 4, 1, 2)),
        ("PMIX_RANK=0", (0, 1, 0, 1)),
        ("PMIX_RANK=0 RANK=0 WORLD_SIZE=2 MASTER_ADDR=localhost", (0, 2, 0, 2)),
        (f"{SRUN} PMIX_RANK=5", (5, 8, 1, 4)),
        (f"{SRUN} PMIX_RANK=0 PMIX_NAMESPACE=slurm.pmix.7.0", (5, 8, 1, 4)),  # Left by an outer `srun --pty`.
        (f"{SRUN} SLURM_JOB_ID=7 PMI_JOBID=7.0 PMI_RANK=0 PMI_SIZE=1", (5, 8, 1, 4)),
    ],
)
def test_launcher_variables(launched, variables, expected):
    launched(variables)
    assert (accel.rank(), accel.world_size(), accel.local_rank(), accel.local_world_size()) == expected
    assert (accel.is_rank_0(), accel.is_local_rank_0()) == (expected[0] == 0, expected[2] == 0)


def test_what_a_launcher_gave_is_usable_and_what_it_left_out_is_an_error(launched):
    launched("SLURM_PROCID=5 SLURM_LOCALID=1 SLURM_NTASKS=8")
    assert (accel.rank(), accel.local_rank(), accel.world_size()) == (5, 1, 8)
    launched("RANK=3 SLURM_PROCID=0")
    assert accel.rank() == 3
    with pytest.raises(accel.DistributedError, match="Set WORLD_SIZE"):
        accel.world_size()
    with pytest.raises(accel.DistributedError, match="Set LOCAL_RANK"):
        accel.is_local_rank_0()


@pytest.mark.parametrize(
    ("variables", "rank"),
    [
        ("PMIX_RANK=3", 3),
        ("PALS_RANKID=3", 3),
        ("PALS_RANKID=0 PALS_LOCAL_RANKID=0 PALS_LOCAL_SIZE=4", 0),
        (f"PMI_ID=3 PMI_PORT=127.0.0.1:1 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2 {SRUN}", 3),  # mpiexec -pmi-port
    ],
)
def test_a_launcher_that_gives_no_size_is_not_taken_for_a_single_process(launched, variables, rank):
    launched(variables)
    assert accel.rank() == rank
    for call in (accel.world_size, accel.init_distributed):
        with pytest.raises(accel.DistributedError, match="Set WORLD_SIZE"):
            call()


def test_an_interactive_shell_is_one_process_even_with_slurms_mpi_variables(launched):
    with subprocess.Popen(["sh", "-s"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as shell:
        shell.stdin.write(b"echo started\n")
        shell.stdin.flush()
        shell.stdout.readline()
        task = f"{SBATCH} SLURM_STEP_ID=0 SLURM_PTY_PORT=1 SLURM_TASK_PID={shell.pid}"
        for mpi in ("", "PMI_JOBID=7.0 PMI_RANK=0 PMI_SIZE=8", "PMIX_NAMESPACE=slurm.pmix.7.0 PMIX_RANK=0"):
            launched(f"{task} {mpi}")
            assert accel.world_size() == 1


@pytest.mark.parametrize(
    ("variables", "named"),
    [
        ("RANK=one", "RANK='one'"),
        ("RANK=0 WORLD_SIZE=0", "WORLD_SIZE='0'"),
        ("RANK=2 WORLD_SIZE=2", "RANK=2 must be below WORLD_SIZE=2"),
        ("RANK=0 WORLD_SIZE=2 LOCAL_RANK=-3", "LOCAL_RANK='-3'"),
        ("SLURM_PROCID=1 SLURM_NTASKS=2 SLURM_TASKS_PER_NODE=2x", "SLURM_TASKS_PER_NODE='2x'"),
    ],
)
def test_malformed_variable_is_named(launched, variables, named):
    launched(variables)
    with pytest.raises(ValueError, match=named):
        accel.rank()


def test_printing_on_two_nodes_of_two(launched, capsys):
    for rank in range(4):
        launched(f"RANK={rank} WORLD_SIZE=4 LOCAL_RANK={rank % 2}")
        accel.print0("job", rank)
        accel.print0("node", rank, per_node=True)
        accel.print_in_rank("hello", rank=3)
    assert capsys.readouterr().out.splitlines() == ["job 0", "node 0", "node 2", "[rank 3] hello"]
    with pytest.raises(ValueError, match="No process would print"):
        accel.print_in_rank("hello", rank=4)


REPORT = """
import os, accel
def place():
    return accel.rank(), accel.world_size(), accel.local_rank(), accel.local_world_size()
before = place()
accel.init_distributed(timeout=60)
accel.init_distributed()
assert place() == before and os.environ["RANK"] == str(before[0])
os.write(1, f"place {before} sum {accel.all_reduce(accel.rank() + 1)}\\n".encode())
"""


def _launchers():
    port = free_port()
    return {
        "torchrun": torchrun(2),
        "deepspeed": [
            *(sys.executable, "-m", "deepspeed.launcher.launch", "--master_addr=127.0.0.1", f"--master_port={port}"),
            "--world_info=eyJsb2NhbGhvc3QiOiBbMCwgMV19",  # {"localhost": [0, 1]}, as `deepspeed` encodes it.
        ],
        "accelerate": [
            *("accelerate", "launch", "--multi_gpu", "--num_processes=2"),
            *("--main_process_ip=127.0.0.1", f"--main_process_port={port}"),
        ],
        "mpirun.openmpi": ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "-n", 2, sys.executable],
        "mpirun.mpich": ["mpirun.mpich", "-hosts", "127.0.0.1", "-n", 2, sys.executable],
    }


@pytest.mark.parametrize("launcher", _launchers())
def test_real_launcher(launcher, tmp_path):
    if launcher.startswith("mpirun") and not shutil.which(launcher):
        pytest.skip(f"{launcher} is not installed")
    (tmp_path / "report.py").write_text(REPORT)
    output = run([*_launchers()[launcher], tmp_path / "report.py"], MASTER_PORT=free_port()).stdout
    assert "place (0, 2, 0, 2) sum 3" in output
    assert "place (1, 2, 1, 2) sum 3" in output


def test_a_group_started_by_hand_gives_the_ranks(tmp_path):
    code = f"""
        import os, accel, torch.distributed as dist
        dist.init_process_group("gloo", "file://{tmp_path}/store", rank=int(os.environ["ME"]), world_size=2)
        print(accel.rank(), accel.local_rank(), accel.all_reduce(1))
        dist.destroy_process_group()
    """
    assert [result.stdout for result in python_ranks(code, ["ME=0", "ME=1"])] == ["0 0 2\n", "1 1 2\n"]


def test_plain_python_in_a_slurm_allocation_waits_for_nobody():
    code = (
        "import accel, torch; accel.init_distributed(); print(torch.distributed.is_initialized(), accel.all_reduce(2))"
    )
    assert python(code, **dict(item.split("=") for item in SBATCH.split())).stdout == "False 2\n"


def test_a_job_that_cannot_meet_says_why(launched):
    launched(OMPI)
    with pytest.raises(accel.DistributedError, match="MASTER_ADDR is unset"):
        accel.init_distributed()
    with pytest.raises(accel.DistributedError, match="init_distributed"):
        accel.all_reduce(1.0)
    launched(f"RANK=0 WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT={free_port()}")
    with pytest.raises(accel.DistributedError, match="could not meet the others"):
        accel.init_distributed(timeout=1)
