import collections
import dataclasses

import pytest
import torch

import accel
from support import BACKENDS

pytestmark = pytest.mark.accel(*BACKENDS)

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Record:
    values: torch.Tensor
    name: str


def test_names_agree_with_the_device():
    device = accel.get_device()
    assert device == torch.device(accel.device_name()) == torch.device(accel.device_name(0))
    assert torch.ones(2, device=device).device.type == accel.get_backend().name
    assert accel.device_count() >= 1
    assert accel.hardware_name()
    with pytest.raises(ValueError, match="index"):
        accel.device_name(-1)


def test_to_device_keeps_containers_and_leaves_the_original():
    one = torch.ones(1)
    original = collections.defaultdict(list, a=[one, "text"], b=Pair(one, (one, None)), c=Record(one, "n"))
    for moved, kind in (
        (accel.to_device(original), accel.get_device().type),
        (accel.to_device(original, device="meta"), "meta"),
    ):
        tensors = [moved["a"][0], moved["b"].left, moved["b"].right[0], moved["c"].values]
        assert {tensor.device.type for tensor in tensors} == {kind}
        assert (moved["a"][1], moved["c"].name, moved["new"]) == ("text", "n", [])
    assert original["a"][0] is original["c"].values is one


def test_memory_figures_follow_an_allocation():
    accel.empty_cache()
    before = accel.memory_stats()
    block = torch.ones(64 << 20, dtype=torch.uint8, device=accel.get_device())
    accel.synchronize()
    after = accel.memory_stats()
    assert after["allocated"] - before["allocated"] > 0.9 * len(block)
    assert after["allocated"] <= after["peak"] <= after["total"]


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.filterwarnings("ignore:Gaudi has no kernels")
def test_a_mixed_precision_step_matches_the_gradient(dtype):
    layer = accel.to_device(torch.nn.Linear(4, 1, bias=False))
    torch.nn.init.ones_(layer.weight)
    optimizer, scaler = torch.optim.SGD(layer.parameters(), lr=0.25), accel.grad_scaler(dtype, init_scale=8.0)
    with accel.autocast(dtype):
        output = layer(torch.ones(1, 4, device=accel.get_device()))
    scaler.scale(output.float().sum()).backward()
    accel.mark_step()
    scaler.step(optimizer)
    scaler.update()
    assert output.dtype is (dtype or accel.preferred_dtype())
    assert scaler.is_enabled() == (output.dtype is torch.float16)
    assert layer.weight.tolist() == [[0.75] * 4]


def test_bad_dtypes_are_refused():
    with pytest.raises(ValueError, match="bfloat16"):
        accel.autocast(torch.int8)
    with pytest.raises(ValueError, match=r"torch\.dtype"):
        accel.supports("bf16")


@pytest.mark.filterwarnings("ignore:Compiling with aot_eager")
def test_compiled_function_gives_the_same_result():
    compiled = accel.compile(lambda x: x * 2 + 1)
    assert compiled(torch.ones(3, device=accel.get_device())).tolist() == [3, 3, 3]
