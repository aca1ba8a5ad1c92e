"""One step under every engine, against plain torch in one process."""

import collections
import math

import pytest
import torch
from torch import nn

import accel
from engines import Training, assert_close, batch, reference_history, skip_unless_fsdp2_runs, small_model, weights
from runs import STRATEGIES, Net, Run, reference
from support import BACKENDS, CUDA

every_strategy = pytest.mark.parametrize("strategy", STRATEGIES)


def check_against_one_process(strategy, **options):
    run = Run(strategy, **options)
    assert run.stepper.grad_norm is None
    assert [run.update() for _ in range(3)] == [[False, True]] * 3
    expected, _, norm = reference(3)
    assert norm > 0.5, "the reference must be clipped"
    assert_close(weights(accel.unwrap_model(run.model)), expected)
    assert run.stepper.grad_norm == pytest.approx(norm, rel=1e-4)
    assert run.stepper.optimizer.param_groups[0]["lr"] == pytest.approx(0.02 * 0.8**3)


@pytest.mark.accel(*BACKENDS, "hpu-lazy", ranks=2, strict="all")
@every_strategy
def test_accumulates_clips_and_schedules_as_one_process_would(strategy):
    check_against_one_process(strategy)


@pytest.mark.accel("cpu", ranks=[1, 3])
@every_strategy
def test_on_other_numbers_of_ranks(strategy):
    check_against_one_process(strategy, skip_nonfinite=False, reduce_every_pass=True)


@pytest.mark.accel(CUDA, "hpu", "npu", ranks=2, strict="all")
@pytest.mark.parametrize("strategy", ["ddp", "fsdp2", "zero2", "zero3"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_mixed_precision_follows_float32(strategy, dtype):
    def sgd(model):
        return torch.optim.SGD(model.parameters(), 0.2, momentum=0.9)

    run, seen = Run(strategy, make_optimizer=sgd, dtype=dtype), set()
    inner = accel.unwrap_model(run.model)
    inner.head.register_forward_hook(lambda *arguments: seen.add(arguments[-1].dtype))
    run.train_until(3)
    expected, _, norm = reference(3, sgd)
    assert seen == {dtype} and torch.equal(inner.gain.cpu(), Net().gain)
    assert_close(weights(inner), expected, 0.02)
    assert run.stepper.grad_norm == pytest.approx(norm, rel=0.05)


@pytest.mark.accel("npu", ranks=2)
@every_strategy
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.filterwarnings("ignore:An update was skipped")
def test_an_overflow_on_one_rank_skips_the_update_on_all(strategy, dtype):
    run = Run(strategy, dtype=dtype).train_until(1)
    before, skipped = weights(run.model), run.stepper.skipped_steps

    assert run.update(math.inf if accel.rank() == 1 else 1.0) == [False, False]

    assert_close(weights(run.model), before, 0)
    assert (run.stepper.steps, run.stepper.skipped_steps) == (1, skipped + 1)
    assert not math.isfinite(run.stepper.grad_norm)
    assert run.stepper.optimizer.param_groups[0]["lr"] == pytest.approx(0.02 * 0.8)
    assert run.update() == [False, True] and math.isfinite(run.stepper.grad_norm)


@pytest.mark.accel("hpu", "npu", strict="all")
def test_a_fused_optimizer_gets_unscaled_gradients():
    def fused(model):
        return torch.optim.AdamW(model.parameters(), 0.02, eps=1.0, fused=True)  # With this eps, the scale matters.

    run = Run("ddp", make_optimizer=fused, dtype=torch.float16).train_until(2)
    assert_close(weights(run.model.module), reference(2, fused)[0], 1e-4)


@pytest.mark.accel("ascend910a", strict="all")
def test_on_a_chip_that_saturates_the_overflow_flag_skips_the_update(monkeypatch):
    run = Run("ddp", dtype=None).train_until(1)
    monkeypatch.setattr(torch.npu, "get_npu_overflow_flag", lambda: True)  # The simulator does not saturate.
    assert run.stepper.dtype is torch.float16 and run.update() == [False, False]


@pytest.mark.accel("cpu", ranks=2)
@pytest.mark.parametrize(
    ("strategy", "options", "factor"),
    [("ddp", {}, 1), ("zero1", {}, 1), ("fsdp2", {}, 1), ("fsdp2", {"reduce_every_pass": True}, 3)],
)
def test_only_the_last_pass_reduces(strategy, options, factor):
    def reductions(accumulate):
        run = Run(strategy, accumulate=accumulate, **options).train_until(1)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            run.update()
        counts = collections.Counter(event.name for event in profile.events() if event.name.startswith("c10d"))
        return sum(count for name, count in counts.items() if ("scatter" if strategy == "fsdp2" else "reduce") in name)

    assert reductions(3) == factor * reductions(1) > 0


@pytest.mark.accel("cpu", "hpu", ranks=2)
@pytest.mark.parametrize("scheme", ["ddp", "zero0", "zero2", "zero3", "fsdp2"])
def test_takes_a_model_that_the_user_wrapped(scheme):
    training = Training.of_small_model(scheme)
    stepper = accel.Stepper(training.wrapped, training.optimizer, dtype=torch.float32)
    for step in range(2):
        with stepper.forward():
            loss = (training.wrapped(accel.to_device(batch(step))) - 1).square().mean()
        assert stepper.step(loss)
    assert_close(weights(training.model), reference_history(2)[-1])


@pytest.mark.accel("cpu", ranks=2)
def test_what_would_train_wrongly_is_refused():
    ddp, zero = Training.of_small_model("ddp"), Training.of_small_model("zero2")
    with pytest.raises(accel.ShardingError, match=r"averages the gradient of 0\.weight over all 2 ranks"):
        accel.Stepper(ddp.model, ddp.optimizer)
    with pytest.raises(accel.ArgumentError, match="accumulate is 4, but DeepSpeed's configuration has 1"):
        accel.Stepper(zero.engine, accumulate=4)
    with pytest.raises(accel.ArgumentError, match="does not step this optimizer"):
        accel.Stepper(zero.engine, ddp.optimizer)
    with pytest.raises(accel.ArgumentError, match="another optimizer"):
        accel.Stepper(ddp.wrapped, ddp.optimizer, scheduler=torch.optim.lr_scheduler.StepLR(zero.optimizer, 1))


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ParameterList(torch.zeros(2) for _ in range(3))
        self.heads[2].requires_grad = False

    def forward(self, task):
        return self.heads[task].sum()


def with_heads(strategy, **options):
    if strategy == "fsdp2":
        skip_unless_fsdp2_runs()
    return accel.distribute(Heads, lambda model: torch.optim.SGD(model.parameters(), 1.0), strategy, **options)


@pytest.mark.accel("cpu", "npu", ranks=2)
@pytest.mark.parametrize("strategy", ["fsdp2", "zero1", "zero2"])
def test_ranks_that_use_different_parameters_are_right_or_refused(strategy):
    model, stepper = with_heads(strategy)
    if hasattr(model, "set_reduce_scatter_unused_params"):
        stepper.step(model(accel.rank()))
        assert [each.tolist() for each in weights(model).values()] == [[-0.5] * 2, [-0.5] * 2, [0] * 2]
    else:
        with pytest.raises(accel.ShardingError, match="reached different parameters"):
            stepper.step(model(accel.rank()))


@pytest.mark.accel("cpu", ranks=2)
def test_ddp_never_updates_from_gradients_that_it_has_not_averaged():
    model, stepper = with_heads("ddp", accumulate=2, options={"find_unused_parameters": True})
    with stepper.forward():
        assert [stepper.step(model(0) * accel.rank()) for _ in range(2)] == [False, True]
    assert model.module.heads[0].tolist() == [-0.5] * 2
    first, second = model(0), model(0)
    stepper.step(first)
    for loss in (second, model.module(0)):
        with pytest.raises(accel.ShardingError, match="DDP would not average"):
            stepper.step(loss)
    model.module.heads[2].requires_grad = True
    with pytest.raises(accel.ShardingError, match=r"heads\.2 was unfrozen"):
        stepper.step(model(0))


@pytest.mark.accel("cpu", ranks=2)
@pytest.mark.filterwarnings("ignore:An update was skipped")
def test_deepspeed_without_zero_skips_too():
    training = Training.of_small_model("zero0")
    stepper = accel.Stepper(training.engine)
    assert [stepper.step((training.engine(batch(0)) - 1).square().mean() * each) for each in (math.nan, 1)] == [
        False,
        True,
    ]
    assert_close(weights(training.model), reference_history(1)[-1])


def test_bad_losses_and_options_are_refused():
    model = small_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for options in ({"clip": 0}, {"accumulate": 0}, {"dtype": torch.int8}):
        with pytest.raises(accel.ArgumentError, match=next(iter(options))):
            accel.Stepper(model, optimizer, **options)
    stepper = accel.Stepper(model, optimizer)
    for loss in (model(batch(0)), 1.5, torch.tensor(1.5)):
        with pytest.raises(accel.ArgumentError, match="one element that requires a gradient"):
            stepper.step(loss)
    with pytest.raises(accel.AccelError, match="no gradient"):
        stepper.step(small_model()(batch(0)).sum())
    with (
        pytest.warns(accel.AccelWarning, match="skipped"),
        pytest.raises(accel.AccelError, match="50 updates in a row"),
    ):
        while not stepper.step(model(batch(0)).sum() * math.nan):
            pass
    with pytest.raises(accel.ArgumentError, match="float16 weights"):
        accel.Stepper(model.half(), optimizer)


def test_stepping_inside_forward_uses_the_new_weights():
    layer = nn.Linear(1, 1, bias=False)
    nn.init.ones_(layer.weight)
    stepper = accel.Stepper(layer, torch.optim.SGD(layer.parameters(), 0.5), dtype=torch.bfloat16)
    with stepper.forward():
        stepper.step(layer(torch.ones(1)))
        assert layer(torch.ones(1)).item() == 0.5


def test_sparse_gradients_are_clipped():
    table = nn.Embedding(3, 1, sparse=True, _weight=torch.zeros(3, 1))
    stepper = accel.Stepper(table, torch.optim.SGD(table.parameters(), 1.0), clip=1.0)
    stepper.step(table(torch.tensor([0] * 3 + [2] * 4)).sum())
    assert stepper.grad_norm == 5 and table.weight.view(-1).tolist() == pytest.approx([-0.6, 0, -0.8])
