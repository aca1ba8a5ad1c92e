"""Starting real processes for tests of what happens before, or without, the pytest marker's process group."""

import collections
import contextlib
import fcntl
import json
import os
import signal
import socket
import subprocess
import sys
import textwrap
from importlib import metadata
from pathlib import Path

from accel_sim.config import find_setup, real_stack, why_cannot_simulate

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "tests" / "fixtures"
CHILD_STARTUP = ROOT / "tests" / "child_startup"
RUN_FOLDER_VARIABLE = "TESTS_RUN_FOLDER"  # Names a folder that all the processes of one pytest run share.
# With a GPU's driver, the tests of CUDA run on the real cards. Elsewhere they run on a simulated one.
CUDA = "cuda" if os.path.exists("/dev/nvidiactl") and not metadata.version("torch").endswith("+cpu") else "h100"
BACKENDS = ("cpu", CUDA, "hpu", "npu")
SIMULATED = ("hpu", "hpu-lazy", "npu")
LAUNCHER_VARIABLES = (
    *("RANK", "LOCAL_", "WORLD_SIZE", "MASTER_", "TORCHELASTIC_"),
    *("SLURM", "OMPI_", "PMI_", "PMIX_", "PALS_", "MPI_", "MV2_"),
)
_port_holders = collections.deque()


def skip_unless_gpt2_takes_packed_rows():
    import pytest
    import transformers

    if tuple(map(int, transformers.__version__.split(".")[:2])) < (4, 52):
        pytest.skip("GPT-2 takes no 4-D mask before transformers 4.52")


def skip_unless_torch_can_simulate(chip):
    if reason := why_cannot_simulate(chip):
        import pytest

        pytest.skip(reason)


def cached_for_the_run(name, compute):
    """Text that whichever of this run's processes asks first computes for all."""
    with open(Path(os.environ[RUN_FOLDER_VARIABLE]) / f"{name}.txt", "a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if not file.seek(0, os.SEEK_END):
            file.write(compute())
        file.seek(0)
        return file.read()


def free_port():
    """A port that stays free during the seconds that a child takes to import torch and listen on it.

    The kernel gives nobody else a port that is still bound. With SO_REUSEADDR, a server that asks for it can have it.
    """
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    _port_holders.append(holder)
    if len(_port_holders) > 64:  # Its test is long over.
        _port_holders.popleft().close()
    return holder.getsockname()[1]


def add_child_startup(environment):
    """Last on the path, so that any other sitecustomize there wins."""
    folders = [folder for folder in environment.get("PYTHONPATH", "").split(os.pathsep) if folder]
    environment["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([*folders, str(CHILD_STARTUP)]))


def start(command, cwd=None, **variables):
    skip_unless_torch_can_simulate(variables.get("ACCEL_SIMULATE"))
    if stack := real_stack():  # Unlike a GPU, it cannot be hidden from the child.
        import pytest

        pytest.skip(f"{stack}, and this test starts a process that must find no card")
    outer = ("ACCEL_BACKEND", "ACCEL_SIMULATE", "DS_ACCELERATOR", *LAUNCHER_VARIABLES)
    environment = {name: value for name, value in os.environ.items() if not name.startswith(outer)}
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{environment['PATH']}"
    environment.update(GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    if (setup := find_setup(variables.get("ACCEL_SIMULATE") or "")) and setup.device_type == "cuda":
        del environment["CUDA_VISIBLE_DEVICES"]  # It would hide the simulated GPUs, and they hide the real ones.
    environment.update({name: str(value) for name, value in variables.items()})
    environment = {name: value for name, value in environment.items() if variables.get(name, "") is not None}
    add_child_startup(environment)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL}
    return subprocess.Popen(
        list(map(str, command)), cwd=cwd, env=environment, text=True, start_new_session=True, **pipes
    )


def finish(process, check=True, timeout=300):
    try:
        stdout, stderr = process.communicate(timeout=timeout)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    assert not check or process.returncode == 0, f"{stdout}\n{stderr}"
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def run(command, check=True, **variables):
    return finish(start(command, **variables), check)


def python(code, check=True, **variables):
    return run([sys.executable, "-c", textwrap.dedent(code)], check, **variables)


def parse_variables(line):
    return dict(item.split("=", 1) for item in line.split())


def python_ranks(code, environments, check=True):
    """One process per line of variables, such as "RANK=1 WORLD_SIZE=2"."""
    command, port = [sys.executable, "-c", textwrap.dedent(code)], free_port()
    processes = [start(command, **{"MASTER_PORT": port, **parse_variables(line)}) for line in environments]
    with contextlib.ExitStack() as stack:
        for process in processes:
            stack.callback(process.kill)
        return [finish(process, check, timeout=120) for process in processes]


def forked_jobs(code, jobs, **variables):
    """Run each job's ranks, one per line of variables, as forks of a process that has imported torch once.

    Returns, under each job's name, what each rank printed, followed by any exception. HOST names a rank's machine.
    """
    settings = {name: [parse_variables(line) for line in lines] for name, lines in jobs.items()}
    command = [sys.executable, ROOT / "tests" / "fork_ranks.py", textwrap.dedent(code), json.dumps(settings)]
    return json.loads(run(command, **variables).stdout)


def torchrun(ranks):
    place = ["--master-addr", "127.0.0.1", "--master-port", free_port(), "--nproc-per-node", ranks]
    return [sys.executable, "-m", "torch.distributed.run", *place]


def install(folder, name, files, entry_points=""):
    """Lay a distribution out in a folder for PYTHONPATH, as pip would."""
    metadata = {
        f"{name}-1.0.dist-info/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n",
        f"{name}-1.0.dist-info/entry_points.txt": entry_points,
    }
    for path, text in {**files, **metadata}.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(textwrap.dedent(text))
    return folder
