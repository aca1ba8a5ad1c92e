"""Real DDP, DeepSpeed and FSDP2 around a small model, behind one face."""

import contextlib
import inspect

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import accel
from accel.nn import get_linear_layer, init_method_normal

SCHEMES = ["plain", "ddp", "zero0", "zero1", "zero2", "zero3", "zero3-persistent", "zero3-offload", "fsdp2"]
SHARDED = ["zero3", "zero3-persistent", "fsdp2"]


def _waits_for_the_last_gather_only():
    from deepspeed.runtime.zero import partition_parameters

    return "launch_handles[-1].wait()" in inspect.getsource(partition_parameters)


def zero_config(scheme="zero3", dtype=torch.float32, settings=None, **zero):
    """``settings`` go to the top level of the configuration, and the other keywords to its ZeRO section."""
    zero = {"stage": int(scheme[4]), "reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000, **zero}
    if scheme != "zero3-persistent":
        zero["stage3_param_persistence_threshold"] = 0
    elif accel.get_device().type == "cpu" and accel.world_size() > 1 and _waits_for_the_last_gather_only():
        pytest.skip("on CPU this DeepSpeed uses persistent parameters before they have arrived")
    if scheme == "zero3-offload":
        zero["offload_param"] = {"device": "cpu"}
    return {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
        "gradient_clipping": 0.0,
        "bf16": {"enabled": dtype is torch.bfloat16},
        "zero_force_ds_cpu_optimizer": False,
        **(settings or {}),
    }


def building(scheme, dtype=torch.float32, **zero):
    """The context to construct a model in."""
    accel.init_distributed(force=True)
    if not scheme.startswith("zero3"):
        return contextlib.nullcontext()
    import deepspeed

    return deepspeed.zero.Init(config_dict_or_path=zero_config(scheme, dtype, **zero))


def small_model(seed=0):
    """Sizes that divide by neither 2 nor 3, and a last bias that is smaller than the world."""
    accel.set_seed(seed)
    init = init_method_normal(0.3)
    return nn.Sequential(get_linear_layer(7, 5, init), nn.Tanh(), get_linear_layer(5, 1, init))


def batch(step):
    """The same on every rank, so that averaging gradients changes nothing and one process is the reference."""
    return torch.randn(4, 7, generator=torch.Generator().manual_seed(step))


def skip_unless_fsdp2_runs():
    if accel.get_backend().name == "cpu" and not hasattr(torch.cpu.Stream, "record_event"):
        pytest.skip(f"FSDP2 does not run on CPU in torch {torch.__version__}")


def shard_with_fsdp2(model, mesh_shape=None, mesh=None, **options):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    skip_unless_fsdp2_runs()
    names = ("replicate", "shard") if mesh_shape else None
    mesh = mesh or init_device_mesh(accel.get_device().type, mesh_shape or (accel.world_size(),), mesh_dim_names=names)
    for module in (next(model.children(), model), model):
        if not hasattr(module, "reshard"):
            fully_shard(module, mesh=mesh, **options)
            if accel.get_backend().name == "hpu":  # Gaudi has no AVG before 1.24.
                module.set_force_sum_reduction_for_comms(True)
    return model


class Training:
    def __init__(self, model, scheme, dtype=torch.float32, lr=0.1, **options):
        self.model = self.wrapped = model
        self.dtype, self.engine = dtype, None
        accel.init_distributed(force=True)
        if not scheme.startswith("zero"):
            model.to(dtype)
        if scheme == "fsdp2":
            shard_with_fsdp2(model, **options)
        elif scheme == "ddp":
            self.wrapped = nn.parallel.DistributedDataParallel(model)
        self.optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=lr)
        if scheme.startswith("zero"):
            import deepspeed

            config = zero_config(scheme, dtype, **options)
            self.engine = self.wrapped = deepspeed.initialize(model=model, optimizer=self.optimizer, config=config)[0]

    @classmethod
    def of_small_model(cls, scheme, dtype=torch.float32, lr=0.1, **options):
        with building(scheme, dtype, **options):
            model = small_model()
        return cls(model, scheme, dtype, lr, **options)

    def stop_learning(self):
        """A step must then change nothing, unless the optimizer's copy of a weight is wrong."""
        for group in self.optimizer.param_groups:
            group["lr"] = 0.0

    def output(self, step=0):
        with torch.no_grad():
            return self.wrapped(accel.to_device(batch(step).to(self.dtype))).float().cpu()

    def step(self, step):
        loss = (self.wrapped(accel.to_device(batch(step).to(self.dtype))).float() - 1).square().mean()
        if self.engine:
            self.engine.backward(loss)
            self.engine.step()
        else:
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        accel.mark_step()


def weights(model):
    named = dict(model.named_parameters())
    with accel.gathered(*named.values()) as wholes:
        return {name: whole.detach().to("cpu", copy=True) for name, whole in zip(named, wholes, strict=True)}


def reference_history(steps, lr=0.1):
    """small_model's weights before training and after each step, in float64 in one process."""
    model = small_model().cpu().double()
    optimizer, history = torch.optim.SGD(model.parameters(), lr=lr), []
    for step in range(steps + 1):
        history.append({name: value.clone() for name, value in model.state_dict().items()})
        optimizer.zero_grad()
        (model(batch(step).double()) - 1).square().mean().backward()
        optimizer.step()
    return history


def assert_close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(dict(actual), dict(expected), atol=tolerance, rtol=tolerance, check_dtype=False)


def averaged(history, decays):
    average = history[0]
    for state, decay in zip(history[1:], decays, strict=True):
        average = {name: decay * average[name] + (1 - decay) * state[name] for name in state}
    return average


def fill(model, value):
    with accel.gathered(*model.parameters(), write=True) as wholes:
        for whole in wholes:
            whole.fill_(value)


def assert_every_call_is_right(training, folder, tolerance=1e-5):
    """Average, export, save, swap and edit a fresh ``small_model``, and compare with one process in float64."""
    model, history = training.model, reference_history(2)
    expected, ema = averaged(history, [0.5, 0.5]), accel.EMA(training.wrapped, 0.5, master_weights=True)
    for step in range(2):
        training.step(step)
        ema.update()
    live, plain = weights(model), small_model().cpu()
    assert accel.count_parameters(model) == (46, 46)
    assert_close(ema.full_state_dict(all_ranks=True), expected, tolerance)
    assert_close(accel.get_trainable_state_dict(model, all_ranks=True), history[-1], tolerance)
    ema.save(folder)
    elsewhere = accel.EMA(plain)
    elsewhere.load(folder)
    elsewhere.copy_to(plain)
    assert_close(plain.state_dict(), expected, tolerance)
    training.output()
    with ema.applied():
        torch.testing.assert_close(training.output(), plain(batch(0)), atol=tolerance, rtol=tolerance)
    training.stop_learning()
    with accel.gathered(model[0].bias, model[2].weight, write=True) as (bias, weight):
        if accel.is_rank_0():
            bias.fill_(2)
            weight.fill_(3)
    training.step(2)
    assert_close(weights(model), {**live, "0.bias": torch.full((5,), 2), "2.weight": torch.full((1, 5), 3)}, 0)
    ema.copy_to(model)
    training.step(3)
    assert_close(weights(model), expected, tolerance)


@contextlib.contextmanager
def no_collectives():
    """Fail if any process group is used. torch's profiler sees every c10d op, whoever calls it."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        yield profile
    assert not [event.name for event in profile.events() if "c10d" in event.name]


class Watching(TorchDispatchMode):
    """Lists the ops of a block, and calls ``before`` with each one's name."""

    def __init__(self, before=str):
        super().__init__()
        self.calls, self._before = [], before

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls.append((op.overloadpacket.__name__, args))
        self._before(op.overloadpacket.__name__)
        return op(*args, **(kwargs or {}))
