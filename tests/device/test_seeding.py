import io
import os
import random

import numpy as np
import pytest
import torch

import accel
from support import BACKENDS, FIXTURES

pytestmark = pytest.mark.accel(*BACKENDS)


def draws():
    layer = accel.nn.get_linear_layer(1, 1, accel.nn.init_method_normal(1))
    on_device = torch.rand(1, device=accel.get_device())
    return [random.gauss(0, 1), np.random.randn(), torch.rand(1).item(), on_device.item(), layer.weight.item()]


@pytest.mark.parametrize("seed", [0, 2**63 + 5])
def test_a_seed_repeats_every_generator(seed):
    accel.set_seed(seed)
    first = draws()
    accel.set_seed(None)
    assert not set(draws()) & set(first)
    accel.set_seed(seed + 1)
    assert not set(draws()) & set(first)
    accel.set_seed(seed)
    assert draws() == first


@pytest.mark.parametrize("seed", [-1, 1.5, "7", True, 2**64])
def test_bad_seeds(seed):
    with pytest.raises(ValueError, match="seed must be"):
        accel.set_seed(seed)


def test_deterministic_mode(monkeypatch):
    monkeypatch.setattr("os.environ", dict(os.environ))
    torch.use_deterministic_algorithms(False)
    accel.set_seed(None, deterministic=True)
    enabled = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(False)
    assert enabled


@pytest.mark.accel(*BACKENDS, ranks=3)
def test_each_rank_resumes_its_own_streams(shared_tmp_path):
    accel.set_seed(3, per_rank=True)
    draws()
    torch.save(accel.get_rng_state(), shared_tmp_path / str(accel.rank()))
    expected = draws()
    differs = [accel.all_reduce(value, "min") != accel.all_reduce(value, "max") for value in expected]
    assert differs == [True, True, True, True, False]
    accel.set_seed(99)
    with pytest.raises(accel.StateError, match="saved with rank"):
        accel.set_rng_state(torch.load(shared_tmp_path / str((accel.rank() + 1) % 3), weights_only=True))
    accel.set_rng_state(torch.load(shared_tmp_path / str(accel.rank()), weights_only=True))
    assert draws() == expected


def test_state_survives_loading_onto_the_device():
    file = io.BytesIO()
    torch.save(accel.get_rng_state(), file)
    expected = draws()
    file.seek(0)
    accel.set_rng_state(torch.load(file, map_location=accel.get_device(), weights_only=True))
    assert draws() == expected


@pytest.mark.parametrize(
    "damage",
    [
        lambda state: state.update(torch=state["torch"][:-8]),
        lambda state: state.update(torch=torch.zeros_like(state["torch"])),
        lambda state: state["numpy"]["state"]["key"].pop(),
        lambda state: state["python"][1].pop(),
        lambda state: state.pop("layers"),
        lambda state: state.update(backend="other"),
        lambda state: state.update(world_size=2),
        lambda state: state.update(version=2),
        lambda state: state.clear(),
    ],
)
def test_a_bad_state_changes_no_generator(damage):
    accel.set_seed(1)
    state = accel.get_rng_state()
    damage(state)
    accel.set_seed(2)
    expected = draws()
    accel.set_seed(2)
    with pytest.raises(accel.StateError):
        accel.set_rng_state(state)
    assert draws() == expected


@pytest.mark.accel("cpu")
def test_version_1_state_still_opens():
    accel.set_seed(5)
    draws()
    expected = draws()
    accel.set_rng_state(torch.load(FIXTURES / "rng-v1.pt", weights_only=True))
    assert draws() == expected


class Noise(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return torch.tensor([random.random(), np.random.rand()])


def test_workers_repeat_with_the_seed_and_differ_from_each_other():
    def two_epochs():
        accel.set_seed(0)
        loader = torch.utils.data.DataLoader(Noise(), num_workers=2, worker_init_fn=accel.seed_worker)
        return torch.cat([*loader, *loader]).flatten().tolist()

    first = two_epochs()
    assert len(set(first)) == 8
    assert two_epochs() == first
