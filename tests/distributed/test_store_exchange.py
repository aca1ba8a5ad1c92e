"""What the users of the job's store promise: the missing are named, keys do not pile up, and the host waits."""

import pytest
import torch.distributed as dist
from torch import nn

import accel
from support import forked_jobs, free_port


def test_start_up_names_the_ranks_that_never_came():
    agent = dist.TCPStore("127.0.0.1", free_port(), is_master=True)
    job = f"TORCHELASTIC_RUN_ID=x TORCHELASTIC_USE_AGENT_STORE=True MASTER_ADDR=127.0.0.1 MASTER_PORT={agent.port}"
    ranks = [f"{job} WORLD_SIZE=3 RANK=0 LOCAL_RANK=0"]
    (output,) = forked_jobs("import accel; accel.init_distributed(timeout=1)", {"job": ranks})["job"]
    assert "ranks [1, 2] did not arrive" in output


def test_the_host_stays_until_a_slow_rank_has_read_the_first_writers_decision():
    code = """
        import os, time, torch.distributed as dist
        from accel.distributed.store import Exchange

        rank = int(os.environ["RANK"])
        store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]), 2, is_master=rank == 0)
        exchange = Exchange("test", [0, 1], store, rank)
        if rank == 0:
            exchange.decide("winner", "host")
        offers = exchange.gather({"rank": rank}, 60)
        time.sleep(rank)
        print(offers, exchange.decide("winner", "guest"))
        exchange.leave(60)
    """
    port = free_port()
    outputs = forked_jobs(code, {"job": [f"RANK={rank} MASTER_PORT={port}" for rank in range(2)]})["job"]
    assert outputs == ["[{'rank': 0}, {'rank': 1}] host"] * 2


@pytest.mark.accel("cpu", ranks=2)
def test_checked_calls_and_edits_leave_no_keys_behind(monkeypatch):
    monkeypatch.setenv("ACCEL_CHECK_COLLECTIVES", "1")
    layer, store, counts = nn.Linear(1, 1), dist.distributed_c10d._get_default_store(), []
    for _ in range(3):
        with accel.gathered(layer.weight, write=True):
            pass
        accel.barrier()
        counts.append(store.num_keys())
        dist.barrier()  # No rank starts the next round while another is counting.
    assert len(set(counts)) == 1
