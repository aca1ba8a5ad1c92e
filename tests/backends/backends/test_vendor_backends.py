"""accel's hpu and npu backends over the simulator, in the situations that people have reported."""

import pytest

from support import forked_jobs, free_port, python, python_ranks

SHIM = """
import os, torch
def forbidden(*arguments, **options):
    raise AssertionError("torch.cuda was used")
torch.cuda.is_available = lambda: True
for name in ("device_count", "set_device", "get_rng_state", "set_rng_state", "current_device", "synchronize"):
    setattr(torch.cuda, name, forbidden)
import accel
backend = accel.get_backend()
vendor = getattr(torch, backend.name)
accel.set_seed(0)
print(backend.name, backend.collectives, accel.device_count(), accel.device_name(), vendor.is_initialized())
print(accel.get_device(), torch.ones(1, device=accel.get_device()).device, os.environ.get("HLS_MODULE_ID"))
accel.set_rng_state(accel.get_rng_state())
print(vendor.initial_seed(), accel.preferred_dtype(), accel.supports(torch.float16), accel.grad_scaler().is_enabled())
"""
SRUN = {"SLURM_PROCID": 5, "SLURM_LOCALID": 3, "SLURM_NTASKS": 8}


@pytest.mark.parametrize(
    ("chip", "mask", "expected"),
    [
        ("npu", {}, "npu hccl 8 npu:3 False|npu:3 npu:3 None|0 torch.bfloat16 True False"),
        (
            "ascend910a",
            {"ASCEND_RT_VISIBLE_DEVICES": 6},
            "npu hccl 1 npu:0 False|npu:0 npu:0 None|0 torch.float16 True True",
        ),
        ("hpu", {}, "hpu hccl 8 hpu False|hpu hpu:0 3|0 torch.bfloat16 True False"),
        (
            "gaudi1",
            {"HABANA_VISIBLE_MODULES": "4,5,6,7"},
            "hpu hccl 4 hpu False|hpu hpu:0 7|0 torch.bfloat16 False False",
        ),
    ],
)
def test_local_rank_3_under_a_cuda_shim(chip, mask, expected):
    assert python(SHIM, ACCEL_SIMULATE=chip, **SRUN, **mask).stdout.splitlines() == expected.split("|")


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"ASCEND_RT_VISIBLE_DEVICES": "0,1,3,4", "ACCEL_SIMULATE_DEVICES": 4}, "3 devices visible, but ASCEND_RT"),
        ({"ASCEND_RT_VISIBLE_DEVICES": "1,0"}, "ascending order"),
        ({"ACCEL_SIMULATE_DEVICES": 0}, "TORCH_DEVICE_BACKEND_AUTOLOAD=0"),
        ({"ACCEL_SIMULATE": "hpu", "ACCEL_SIMULATE_DEVICES": 2, **SRUN}, "Start at most 2 per node"),
    ],
)
def test_problems_with_cards_are_explained(variables, message):
    result = python("import accel; accel.get_device()", check=False, **{"ACCEL_SIMULATE": "npu", **variables})
    assert message in result.stderr


def test_one_visible_card_per_task_works_unless_it_is_the_same_card():
    code = """
        import os, accel
        accel.init_distributed()
        print(accel.local_rank(), os.environ['LOCAL_RANK'], accel.all_reduce(1))
    """
    task = "ACCEL_SIMULATE=npu SLURM_STEP_ID=0 SLURM_NTASKS=2 SLURM_TASKS_PER_NODE=2 SLURM_PROCID={0} SLURM_LOCALID={0}"
    own = python_ranks(code, [f"{task.format(rank)} ASCEND_RT_VISIBLE_DEVICES={rank + 4}" for rank in range(2)])
    assert [result.stdout for result in own] == ["0 0 2\n", "1 0 2\n"]
    shared = python_ranks(code, [f"{task.format(rank)} ASCEND_RT_VISIBLE_DEVICES=4" for rank in range(2)], check=False)
    assert all("Ranks 0 and 1 both see only npu device 4" in result.stderr for result in shared)


def test_ranks_on_different_backends_raise_instead_of_hanging():
    job = "WORLD_SIZE=2 MASTER_ADDR=127.0.0.1"
    results = python_ranks(
        "import accel; accel.init_distributed()", [f"{job} RANK=0 ACCEL_SIMULATE=npu", f"{job} RANK=1"], False
    )
    assert all("runs on npu but rank 1" in result.stderr for result in results)


OPEN_MPI_RANK_1 = {"OMPI_COMM_WORLD_RANK": 1, "OMPI_COMM_WORLD_SIZE": 2, "OMPI_COMM_WORLD_LOCAL_RANK": 1}


@pytest.mark.parametrize(
    ("start", "variables"),
    [
        ("import accel, torch", {"LOCAL_RANK": 1, "RANK": 1, "WORLD_SIZE": 2}),
        ("import accel; accel.get_backend()", OPEN_MPI_RANK_1),
        ("import accel; os.environ.update(LOCAL_RANK='1', RANK='1', WORLD_SIZE='2'); accel.init_distributed", {}),
    ],
)
def test_a_gaudi_rank_that_is_shown_one_module_gets_it(start, variables):
    code = f"import os; {start}; print(accel.get_device(), os.environ['HLS_MODULE_ID'])"
    assert python(code, ACCEL_SIMULATE="hpu", HABANA_VISIBLE_MODULES=3, **variables).stdout == "hpu 3\n"


def test_rank_0_with_a_loopback_address_does_not_take_the_job_for_one_node():
    """Older Kubeflow gives rank 0 MASTER_ADDR=localhost, the others its name, and nobody a local rank."""
    code = """
        import os, accel, torch.distributed as dist
        if os.environ["RANK"] == "0":
            accel.get_device()
        if "BY_HAND" in os.environ:
            dist.init_process_group("gloo")
        accel.init_distributed(timeout=30)
        print(accel.get_device(), accel.local_rank(), accel.local_world_size(), accel.all_reduce(1))
    """

    def job(extra=""):
        common = f"WORLD_SIZE=4 MASTER_PORT={free_port()} {extra}"
        return [f"{common} RANK={r} HOST=pod{r} MASTER_ADDR={'127.0.0.2' if r else 'localhost'}" for r in range(4)]

    jobs = {"by accel": job(), "by hand": job("BY_HAND=1")}
    outputs = forked_jobs(code, jobs, ACCEL_SIMULATE="npu", ACCEL_SIMULATE_DEVICES=1)
    assert outputs == dict.fromkeys(jobs, ["npu:0 0 1 4"] * 4)


def test_ascends_own_limits_follow_the_timeout():
    code = """
        import os, warnings, accel
        with warnings.catch_warnings(record=True) as caught:
            accel.init_distributed(timeout=float(os.environ["SECONDS"]), force=True)
        warned = any("set HCCL_EXEC_TIMEOUT" in str(warning.message) for warning in caught)
        print(os.environ["HCCL_CONNECT_TIMEOUT"], os.environ.get("HCCL_EXEC_TIMEOUT"), warned)
    """
    expected = {
        "SECONDS=60": "120 None False",
        "SECONDS=1800": "1800 None False",
        "SECONDS=7200": "7200 7200 False",
        "SECONDS=86400": "7200 17340 True",
        "SECONDS=86400 HCCL_EXEC_TIMEOUT=0": "7200 0 False",
    }
    outputs = forked_jobs(code, {line: [line] for line in expected}, ACCEL_SIMULATE="npu")
    assert {line: output for line, (output,) in outputs.items()} == expected
