"""Averages and loggers that earlier releases saved whole carry on where they stopped."""

import gzip
import io
import pickle

import pytest
import torch
from pickled_averages import layer_of, saved

import accel
from engines import Training, fill
from support import FIXTURES

releases = pytest.mark.parametrize("release", ["first", "flat"])


def loaded(data):
    return torch.load(io.BytesIO(data), weights_only=False)


def saved_by(release, name):
    return loaded(pickle.loads(gzip.decompress((FIXTURES / f"averages-{release}.gz").read_bytes()))[name])


@releases
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("plain", 3.5),
        ("carried by its model", 3.5),
        ("after DeepSpeed", 3.5),
        ("power", 5 - 2 * 0.5**17.97),  # The paper's exponent for 0.05 is 16.97.
    ],
)
def test_an_average_carries_on(release, name, expected, tmp_path):
    layer, ema = loaded(saved(saved_by(release, name)))  # It can be saved again, too.
    fill(layer, 5)
    ema.update()
    ema.save(tmp_path)
    ema.load(tmp_path)
    ema.load_state_dict(ema.state_dict())

    assert ema.steps == 2
    assert ema.full_state_dict()["weight"].flatten().tolist() == pytest.approx([expected] * 4, abs=1e-6)
    with ema.applied():
        assert layer.bias.tolist() == pytest.approx([expected] * 2, abs=0.02)
    assert layer.bias.tolist() == [5, 5]


@releases
def test_a_logger_and_a_teacher_carry_on(release):
    assert saved_by(release, "logger").update({"loss": 3.0}, tokens=10) == {"loss": 1.5}
    teacher = saved_by(release, "teacher")
    accel.moving_average(layer_of(4), teacher, 0.5)
    assert teacher.bias.tolist() == [3, 3]


@pytest.mark.accel("cpu")
def test_an_average_can_be_saved_whole_after_its_engine_is_destroyed():
    training = Training(layer_of(1), "zero0", torch.bfloat16)
    ema = accel.EMA(training.model, 0.5)
    training.engine.destroy()
    for parameter in training.model.parameters():
        vars(parameter).clear()  # Some releases of DeepSpeed leave a process group here, which cannot be pickled.

    layer, ema = loaded(saved((training.model, ema)))
    fill(layer, 3)
    ema.update()
    assert ema.full_state_dict()["bias"].tolist() == [2, 2]
