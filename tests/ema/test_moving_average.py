import contextlib

import pytest
import torch

import accel
from engines import Training, assert_close, averaged, no_collectives, reference_history, weights
from support import BACKENDS


@pytest.mark.accel(*BACKENDS, ranks=[1, 3])
@pytest.mark.parametrize(
    "schemes", ["zero3 zero3", "zero3 plain", "plain zero3-persistent", "fsdp2 fsdp2", "fsdp2 zero3", "zero3 host"]
)
def test_teacher_equals_the_reference_on_any_pair_of_layouts(schemes):
    first, second = schemes.split()
    student, teacher = Training.of_small_model(first), Training.of_small_model(second)
    if second == "host":
        teacher.model.cpu()
    for step in range(3):
        student.step(step)
        with no_collectives() if first in (second, "plain") else contextlib.nullcontext():
            accel.moving_average(student.model.parameters(), teacher.model.parameters(), 0.6)
        if second != "host":
            teacher.output()
    assert_close(weights(teacher.model), averaged(reference_history(3), [0.6] * 3))


@pytest.mark.accel(*BACKENDS, ranks=2)
@pytest.mark.parametrize(("dtype", "start"), [(torch.bfloat16, 1), (torch.float16, 70), (torch.float16, -50000)])
def test_a_16_bit_teacher_neither_stalls_nor_overflows_and_replicas_agree(dtype, start):
    accel.set_seed(0, per_rank=True)
    teacher = torch.full((10_000,), start, dtype=dtype, device=accel.get_device())
    student, state = teacher.float() * 1.1, torch.get_rng_state()
    for _ in range(500):
        accel.moving_average([student], [teacher], 0.999)
    moved = teacher.float().mean().item() / (student[0].item() / 1.1) - 1
    assert moved == pytest.approx(0.1 * (1 - 0.999**500), rel=0.02)
    assert torch.equal(accel.all_reduce(teacher, "min"), accel.all_reduce(teacher, "max"))
    assert torch.equal(torch.get_rng_state(), state)


def test_values_that_need_no_rounding_stay_put():
    values = torch.tensor([0.0, 1e-7, -3.0, 65504.0]).half().repeat(1000)
    teacher = values.clone()
    accel.moving_average([values], [teacher], 0.3)
    assert torch.equal(teacher, values)


def test_mismatched_sides_change_nothing():
    teacher = [torch.zeros(2), torch.zeros(3)]
    for student, message in (([torch.ones(2), torch.ones(4)], "Pair 1"), (iter([]), "used up")):
        with pytest.raises(ValueError, match=message):
            accel.moving_average(student, teacher)
    assert not teacher[0].any()
