import hashlib
import math

import pytest
import torch
from torch import nn

import accel
from accel.nn import (
    gather_and_init,
    get_embedding_layer,
    get_linear_layer,
    init_method_normal,
    scaled_init_method_normal,
)
from engines import Training, building, no_collectives, shard_with_fsdp2, small_model, weights
from support import BACKENDS, python

everywhere = pytest.mark.accel(*BACKENDS, ranks=[1, 2, 3])
NORMAL = init_method_normal(0.02)
# Weights from a seed are a promise, across releases too.
SEED_7_DIGEST = "2c59bbeb92a94b03"


def drawn(count, init=NORMAL, **options):
    return get_linear_layer(count, 1, init, **options).weight.detach().cpu().double().flatten()


def digest(tensor):
    return hashlib.sha256(tensor.detach().cpu().numpy().tobytes()).hexdigest()[:16]


def test_weights_are_normal_and_independent():
    accel.set_seed(0)
    count = 4_000_000
    first, second = drawn(count) / 0.02, drawn(count) / 0.02
    error = 4.5 / math.sqrt(count)
    assert abs(first.mean()) < error
    assert abs(first.std() - 1) < error
    uniform = torch.special.ndtr(first.sort().values)
    assert (uniform - torch.linspace(0, 1, count)).abs().max() < 1.95 / math.sqrt(count)  # Kolmogorov, p = 0.001.
    assert 4 < (first > 4.3).sum() < 80  # 34 are expected in each tail.
    assert 4 < (first < -4.3).sum() < 80
    for other in (second, first.roll(1), first.roll(2), first.roll(32768), first.roll(count // 2)):
        assert abs((first * other).mean()) < 1.5 * error


def test_scaled_deviation_and_direct_use():
    assert drawn(100_000, scaled_init_method_normal(0.4, 8)).std() == pytest.approx(0.1, rel=0.02)
    assert NORMAL(torch.empty(300, 300).t()).std() == pytest.approx(0.02, rel=0.02)


def test_keys_and_skipping_do_not_disturb_other_layers():
    accel.set_seed(0)
    _, second, keyed = drawn(9), drawn(9), drawn(9, key="head")
    accel.set_seed(0, per_rank=True)
    assert torch.equal(drawn(9, key="head"), keyed)
    drawn(9, None)
    assert torch.equal(drawn(9), second)
    assert not torch.equal(drawn(9, key=2), second)


def test_without_set_seed_layers_follow_torch_and_need_no_deepspeed():
    code = """
        import sys; sys.modules["deepspeed"] = None
        import torch, accel
        for seed, key in ((1, "a"), (1, "a"), (2, "a"), (1, "b")):
            torch.manual_seed(seed)
            print(accel.nn.get_linear_layer(1, 1, accel.nn.init_method_normal(1), key=key).weight.item())
    """
    first, again, *others = python(code).stdout.split()
    assert first == again
    assert len({first, *others}) == 3


def test_bits_do_not_depend_on_the_instruction_set():
    code = """
        import hashlib, accel
        accel.set_seed(7)
        weight = accel.nn.get_linear_layer(1001, 301, accel.nn.init_method_normal(0.02)).weight
        print(hashlib.sha256(weight.detach().numpy().tobytes()).hexdigest()[:16])
    """
    plain = {"ATEN_CPU_CAPABILITY": "default", "NPY_DISABLE_CPU_FEATURES": "X86_V3 X86_V4 AVX2 FMA3 AVX512F"}
    assert python(code, **plain).stdout.strip() == SEED_7_DIGEST


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: init_method_normal(-1), "sigma"),
        (lambda: init_method_normal(math.nan), "sigma"),
        (lambda: scaled_init_method_normal(0.02, 0), "num_layers"),
        (lambda: get_linear_layer(2.5, 2, NORMAL), "in_features"),
        (lambda: get_linear_layer(2, 2, 0.02), "init_method must be a callable"),
        (lambda: get_linear_layer(2, 2, torch.randn_like), "in place"),
        (lambda: get_embedding_layer(2, 2, NORMAL, padding_idx=2), "padding_idx"),
        (lambda: gather_and_init(nn.Linear(2, 2), NORMAL), "Expected a parameter"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@everywhere
@pytest.mark.parametrize("scheme", ["plain", "zero3", "zero3-persistent", "zero3-offload"])
def test_one_seed_gives_the_same_bits_everywhere(scheme):
    accel.set_seed(7, per_rank=True)
    with building(scheme):
        first, second = get_linear_layer(1001, 301, NORMAL), get_linear_layer(1001, 301, NORMAL)
    assert type(first) is nn.Linear
    assert accel.full_shape(first.weight) == (301, 1001)
    assert digest(weights(first)["weight"]) == SEED_7_DIGEST != digest(weights(second)["weight"])
    assert not weights(first)["bias"].any()


@everywhere
def test_fsdp2_draws_the_same_bits_with_no_collective():
    accel.init_distributed(force=True)
    layer = shard_with_fsdp2(accel.to_device(nn.Linear(1001, 301)))
    accel.set_seed(7)
    with no_collectives():
        gather_and_init(layer.weight, NORMAL)
    assert digest(weights(layer)["weight"]) == SEED_7_DIGEST


@everywhere
@pytest.mark.parametrize("init", [nn.init.xavier_uniform_, nn.init.orthogonal_])
def test_other_initialisers_see_the_true_shape(init):
    accel.set_seed(1)
    expected = get_linear_layer(256, 128, init, device="cpu").weight.detach()
    accel.set_seed(1, per_rank=True)
    with building("zero3"):
        layer = get_linear_layer(256, 128, init)
    weight = weights(layer)["weight"]
    assert torch.equal(weight, expected)
    if init is nn.init.orthogonal_:
        torch.testing.assert_close(weight @ weight.T, torch.eye(128))
    else:
        assert 0.12 < weight.abs().max() <= 0.125


@everywhere
def test_sharded_bf16_embedding_is_the_rounded_one_with_a_zero_padding_row():
    accel.set_seed(1)
    expected = get_embedding_layer(5, 7, NORMAL, device="cpu").weight.detach().bfloat16()
    expected[2] = 0
    accel.set_seed(1)
    with building("zero3", torch.bfloat16):
        layer = get_embedding_layer(5, 7, NORMAL, padding_idx=-3)
    assert torch.equal(weights(layer)["weight"], expected)


@pytest.mark.accel(*BACKENDS, ranks=2)
@pytest.mark.parametrize("scheme", ["zero2", "zero3", "fsdp2"])
def test_a_head_trains_if_added_before_the_engine_and_is_named_if_after(scheme):
    with building(scheme):
        model = small_model()
    model.append(get_linear_layer(1, 3, NORMAL))
    before = weights(model)["3.weight"]
    training = Training(model, scheme)
    accel.check_sharding(training.wrapped)
    training.step(0)
    after = weights(model)["3.weight"]
    assert not torch.equal(after, before)
    assert torch.equal(accel.all_reduce(after, "min"), accel.all_reduce(after, "max"))
    model.append(get_linear_layer(3, 3, NORMAL))
    with pytest.raises(accel.ShardingError, match=r"does not manage 4\.weight, 4\.bias"):
        accel.check_sharding(model)


@pytest.mark.accel(*BACKENDS)
def test_keys_count_in_wrapped_initialisers_and_without_deepspeeds_factories():
    for init in (lambda weight: NORMAL(weight).clamp_(-1, 1), lambda weight: weight.copy_(torch.randn(weight.shape))):
        accel.set_seed(0)
        first, second = drawn(9, init, key="a"), drawn(9, init, key="b")
        with building("zero3"):
            layers = [get_linear_layer(9, 1, init, key="b") for _ in range(2)]
        assert layers[1].weight.numel() == 0
        assert torch.equal(weights(layers[0])["weight"].double().flatten(), second)
        assert not torch.equal(first, second)
