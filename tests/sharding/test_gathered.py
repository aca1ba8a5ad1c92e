import pytest
import torch

import accel
from engines import SCHEMES, SHARDED, Training, assert_close, batch, small_model, weights
from support import BACKENDS

pytestmark = pytest.mark.accel(*BACKENDS, ranks=[2, 3])


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_edit_by_rank_0_lasts_through_training(scheme, dtype):
    training = Training.of_small_model(scheme, dtype, lr=0.0)
    training.step(0)
    training.step(1)
    training.output()  # Leaves whole copies behind.
    expected = weights(training.model)
    with accel.gathered(training.model[2].weight, training.model[2].bias, write=True) as (weight, bias):
        if accel.is_rank_0():
            weight.zero_()
            bias.fill_(3.0)
    expected.update({"2.weight": torch.zeros(1, 5), "2.bias": torch.tensor([3.0])})
    assert training.output().tolist() == [[3.0]] * 4
    training.step(2)
    assert_close(weights(training.model), expected, 0)


@pytest.mark.parametrize("scheme", SHARDED)
@pytest.mark.parametrize("edit", [lambda whole: whole.detach().mul_(2), lambda whole: whole.data[-1].add_(1e-3)])
def test_an_edit_in_read_mode_raises_on_every_rank_and_is_dropped(scheme, edit):
    training = Training.of_small_model(scheme)
    training.step(0)
    before = weights(training.model)
    with pytest.raises(accel.ShardingError, match="write=True"), accel.gathered(training.model[0].weight) as (whole,):
        if accel.is_rank_0():
            edit(whole)
    assert_close(weights(training.model), before, 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_edit_in_read_mode_is_noticed_though_it_keeps_every_sum(dtype):
    weight = accel.to_device((torch.arange(4096) % 251).view(512, 8).to(dtype))
    with pytest.raises(accel.ShardingError, match="write=True"), accel.gathered(weight):
        weight.data[:4].copy_(weight[:4].flip(0))
    with pytest.raises(accel.ShardingError, match="write=True"), accel.gathered(weight):
        weight.data[70, 3] *= 1 + torch.finfo(dtype).eps


def test_ranks_that_pass_different_parameters_are_told_so():
    weight = accel.to_device(torch.ones(1 + accel.rank()))
    with pytest.raises(accel.DistributedError, match="other parameters"), accel.gathered(weight, write=True):
        pass


@pytest.mark.parametrize("scheme", ["plain", "zero2", *SHARDED])
def test_a_failure_on_one_rank_reaches_all_and_writes_nothing(scheme):
    model = Training.of_small_model(scheme).model
    before = weights(model)
    with pytest.raises(Exception, match="no such file"), accel.gathered(model[0].weight, write=True) as (whole,):
        whole.zero_()
        if accel.is_rank_0():
            raise OSError("no such file")
    assert_close(weights(model), before, 0)


def test_zero3_parameters_stay_whole_through_forward_passes_and_nesting():
    training = Training.of_small_model("zero3")
    weight, expected = training.model[0].weight, small_model().cpu()(batch(0))
    with accel.gathered(*training.model.parameters(), weight) as wholes:
        with accel.gathered(weight):
            torch.testing.assert_close(training.output(), expected)
        assert wholes[0].shape == wholes[-1].shape == weight.shape == (5, 7)
    assert weight.numel() == 0
