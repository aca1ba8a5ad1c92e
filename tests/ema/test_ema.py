import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import accel
from engines import (
    SCHEMES,
    Training,
    Watching,
    assert_close,
    averaged,
    batch,
    building,
    fill,
    no_collectives,
    reference_history,
    small_model,
    weights,
)
from support import BACKENDS

everywhere = pytest.mark.accel(*BACKENDS, ranks=[1, 2, 3])


@everywhere
@pytest.mark.parametrize("scheme", SCHEMES)
def test_averages_equal_a_float64_reference_whether_built_before_or_after_the_engine(scheme):
    expected = averaged(reference_history(4), [0.8] * 4)
    with building(scheme):
        model = small_model()
    before = accel.EMA(model, 0.8)
    training = Training(model, scheme)
    after = accel.EMA(training.wrapped, 0.8)
    for step in range(4):
        training.step(step)
        training.output()
        before.update()
        after.update()
    assert_close(before.full_state_dict(all_ranks=True), expected)
    assert_close(after.full_state_dict(), expected if accel.is_rank_0() else {})


@everywhere
@pytest.mark.parametrize("scheme", SCHEMES)
def test_applied_swaps_in_the_averages_and_training_goes_on_untouched(scheme):
    undisturbed, training = (Training.of_small_model(scheme, torch.bfloat16) for _ in range(2))
    ema, plain = accel.EMA(training.model, 0.5), small_model().bfloat16()
    for step in range(4):
        undisturbed.step(step)
        training.step(step)
        ema.update()
        plain.load_state_dict(ema.full_state_dict(all_ranks=True))
        training.output()
        with pytest.raises(KeyError), ema.applied():
            assert torch.equal(training.output(), plain(accel.to_device(batch(0).bfloat16())).float().cpu())
            raise KeyError
    assert_close(weights(training.model), weights(undisturbed.model), 0)


@pytest.mark.accel(*BACKENDS, ranks=2)
def test_update_of_a_model_sharded_later_makes_no_collective():
    model = small_model()
    fill(model, 0.0)
    ema = accel.EMA(model, 0.9)
    Training(model, "zero3")
    fill(model, 1.0)
    with no_collectives():
        for _ in range(3):
            ema.update()
    with pytest.raises(AssertionError), no_collectives():  # The check itself can fail.
        state = ema.full_state_dict(all_ranks=True)
    assert_close(state, {name: torch.full_like(value, 0.271) for name, value in state.items()})


@pytest.mark.accel(*BACKENDS)
@pytest.mark.parametrize(("dtype", "start"), [(torch.float32, 1), (torch.bfloat16, 1), (torch.float16, 70)])
def test_average_keeps_moving_when_each_step_is_tiny(dtype, start):
    layer = accel.to_device(nn.Linear(1, 1, bias=False, dtype=dtype))
    fill(layer, start)
    ema = accel.EMA(layer, decay=0.999)
    fill(layer, 2 * start)
    for _ in range(1000):
        ema.update()
        accel.mark_step()
    assert ema.full_state_dict()["weight"].item() == pytest.approx(start * (2 - 0.999**1000), rel=1e-4)


def test_misuse_is_refused():
    model = small_model()
    with pytest.raises(ValueError, match="decay"):
        accel.EMA(model, 999)
    with pytest.raises(ValueError, match="Module"):
        accel.EMA(model.parameters())
    with pytest.raises(ValueError, match="no trainable"):
        accel.EMA(nn.Tanh())
    ema = accel.EMA(model)
    with ema.applied(), pytest.raises(accel.AccelError, match="inside applied"):
        ema.update()


def drive(ema, model, values):
    for value in values:
        fill(model, value)
        ema.update()
    return ema.full_state_dict()["weight"].item()


@given(
    values=st.lists(st.floats(-10, 10, width=32), max_size=25),
    decay=st.floats(0, 1),
    warmup=st.booleans(),
    start=st.integers(0, 4),
    every=st.integers(1, 4),
)
def test_schedules_follow_their_definition(values, decay, warmup, start, every):
    layer = nn.Linear(1, 1, bias=False)
    fill(layer, 1.0)
    expected, pending = 1.0, 1.0
    for step, value in enumerate(values, 1 - start):
        pending *= 0 if step <= 0 else min(decay, (1 + step) / (10 + step)) if warmup else decay
        if step <= 0 or step % every == 0:
            expected, pending = pending * expected + (1 - pending) * value, 1.0
    ema = accel.EMA(layer, decay, warmup=warmup, start=start, every=every)
    assert drive(ema, layer, values) == pytest.approx(expected, abs=1e-4)


@pytest.mark.accel(*BACKENDS)
@pytest.mark.parametrize("device", [None, "cpu"])
def test_model_may_be_moved_and_cast_later(device):
    layer = nn.Linear(1, 1, bias=False)
    fill(layer, 0.0)
    ema = accel.EMA(layer, 0.5, device=device)
    layer.to(accel.get_device(), torch.bfloat16)
    before = accel.memory_stats()["allocated"]
    assert drive(ema, layer, [1, 1]) == 0.75
    if accel.get_backend().simulated:
        assert (accel.memory_stats()["allocated"] == before) == (device == "cpu")
    with ema.applied():
        assert layer.weight.item() == 0.75


@pytest.mark.accel("hpu-lazy")
def test_update_reads_nothing_back_and_allocates_no_copy_of_the_model():
    model = accel.to_device(nn.Sequential(*(nn.Linear(2048, 4096, dtype=torch.bfloat16) for _ in range(4))))
    ema, before = accel.EMA(model), accel.memory_stats()["allocated"]
    torch.hpu.reset_peak_memory_stats()
    optimizer = torch.optim.SGD(model.parameters())
    optimizer.step()
    ema.update()
    assert accel.memory_stats()["peak"] - before <= (32 << 20) + 512  # One buffer, and the weight of the blend.
    with pytest.raises(RuntimeError, match="mark-step"):  # A read would have run the graph.
        optimizer.step()


def test_tied_frozen_and_unfrozen_weights():
    model = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3))
    model[1].weight = model[0].weight
    model[1].bias.requires_grad_(False)
    fill(model, 0.0)
    ema = accel.EMA(model, 0.5)
    fill(model, 1.0)
    ema.update()
    assert list(ema.state_dict()["averages"]) == ["0.weight"]
    assert list(ema.full_state_dict(trainable_only=True)) == ["0.weight", "1.weight"]
    assert [value.mean().item() for value in ema.full_state_dict().values()] == [0.5, 0.5, 1.0]
    model[1].bias.requires_grad_(True)
    for value in (1.0, 3.0):
        fill(model, value)
        ema.update()
    assert ema.full_state_dict()["1.bias"].tolist() == [2.0] * 3


@pytest.mark.parametrize(("policy", "mean"), [("live", 4.0), ("average", 2.0)])
def test_buffer_policies_and_their_restoration(policy, mean):
    norm = nn.BatchNorm1d(1)
    ema = accel.EMA(norm, 0.5, buffers=policy)
    norm.running_mean.fill_(4)
    ema.update()
    assert ema.full_state_dict()["running_mean"].item() == mean
    with ema.applied():
        assert norm.running_mean.item() == mean
        norm(torch.randn(4, 1))
    assert (norm.running_mean.item(), norm.num_batches_tracked.item()) == (4, 0)


@pytest.mark.accel(*BACKENDS, ranks=3)
@pytest.mark.parametrize("scheme", ["zero0", "zero1", "zero2", "zero3"])
def test_master_weights_show_steps_that_bf16_hides(scheme):
    with building(scheme, torch.bfloat16):
        model = small_model().bfloat16()
    start, ema = weights(model), accel.EMA(model, 0.0, master_weights=True)
    training = Training(model, scheme, torch.bfloat16, lr=1e-5)
    training.step(0)
    ema.update()
    assert torch.equal(weights(model)["2.weight"], start["2.weight"])
    moved = (ema.full_state_dict(all_ranks=True)["2.weight"] - start["2.weight"].float()).abs()
    assert 0 < moved.min() <= moved.max() < 1e-4
    with ema.applied():
        assert torch.equal(weights(model)["2.weight"], start["2.weight"])


@pytest.mark.accel(*BACKENDS, ranks=3)
@pytest.mark.parametrize(
    ("source", "target"), [("zero3", "plain"), ("zero3", "fsdp2"), ("ddp", "zero3"), ("zero2", None)]
)
def test_copy_to_any_layout_lasts(source, target):
    training = Training.of_small_model(source)
    ema = accel.EMA(training.model, 0.5)
    training.step(0)
    ema.update()
    other = Training.of_small_model(target) if target else training
    other.optimizer.param_groups[0]["lr"] = 0.0
    ema.copy_to(other.wrapped)
    other.step(1)
    assert_close(weights(other.model), averaged(reference_history(1), [0.5]))


@pytest.mark.accel("npu", ranks=2)
def test_export_holds_one_bucket_on_the_device():
    with building("zero3"):
        model = nn.Sequential(*(accel.nn.get_linear_layer(2048, 2048, None) for _ in range(8)))
    ema, before = accel.EMA(model), accel.memory_stats()["allocated"]
    torch.npu.reset_peak_memory_stats()
    assert len(ema.full_state_dict(all_ranks=True)) == 16
    assert accel.memory_stats()["peak"] - before <= 33 << 20


@pytest.mark.accel("cpu", ranks=2)
def test_unsupported_layouts_are_refused_by_name():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module

    with pytest.raises(accel.ShardingError, match="tensor parallelism"):
        accel.EMA(parallelize_module(nn.Linear(4, 4), init_device_mesh("cpu", (2,)), RowwiseParallel()))
    import deepspeed

    with deepspeed.zero.Init(dtype=torch.float32, zero_param_parallel_group=None):
        model = nn.Linear(2, 2)
    model.weight.ds_zero_param_process_group = torch.distributed.group.WORLD  # Its real set-up is once per process.
    with pytest.raises(accel.ShardingError, match=r"ZeRO\+\+"):
        accel.EMA(model)


def test_channels_last_weights_rebound_buffers_and_edits_while_applied():
    model = nn.Sequential(nn.Conv2d(2, 2, 2), nn.BatchNorm2d(2)).to(memory_format=torch.channels_last)
    start, ema = model[0].weight.detach().clone(), accel.EMA(model, 0.5)
    model[0].weight.data.mul_(3)
    ema.update()
    with ema.applied():
        torch.testing.assert_close(model[0].weight.detach(), 2 * start)
        model[1].running_mean = model[1].running_mean + 1
        with pytest.raises(accel.ShardingError, match="outside EMA"):
            fill(model, 0.0)
    assert torch.equal(model[0].weight, 3 * start)
    assert not model[1].running_mean.any()


class Calibrated(nn.Linear):
    scale = 1

    def get_extra_state(self):
        return {"scale": self.scale}

    def set_extra_state(self, state):
        self.scale = state["scale"]


def test_extra_state_is_exported_copied_and_restored():
    model, loaded, copied = (nn.Sequential(Calibrated(2, 2)) for _ in range(3))
    ema, model[0].scale = accel.EMA(model), 7
    loaded.load_state_dict(ema.full_state_dict())
    ema.copy_to(copied)
    with ema.applied():
        model[0].scale = 9
    assert [each[0].scale for each in (model, loaded, copied)] == [7, 7, 7]


def test_an_ema_may_be_built_in_inference_mode():
    layer = nn.Linear(1, 1, bias=False)
    fill(layer, 0.0)
    with torch.inference_mode():
        ema = accel.EMA(layer, 0.5)
    assert drive(ema, layer, [1, 1]) == 0.75


@pytest.mark.accel("hpu", "hpu-lazy")
def test_gaudi_gets_no_python_number_that_changes_from_step_to_step():
    student, teacher, half = (accel.to_device(nn.Linear(1, 1, bias=False)) for _ in range(3))
    for model in (student, teacher, half.bfloat16()):
        fill(model, 0.0)
    emas, numbers = [accel.EMA(student, warmup=True), accel.PowerEMA(student)], []
    for ema in emas:
        ema.update()  # PowerEMA's first step is a copy.
    fill(student, 1.0)
    for beta in (0.5, 0.75):
        with Watching() as watched:
            for ema in emas:
                ema.update()
            accel.moving_average(student, teacher, beta)
            accel.moving_average(student, half, beta)
        numbers.append([value for _, arguments in watched.calls for value in arguments if isinstance(value, float)])
    assert numbers[0] == numbers[1]
    assert teacher.weight.item() == half.weight.item() == 1 - 0.5 * 0.75
    assert emas[0].full_state_dict()["weight"].item() == pytest.approx(1 - 3 / 12 * 4 / 13)


@pytest.mark.accel("hpu", ranks=2)
@pytest.mark.parametrize("scheme", ["plain", "zero3"])
def test_nothing_is_copied_from_gaudi_into_a_slice_of_a_host_tensor(scheme):
    model = Training.of_small_model(scheme).model
    ema, before = accel.EMA(model, 0.5, device="cpu"), weights(model)
    fill(model, 1.0)
    with Watching() as watched:
        ema.update()
        state = ema.full_state_dict(all_ranks=True)
    copies = [arguments[:2] for name, arguments in watched.calls if name == "copy_"]
    assert copies
    assert not [target for target, source in copies if target.is_cpu and target.storage_offset() and not source.is_cpu]
    assert_close(state, {name: (value + 1) / 2 for name, value in before.items()})
