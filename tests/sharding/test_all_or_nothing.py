"""An edit that is interrupted at any point finishes on every rank or on none, and the ranks stay in step."""

import contextlib
import itertools
import signal
import sys

import pytest
import torch

import accel
from engines import Training, Watching, assert_close, fill, weights

two = pytest.mark.accel("cpu", ranks=2)
STOPS = [KeyboardInterrupt, SystemExit]


@pytest.fixture
def exits_on_sigterm():
    before = signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    yield
    signal.signal(signal.SIGTERM, before)


def raises_on_every_rank(kind, rank=0):
    if accel.rank() == rank:
        return pytest.raises(kind)
    return pytest.raises(accel.DistributedError, match=f"Rank {rank} failed with {kind.__name__}")


@pytest.mark.accel("cpu", "npu", ranks=[2, 3])
@pytest.mark.parametrize("kind", STOPS)
@pytest.mark.parametrize("block", ["rank_0_first", "read", "write", "applied"])
def test_a_block_that_is_stopped_on_one_rank_raises_on_all_and_a_save_then_works(block, kind, shared_tmp_path):
    model = Training.of_small_model("zero3").model
    ema, averages = accel.EMA(model), weights(model)
    fill(model, 1.0)
    context = {
        "rank_0_first": accel.rank_0_first,
        "read": lambda: accel.gathered(model[0].weight),
        "write": lambda: accel.gathered(model[0].weight, write=True),
        "applied": ema.applied,
    }[block]
    with raises_on_every_rank(kind), context():
        if block == "write":
            model[0].weight.zero_()
        if accel.is_rank_0():
            raise kind
    ema.save(shared_tmp_path)
    loaded = accel.EMA(model)
    assert all((value == 1).all() for value in loaded.full_state_dict(all_ranks=True).values())
    loaded.load(shared_tmp_path)
    assert_close(loaded.full_state_dict(all_ranks=True), averages, 0)


@two
@pytest.mark.parametrize("scheme", ["zero3", "zero3-persistent", "fsdp2"])
def test_a_forward_pass_that_raises_inside_applied_leaves_no_average_behind(scheme):
    training = Training.of_small_model(scheme, lr=0.0)
    ema = accel.EMA(training.model)
    fill(training.model, 1.0)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"), ema.applied(), torch.no_grad():
        training.wrapped(torch.ones(2, 3))
    for parameter in training.model.parameters():  # Neither in the shards, nor in a copy that the engine has kept.
        assert (getattr(parameter, "_local_tensor", parameter) == 1).all()
    assert all((value == 1).all() for value in weights(training.model).values())


def stop_at_copy(number, how):
    """On the last rank, just before its n-th copy."""
    copies = itertools.count()

    def before(op):
        if op == "copy_" and next(copies) == number and accel.rank() == accel.world_size() - 1:
            if how == "signal":
                signal.raise_signal(signal.SIGTERM)
            else:
                raise KeyboardInterrupt

    return Watching(before)


def apply_and_leave(ema, model):
    with ema.applied():
        pass


@two
@pytest.mark.usefixtures("exits_on_sigterm")
@pytest.mark.parametrize(
    ("scheme", "call", "how"),
    [
        *itertools.product(["zero3", "fsdp2"], ["applied", "copy_to"], ["signal", "exception"]),
        *itertools.product(["zero2", "zero3", "fsdp2"], ["gathered"], ["signal"]),
        ("zero2", "gathered", "exception"),
    ],
)
def test_an_edit_that_is_stopped_at_any_copy_changes_nothing(scheme, call, how):
    training = Training.of_small_model(scheme, torch.bfloat16, lr=0.0)
    model, before = training.model, weights(training.model)
    ema, source = accel.EMA(model), accel.EMA(Training.of_small_model(scheme, torch.bfloat16).model)
    fill(model, 2.0)
    edit = {"applied": apply_and_leave, "copy_to": accel.EMA.copy_to, "gathered": lambda *_: fill(model, 3.0)}[call]
    for number in itertools.count():
        stopped = True
        with contextlib.suppress(*STOPS, accel.DistributedError), stop_at_copy(number, how):
            edit(source if call == "copy_to" else ema, model)
            stopped = False
        assert accel.all_reduce(stopped) in (0, 2)
        if not stopped:
            break
        training.step(0)  # Would bring back whatever the optimizer's fp32 copy holds.
        assert all((value == 2).all() for value in weights(model).values())
    assert number >= 4
    value = {"applied": 2, "gathered": 3}.get(call)
    assert_close(weights(model), {name: old.fill_(value) if value else old for name, old in before.items()}, 0)


@pytest.mark.usefixtures("exits_on_sigterm")
@pytest.mark.parametrize("how", ["signal", "exception"])
@pytest.mark.parametrize("edit", [apply_and_leave, accel.EMA.copy_to])
def test_one_process_too_is_left_as_it_was(edit, how):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    ema = accel.EMA(model)
    fill(model, 2.0)
    for number in range(4 if edit is accel.EMA.copy_to else 10):
        with pytest.raises(SystemExit if how == "signal" else KeyboardInterrupt), stop_at_copy(number, how):
            edit(ema, model)
        assert all((parameter == 2).all() for parameter in model.parameters())
        ema.update()
        assert ema.steps == number + 1


@two
def test_a_rank_with_a_whole_model_may_use_its_averages_alone():
    training = Training.of_small_model("ddp")
    ema, averages = accel.EMA(training.wrapped), weights(training.model)
    fill(training.model, 2.0)
    if accel.is_rank_0():
        with ema.applied():
            assert_close(training.model.state_dict(), averages, 0)
        ema.copy_to(training.model)
    assert accel.all_reduce(1) == 2


@two
def test_an_inner_block_that_fails_takes_back_only_its_own_edit():
    model = Training.of_small_model("zero3").model
    with accel.gathered(model[0].weight, write=True) as (weight,):
        weight.fill_(1)
        with pytest.raises(KeyError), accel.gathered(model[0].weight, write=True):
            weight.fill_(2)
            raise KeyError
    assert (weights(model)["0.weight"] == 1).all()


@pytest.mark.parametrize("block", ["gathered", "applied"])
def test_undoing_a_block_that_tied_two_weights_spares_the_other(block):
    model, other = torch.nn.Linear(2, 2), torch.ones(2, 2)
    before = weights(model)
    context = accel.gathered(model.weight, write=True) if block == "gathered" else accel.EMA(model).applied()
    with pytest.raises(KeyError), context:
        model.weight.data = other
        raise KeyError
    assert (other == 1).all()
    assert_close(model.state_dict(), before, 0)


@two
def test_closing_a_generator_inside_applied_is_no_failure():
    model = Training.of_small_model("fsdp2").model
    ema = accel.EMA(model)
    fill(model, 1.0)

    def evaluations():
        with ema.applied():
            yield 1

    generator = evaluations()
    assert (list(generator) if accel.is_rank_0() else [next(generator)]) == [1]
    generator.close()
    assert all((value == 1).all() for value in weights(model).values())


def test_a_parameter_on_the_meta_device_may_pass_through_a_write_block():
    with accel.gathered(torch.empty(2, device="meta"), write=True) as (whole,):
        assert whole.zero_().is_meta
