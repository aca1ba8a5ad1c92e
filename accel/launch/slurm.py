"""Slurm's ways of writing down a job and its steps."""

import functools
import itertools
import os
import re
from pathlib import Path

from accel.errors import ArgumentError

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm's SLURM_MAX_NORMAL_STEP_ID. Batch scripts and salloc's shell come after it.


def job_id() -> int | None:
    job = os.environ.get("SLURM_JOB_ID", "")
    return int(job) if job.isdigit() else None


def step_id() -> int | None:
    """The number of the ``srun`` step that this process runs in, as a task or as the descendant of one."""
    step = os.environ.get("SLURM_STEP_ID") or os.environ.get("SLURM_STEPID") or ""
    is_step = step.isdigit() and int(step) < _FIRST_SPECIAL_STEP
    return int(step) if is_step and not _in_batch_script() else None


def _in_batch_script() -> bool:
    """Whether this process descends from a batch script rather than from a task.

    The variables cannot tell: a job that a task submitted, as when a run queues its successor, inherits that task's.
    """
    return _step_daemon_title() == f"slurmstepd: [{job_id()}.batch]"


@functools.cache
def _step_daemon_title() -> str | None:
    """The title of the nearest ancestor that is Slurm's step daemon. A container may hide it."""
    process = os.getppid()
    while process:
        try:
            title = Path(f"/proc/{process}/cmdline").read_text(errors="replace").partition("\0")[0].strip()
            status = Path(f"/proc/{process}/stat").read_text(errors="replace")
        except OSError:
            return None
        if title.startswith("slurmstepd:"):
            return title
        process = int(status.rpartition(")")[2].split()[1])  # After the name come the state and the parent.
    return None


def started_by_srun() -> bool:
    """Whether this process is a task of a step. A batch script has SLURM_PROCID and SLURM_NTASKS as well."""
    task = os.environ.get("SLURM_PROCID")
    if task != "0":  # Only task 0 can be mistaken for a batch script.
        return bool(task)
    if "SLURM_STEP_ID" not in os.environ and "SLURM_STEPID" not in os.environ:
        return "SLURM_STEP_NUM_TASKS" in os.environ
    return step_id() is not None and not _task_is_interactive_shell()


def _task_is_interactive_shell() -> bool:
    """After ``srun -n 8 --pty bash``, what is typed into the shell is one process."""
    if "SLURM_PTY_PORT" not in os.environ:
        return False
    try:
        with open(f"/proc/{os.environ.get('SLURM_TASK_PID')}/cmdline") as file:
            program, *arguments = file.read().rstrip("\0").split("\0")
    except OSError:
        return False
    return program.endswith("sh") and all(argument.startswith("-") for argument in arguments)


def tasks_on_this_node() -> int | None:
    # This list comes first, because in a heterogeneous step SLURM_NODEID does not index the counts below.
    tasks_here = os.environ.get("SLURM_GTIDS", "").split(",")
    if os.environ.get("SLURM_PROCID") in tasks_here:
        return len(tasks_here)
    variable = "SLURM_STEP_TASKS_PER_NODE" if "SLURM_STEP_TASKS_PER_NODE" in os.environ else "SLURM_TASKS_PER_NODE"
    layout = os.environ.get(variable)
    if not layout:
        return None
    counts: list[int] = []
    for entry in layout.split(","):
        match = re.fullmatch(r"(\d+)(?:\(x(\d+)\))?", entry)
        if not match:
            raise ArgumentError(f"{variable}={layout!r} is malformed: expected counts such as '4(x2),3'. Unset it.")
        counts += [int(match[1])] * int(match[2] or 1)
    node = os.environ.get("SLURM_NODEID", "")
    if node.isdigit() and int(node) < len(counts):
        return counts[int(node)]
    return counts[0] if len(set(counts)) == 1 else None


def this_node() -> str | None:
    """Slurm's name for this node, which need not be its host name."""
    return os.environ.get("SLURMD_NODENAME")


def job_nodes() -> list[str]:
    return _nodes("SLURM_JOB_NODELIST")


def step_nodes() -> list[str]:
    """Sorted by name, so the first node need not be that of task 0."""
    return [] if _in_batch_script() else _nodes("SLURM_STEP_NODELIST")


def _nodes(variable: str) -> list[str]:
    """Expand a list such as ``rack[2-3]n[07-09,12],login``."""
    nodes: list[str] = []
    for pattern in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", os.environ.get(variable, "")):
        parts = re.split(r"\[([^\]]*)\]", pattern)  # Plain text and the contents of brackets, in turn.
        choices = [_numbers(part, variable) if position % 2 else [part] for position, part in enumerate(parts)]
        nodes += map("".join, itertools.product(*choices))
    return nodes


def _numbers(ranges: str, variable: str) -> list[str]:
    numbers: list[str] = []
    for entry in ranges.split(","):
        match = re.fullmatch(r"(\d+)(?:-(\d+))?", entry)
        if not match:
            raise ArgumentError(
                f"{variable}={os.environ[variable]!r} is malformed: expected nodes such as 'n[01-04,07]'. Unset it."
            )
        first, last = match[1], match[2] or match[1]
        numbers += [str(number).zfill(len(first)) for number in range(int(first), int(last) + 1)]
    return numbers
