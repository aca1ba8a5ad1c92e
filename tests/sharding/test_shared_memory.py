"""Distinct parameters over one storage behave as the tied pair that they are."""

import pytest
import torch
from torch import nn

import accel
from engines import assert_close

pytestmark = pytest.mark.accel("cpu", "npu")
SHARING = {"whole": lambda first: first, "transposed": lambda first: first.t(), "part": lambda first: first[1:3]}


def pair(sharing, value):
    first = accel.to_device(torch.full((4, 3), float(value)))
    return nn.ParameterDict({"first": nn.Parameter(first), "second": nn.Parameter(SHARING[sharing](first))})


def holds(state, value):
    return all((tensor == value).all() for tensor in state.values())


@pytest.mark.parametrize("sharing", SHARING)
@pytest.mark.parametrize("frozen", [False, True])
def test_averages_are_swapped_exported_and_copied(sharing, frozen):
    model, other = pair(sharing, 0), pair(sharing, 9)
    model.second.requires_grad_(not frozen)
    ema = accel.EMA(model, 0.5)
    model.first.data.fill_(2)
    ema.update()
    with ema.applied():
        assert holds(model.state_dict(), 1)
    assert holds(model.state_dict(), 2)
    ema.copy_to(other)
    assert holds(ema.full_state_dict(), 1) and holds(other.state_dict(), 1)
    assert accel.count_parameters(model) == (12, 12)


@pytest.mark.parametrize("sharing", SHARING)
def test_a_teacher_is_blended_once(sharing):
    teacher = pair(sharing, 0)
    accel.moving_average(pair(sharing, 4), teacher, 0.75)
    assert holds(teacher.state_dict(), 1)


def test_interleaved_columns_share_nothing():
    fused = accel.to_device(torch.zeros(4, 6))
    model = nn.ParameterList([nn.Parameter(fused[:, :2]), nn.Parameter(fused[:, 2:])])
    accel.moving_average([torch.full((4, 2), 2.0), torch.full((4, 4), 4.0)], model, 0.5)
    assert fused.tolist() == [[1, 1, 2, 2, 2, 2]] * 4
    assert accel.count_parameters(model) == (24, 24)


def test_init_model_keeps_the_padding_row_and_what_it_was_told_to_leave():
    model = accel.to_device(nn.Sequential(nn.Embedding(5, 3, padding_idx=1), nn.Linear(3, 5, bias=False)))
    model[1].weight = nn.Parameter(model[0].weight.data)
    accel.nn.init_model(model, nn.init.ones_)
    assert model[0].weight.sum(1).tolist() == [3, 0, 3, 3, 3]
    before = accel.get_trainable_state_dict(model)
    accel.nn.init_model(model, nn.init.zeros_, overrides={"0.weight": None})
    assert_close(accel.get_trainable_state_dict(model), before, 0)
