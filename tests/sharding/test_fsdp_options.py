"""Each argument of fully_shard, and each placement of a DTensor, gives right results or is refused by name."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import accel
from engines import (
    Training,
    assert_close,
    assert_every_call_is_right,
    fill,
    shard_with_fsdp2,
    skip_unless_fsdp2_runs,
    small_model,
    weights,
)
from support import BACKENDS

four = pytest.mark.accel("cpu", ranks=4)
two = pytest.mark.accel("cpu", ranks=2)
NORMAL = accel.nn.init_method_normal(0.02)


def grid(*names):
    skip_unless_fsdp2_runs()
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=names)


@four
@pytest.mark.parametrize("name", ["hybrid", "never reshard", "reshard to pairs", "mixed precision", "offload"])
def test_every_call_is_right(name, shared_tmp_path):
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy

    options = {
        "hybrid": {"mesh_shape": (2, 2)},
        "never reshard": {"reshard_after_forward": False},
        "reshard to pairs": {"reshard_after_forward": 2},
        "mixed precision": {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)},
        "offload": {"offload_policy": CPUOffloadPolicy(pin_memory=False)},
    }[name]
    training = Training.of_small_model("fsdp2", **options)
    assert_every_call_is_right(training, shared_tmp_path, 2e-2 if name == "mixed precision" else 1e-5)


@two
def test_ignored_parameters_are_plain_ones(shared_tmp_path):
    model = small_model()
    assert_every_call_is_right(Training(model, "fsdp2", ignored_params={model[2].bias}), shared_tmp_path)


def test_fully_shard_has_no_argument_that_nobody_has_looked_at():
    import inspect

    from torch.distributed.fsdp import fully_shard

    seen = "module mesh reshard_after_forward shard_placement_fn mp_policy offload_policy ignored_params dp_mesh_dims"
    assert set(inspect.signature(fully_shard).parameters) <= set(seen.split())


@four
def test_dp_mesh_dims():
    from torch.distributed import fsdp
    from torch.distributed.tensor import distribute_module

    if not hasattr(fsdp, "DataParallelMeshDims"):
        pytest.skip("this torch has no dp_mesh_dims")
    mesh = grid("dp", "cp")
    for shard in ("dp", ("dp", "cp")):
        torch.manual_seed(0)
        model = nn.Linear(3, 8)
        expected = weights(model)
        fsdp.fully_shard(distribute_module(model, mesh), mesh=mesh, dp_mesh_dims=fsdp.DataParallelMeshDims(shard=shard))
        assert_close(accel.EMA(model).full_state_dict(all_ranks=True), expected, 0)
        with accel.gathered(model.weight, write=True) as (weight,):
            weight.add_(1 + accel.rank())
        assert torch.equal(model.weight.full_tensor(), expected["weight"] + 1)


@two
def test_shards_that_are_not_runs_of_rows_are_refused():
    from torch.distributed.tensor import DTensor, Shard

    model = shard_with_fsdp2(nn.Linear(4, 4, bias=False), shard_placement_fn=lambda _: Shard(1))
    with pytest.raises(accel.ShardingError, match="shard_placement_fn"):
        accel.EMA(model)
    rows = torch.ones(1 + 2 * accel.rank())
    lopsided = DTensor.from_local(rows, model.weight.device_mesh, [Shard(0)], shape=torch.Size([4]), stride=(1,))
    with pytest.raises(accel.ShardingError, match=r"torch\.chunk"):
        accel.nn.gather_and_init(lopsided, NORMAL)


@four
def test_an_edit_under_column_parallelism_reaches_every_replica_or_is_refused():
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    mesh = grid("dp", "tp")
    model = nn.Sequential(parallelize_module(nn.Linear(4, 4), mesh["tp"], ColwiseParallel()), nn.LayerNorm(4))
    with pytest.raises(accel.ShardingError, match="data-parallel group="):
        fill(model, 1.0)
    with accel.gathered(model[0].weight, write=True, group=mesh["dp"].get_group()) as (weight,):
        weight.fill_(1 + accel.rank())
    assert (model[0].weight.to_local() == 1).all()
    accel.check_sharding(model)  # The norm is no stray, since this is not FSDP2.


@four
def test_each_pipeline_stage_edits_its_own_shards():
    mesh = grid("pp", "dp")
    model = shard_with_fsdp2(small_model(), mesh=mesh["dp"])
    fill(model, accel.rank())
    assert (weights(model)["0.weight"] == 2 * mesh["pp"].get_local_rank()).all()


@four
@pytest.mark.parametrize("experts", [4, 6])
def test_experts_in_a_dtensor_beneath_fsdp2(experts, shared_tmp_path):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Shard, distribute_tensor

    mesh, whole = grid("dp", "ep"), nn.ParameterDict({"stack": torch.zeros(experts, 3, 2)})
    model = nn.Module()
    model.stack = nn.Parameter(distribute_tensor(whole.stack.data, mesh["ep"], [Shard(0)]))
    fully_shard(model, mesh=mesh["dp"])
    for each in (whole, model):
        accel.set_seed(0)
        accel.nn.init_model(each, NORMAL)
    own = whole.stack.data.chunk(2)[mesh["ep"].get_local_rank()].chunk(2)[mesh["dp"].get_local_rank()]
    assert torch.equal(model.stack.to_local(), own)
    ema, loaded = accel.EMA(model), accel.EMA(nn.ParameterDict({"stack": torch.zeros(experts, 3, 2)}))
    ema.save(shared_tmp_path)
    loaded.load(shared_tmp_path)
    for each in (ema, loaded):
        assert_close(each.full_state_dict(all_ranks=True), whole.state_dict(), 0)
    with accel.gathered(model.stack, write=True) as (stack,):
        stack.add_(1 + accel.rank())
    assert torch.equal(model.stack.to_local(), own + 1)


@pytest.mark.accel("npu", ranks=2)
def test_a_host_shard_is_edited_only_once_the_card_has_finished_with_it(monkeypatch):
    from torch.distributed.fsdp import CPUOffloadPolicy

    model = shard_with_fsdp2(small_model(), offload_policy=CPUOffloadPolicy(pin_memory=False))
    ema, shard, seen = accel.EMA(model), model[0].weight.to_local(), []
    fill(model, 1.0)
    synchronize = torch.npu.synchronize
    monkeypatch.setattr(torch.npu, "synchronize", lambda *device: (seen.append(shard.clone()), synchronize(*device)))
    with ema.applied():
        averages = shard.clone()
        assert shard.is_cpu and (seen[0] == 1).all() and not (averages == 1).any()
        seen.clear()
    assert torch.equal(seen[0], averages)


@pytest.mark.accel(*BACKENDS, ranks=2)
def test_the_gradient_norm_can_be_logged_and_reduced():
    plain, inputs = small_model(), accel.to_device(torch.ones(2, 7))
    norms = []
    for model in (plain, shard_with_fsdp2(small_model())):
        model(inputs).sum().backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 1.0))
    expected = pytest.approx(norms[0].item())
    assert accel.LossLogger(1, quiet=True).update({"norm": norms[1]}) == {"norm": expected}
    mean = accel.all_reduce(norms[1], "mean")
    assert type(mean) is torch.Tensor and mean.item() == expected


@pytest.mark.accel("cpu")
def test_work_grows_in_proportion_to_the_number_of_groups(tmp_path):
    import cProfile
    import pstats

    from torch.distributed.fsdp import fully_shard

    skip_unless_fsdp2_runs()
    accel.init_distributed(force=True)
    counts = []
    for layers in (20, 200):
        model = nn.Sequential(*(fully_shard(nn.Linear(2, 2)) for _ in range(layers)))
        ema = accel.EMA(model)
        accel.nn.init_model(model, NORMAL)
        with cProfile.Profile() as profile:  # Counts calls, which unlike seconds are the same on every run.
            with ema.applied():
                pass
            ema.copy_to(model)
            accel.save(model.state_dict(), tmp_path / "model.pt")
            accel.nn.init_model(model, NORMAL)
        counts.append(pstats.Stats(profile).total_calls)
    assert counts[1] <= 12 * counts[0]


@two
def test_broadcast_data_refuses_a_dtensor_on_every_rank_but_takes_a_pending_result():
    from torch.distributed import _functional_collectives as functional

    weight = shard_with_fsdp2(nn.Linear(2, 2)).weight
    with pytest.raises(accel.ArgumentError, match=r"data\['weight'\] is a DTensor"):
        accel.broadcast_data({"weight": weight} if accel.is_rank_0() else None)
    pending = functional.all_reduce(torch.ones(2), "sum", torch.distributed.group.WORLD)
    assert accel.broadcast_data({"sum": pending} if accel.is_rank_0() else None)["sum"].tolist() == [2, 2]
    pending.wait()
