"""Starting, restarting and ending the default process group."""

import socket
from datetime import timedelta

import pytest
import torch.distributed as dist

from support import forked_jobs, free_port, python_ranks


def pmi_ranks(size, extra=""):
    common = f"PMI_SIZE={size} MASTER_ADDR=127.0.0.1 MASTER_PORT={free_port()} {extra}"
    return [f"{common} PMI_RANK={rank}" for rank in range(size)]


def test_a_rank_that_restarts_before_rank_0_has_destroyed_its_group_meets_it_again():
    code = """
        import os, time, accel, torch.distributed as dist
        if "BY_HAND" in os.environ:
            dist.init_process_group("gloo", "env://", rank=accel.rank(), world_size=2)
        accel.init_distributed(timeout=30)
        print(accel.local_rank(), accel.local_world_size(), accel.all_reduce(1))
        if accel.is_rank_0():
            time.sleep(1)  # Rank 1 reaches the old store meanwhile.
        dist.destroy_process_group()
        accel.init_distributed(timeout=30)
        print(accel.local_rank(), accel.local_world_size(), accel.all_reduce(1))
    """
    jobs = {"by accel": pmi_ranks(2), "by hand": pmi_ranks(2, "BY_HAND=1")}
    assert forked_jobs(code, jobs) == {name: ["0 2 2\n0 2 2", "1 2 2\n1 2 2"] for name in jobs}


def test_torchruns_workers_meet_again_whatever_the_earlier_ones_left_in_its_store():
    """Each node's agent counts restarts by itself, and does not count those that another node caused."""
    agent = dist.TCPStore("127.0.0.1", free_port(), is_master=True, timeout=timedelta(seconds=60))
    code = """
        import os, time, accel
        time.sleep(float(os.environ.get("DELAY", 0)))
        accel.init_distributed(timeout=float(os.environ.get("PATIENCE", 20)))
        print(accel.all_reduce(1))
    """
    common = f"TORCHELASTIC_RUN_ID=x TORCHELASTIC_USE_AGENT_STORE=True MASTER_ADDR=127.0.0.1 MASTER_PORT={agent.port}"

    def workers(size, *settings):
        return [f"{common} WORLD_SIZE={size} RANK={rank} LOCAL_RANK=0 {own}" for rank, own in enumerate(settings)]

    jobs = {
        "first": workers(2, "", ""),
        "one node failed": workers(2, "DELAY=0.3", "TORCHELASTIC_RESTART_COUNT=1"),
        "a node never came": workers(3, "PATIENCE=1", "PATIENCE=1"),
        "a node joined": workers(3, "DELAY=0.3", "", ""),
    }
    outputs = forked_jobs(code, jobs)
    assert all("DistributedError" in output for output in outputs.pop("a node never came"))
    assert outputs == {"first": ["2"] * 2, "one node failed": ["2"] * 2, "a node joined": ["3"] * 3}


def test_what_a_rank_reads_from_the_store_does_not_grow_with_the_job():
    code = """
        import accel, torch.distributed as dist
        sizes, get, multi_get = [], dist.Store.get, dist.Store.multi_get

        def counted(values):
            sizes.extend(map(len, values))
            return values

        dist.Store.get = lambda store, key: counted([get(store, key)])[0]
        dist.Store.multi_get = lambda store, keys: counted(multi_get(store, keys))
        accel.init_distributed(timeout=60)
        print(sum(sizes))
    """
    outputs = forked_jobs(code, {"small": pmi_ranks(2), "large": pmi_ranks(6)})
    small, large = ([int(output) for output in outputs[name]] for name in ("small", "large"))
    assert 0 < max(large[1:]) <= small[1]
    assert large[0] <= 3 * small[0]


def test_two_runs_of_open_mpi_on_one_machine_use_different_ports():
    code = """
        import os, accel
        accel.init_distributed(timeout=20)
        print(accel.all_reduce(int(os.environ["VALUE"])))
    """
    first_run = free_port()  # Any number that no simultaneous test has.
    ranks = [
        f"OMPI_COMM_WORLD_RANK={rank} OMPI_COMM_WORLD_LOCAL_RANK={rank} OMPI_COMM_WORLD_SIZE=2 "
        f"OMPI_COMM_WORLD_LOCAL_SIZE=2 PMIX_NAMESPACE={first_run}{run} VALUE={value}"
        for run, value in enumerate((1, 10))
        for rank in range(2)
    ]
    assert forked_jobs(code, {"both": ranks})["both"] == ["2", "2", "20", "20"]


def test_ranks_of_different_runs_do_not_form_a_group():
    common = f"OMPI_COMM_WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT={free_port()}"
    ranks = [f"{common} OMPI_COMM_WORLD_RANK={rank} PMIX_NAMESPACE=run{rank}" for rank in range(2)]
    outputs = forked_jobs("import accel; accel.init_distributed(timeout=1.5)", {"job": ranks})["job"]
    assert all("could not meet the others" in output for output in outputs)


def test_a_port_in_use_is_reported_at_once():
    with socket.create_server(("127.0.0.1", 0)) as other:
        rank_0 = f"RANK=0 WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT={other.getsockname()[1]}"
        (output,) = forked_jobs("import accel; accel.init_distributed()", {"job": [rank_0]})["job"]
    assert "could not meet the others" in output
    assert "MASTER_PORT is free" in output


CUDA_OVER_GLOO = """
    import atexit, os, sys, torch, torch.distributed as dist
    torch.version.cuda = "13.0"
    torch.cuda.device_count = lambda: 2
    torch.cuda.set_device = lambda index: None
    import accel
    accel.get_backend().collectives = "cpu:gloo"  # Stands in for NCCL: accel does not know this spelling for gloo.
    atexit.register(lambda: (print("alive" if dist.is_initialized() else "destroyed", flush=True), os._exit(0)))
    accel.init_distributed(timeout=60)
    if "RANK_1_LEAVES" in os.environ:
        sys.exit(1) if accel.rank() == 1 else dist.barrier()
"""


@pytest.mark.parametrize(("setting", "expected"), [("", "destroyed\n"), ("RANK_1_LEAVES=1", "alive\n")])
def test_a_cuda_group_is_destroyed_at_exit_unless_that_would_wait_for_running_ranks(setting, expected):
    job = f"WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 CUDA_VISIBLE_DEVICES=0,1 {setting}"
    results = python_ranks(CUDA_OVER_GLOO, [f"{job} RANK={rank}" for rank in range(2)])
    assert [result.stdout for result in results] == [expected] * 2
