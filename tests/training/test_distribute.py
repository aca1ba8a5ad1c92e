"""Building a model for each strategy."""

import pytest
import torch
from torch import nn

import accel
from accel.nn import get_linear_layer, init_method_normal, init_model
from engines import assert_close, skip_unless_fsdp2_runs, weights
from runs import STRATEGIES, Net, Run, reference

INIT = init_method_normal(0.1)


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1)


def wide():
    return nn.Sequential(*(get_linear_layer(256, 256, INIT) for _ in range(12)))


def on_meta():
    with torch.device("meta"):
        return Net()


@pytest.mark.accel("npu", ranks=2)
@pytest.mark.parametrize("strategy", ["fsdp2", "zero3"])
def test_no_card_holds_a_sharded_model_whole(strategy):
    peaks = []
    accel.reset_peak_memory()
    before = accel.memory_stats()["allocated"]
    accel.distribute(
        wide, sgd, strategy, dtype=torch.float32, init=lambda _: peaks.append(accel.memory_stats()["peak"])
    )
    assert 0.5 <= (peaks[0] - before) / (12 * 256 * 256 * 4) < 0.75


@pytest.mark.accel("cpu", "hpu", ranks=2)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_all_ranks_begin_with_the_values_of_rank_0(strategy):
    if strategy == "fsdp2":
        skip_unless_fsdp2_runs()

    def make(rank):
        torch.manual_seed(rank)
        model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 2))
        model.register_buffer("noise", torch.randint(2**40, (2,)))
        return model

    model = accel.unwrap_model(accel.distribute(lambda: make(accel.rank()), sgd, strategy, dtype=torch.float32)[0])
    assert_close({**weights(model), "noise": model.noise.cpu()}, make(0).state_dict(), 0)


@pytest.mark.accel("hpu", ranks=2)
@pytest.mark.parametrize("strategy", ["ddp", "fsdp2", "zero3"])
def test_a_model_from_the_meta_device_gets_all_its_values_from_init(strategy):
    def init(model):
        init_model(model, INIT, overrides={"gain": nn.init.ones_}, key="net")

    accel.set_seed(0)
    plain = Net()
    init(plain)
    model = accel.unwrap_model(Run(strategy, on_meta, init=init).model)
    assert_close(weights(model), weights(plain), 0)
    assert model.head.weight is model.embedding.weight and model.gain.tolist() == [1] * 7
    with pytest.raises(accel.ArgumentError, match=r"init gave them no values: \['gain'\]"):
        Run(strategy, on_meta, init=lambda model: init_model(model, INIT, overrides={"gain": None}))
    with pytest.raises(accel.ArgumentError, match="Pass init="):
        Run(strategy, on_meta)


@pytest.mark.accel("npu", ranks=2)
@pytest.mark.parametrize("strategy", ["fsdp2", "zero3"])
def test_float32_inputs_and_batch_norm_work_in_bfloat16(strategy):
    def make():
        return nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(16, 1))

    model, stepper = accel.distribute(make, sgd, strategy, dtype=torch.bfloat16)
    with stepper.forward():
        loss = nn.functional.mse_loss(
            model(accel.to_device(torch.randn(8, 1, 4, 4))), accel.to_device(torch.ones(8, 1))
        )
    assert stepper.step(loss) and accel.unwrap_model(model)[1].num_batches_tracked == 1


@pytest.mark.accel("npu", ranks=2)
@pytest.mark.parametrize("strategy", ["ddp", "fsdp2", "zero3"])
def test_small_updates_to_a_model_that_came_in_bfloat16_add_up(strategy, shared_tmp_path):
    def make():
        return nn.Embedding.from_pretrained(torch.ones(1, 2, dtype=torch.bfloat16), freeze=False)

    model, stepper = accel.distribute(make, lambda model: torch.optim.SGD(model.parameters(), 2**-12), strategy)
    for _ in range(2):
        with stepper.forward():
            loss = model(accel.to_device(torch.tensor([0]))).sum()
        stepper.step(loss)
    accel.save_checkpoint(shared_tmp_path, model=model)
    assert accel.read_weights(shared_tmp_path)["weight"].tolist() == [[1 - 2**-11] * 2]


@pytest.mark.accel("npu", ranks=2)
def test_options_reach_the_engines():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import CPUOffloadPolicy

    replicas = init_device_mesh("npu", (2, 1), mesh_dim_names=("replicate", "shard"))
    runs = [
        Run("zero3", options={"zero_optimization": {"offload_optimizer": {"device": "cpu"}}}),
        Run("fsdp2", options={"offload_policy": CPUOffloadPolicy()}, blocks=lambda each: isinstance(each, nn.Linear)),
        Run("fsdp2", options={"mesh": replicas}, reduce_every_pass=True),
    ]
    for run in runs:
        assert_close(weights(accel.unwrap_model(run.train_until(2).model)), reference(2)[0])
    for run in runs[:2]:
        assert {state["exp_avg"].device.type for state in run.stepper.optimizer.state.values()} == {"cpu"}
    assert hasattr(runs[1].model.blocks[0][0], "reshard") and not hasattr(runs[1].model.blocks[0], "reshard")


@pytest.mark.accel("cpu", ranks=2)
def test_mistakes_raise_on_every_rank():
    with pytest.raises(accel.ArgumentError, match="strategy must be one of"):
        Run("fsdp")
    with pytest.raises(accel.ArgumentError, match="Use a lambda"):
        Run("ddp", Net())
    with pytest.raises(accel.ArgumentError, match="built different models"):
        Run("fsdp2", lambda: nn.Linear(2, 2 + accel.rank()))
    with pytest.raises(accel.ArgumentError, match=r"zero_optimization\.stage, which strategy decides"):
        Run("zero3", options={"zero_optimization": {"stage": 2}})
    with pytest.raises(accel.ArgumentError, match="Adafactor may need their shapes"):
        Run("zero1", make_optimizer=lambda model: torch.optim.Adafactor(model.parameters()))


@pytest.mark.accel("cpu")
def test_fsdp2_is_refused_where_torch_cannot_run_it(monkeypatch):
    monkeypatch.delattr(torch.cpu.Stream, "record_event", raising=False)  # As in torch 2.6.
    with pytest.raises(accel.DeviceError, match="FSDP2 does not run on CPU"):
        accel.distribute(Net, sgd, "fsdp2")
