"""Objects that a user may have saved whole. test_pickled_averages.py loads those of earlier releases.

To add a release's fixture, run this with that release's accel and with tests/ on the path.
Usage: tests/ema/pickled_averages.py tests/fixtures/averages-NAME.gz
"""

import gc
import gzip
import io
import pickle
import sys

import torch
from torch import nn

import accel
from engines import Training, fill


def layer_of(value):
    layer = nn.Linear(2, 2).bfloat16()
    fill(layer, value)
    return layer


def after_one_update(layer, ema):
    """The weights go from 1 to 3."""
    fill(layer, 3)
    ema.update()
    return layer, ema


def after_deepspeed():
    training = Training(layer_of(1), "zero0", torch.bfloat16)
    layer = training.model
    accel.count_parameters(layer)  # The first release remembers the engine from here on.
    training.engine.destroy()
    del training
    gc.collect()
    return layer


def objects():
    plain, power, carrier, released = layer_of(1), layer_of(1), layer_of(1), after_deepspeed()
    carrier.ema = accel.EMA(carrier, 0.5)
    teacher, logger = layer_of(1), accel.LossLogger(2)
    accel.moving_average(layer_of(3), teacher, 0.5)
    logger.update({"loss": 1.0}, tokens=30)
    return {
        "plain": after_one_update(plain, accel.EMA(plain, 0.5, master_weights=True)),
        "power": after_one_update(power, accel.PowerEMA(power, buffers="average", device="cpu")),
        "carried by its model": after_one_update(carrier, carrier.ema),
        "after DeepSpeed": after_one_update(released, accel.EMA(released, 0.5, master_weights=True)),
        "teacher": teacher,
        "logger": logger,
    }


def saved(value):
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


if __name__ == "__main__":
    with gzip.open(sys.argv[1], "wb") as file:
        pickle.dump({name: saved(value) for name, value in objects().items()}, file)
