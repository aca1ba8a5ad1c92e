"""Putting a model that was built on the host under DeepSpeed's ZeRO."""

from __future__ import annotations

import contextlib
import copy
import inspect
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from accel.device.binding import get_device
from accel.errors import ArgumentError, require_extra
from accel.sharding.internals import deepspeed_module
from accel.sharding.optimizer_state import is_elementwise
from accel.sharding.zero import is_partitioned

_MOST_BUCKET_ELEMENTS = 200_000_000
_SET_BY_ARGUMENTS = {
    "zero_optimization.stage": "strategy",
    "gradient_accumulation_steps": "accumulate",
    "gradient_clipping": "clip",
    "bf16.enabled": "dtype",
    "fp16.enabled": "dtype",
    "optimizer": "make_optimizer",
    "scheduler": "make_scheduler",
}


def import_deepspeed() -> Any:
    with require_extra("deepspeed"):
        import deepspeed
    if get_device().type == "cpu":  # Only inference uses this kernel, which takes minutes to compile.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # DeepSpeed calls collectives by names that torch has deprecated, on every step.
    warnings.filterwarnings("ignore", "`torch.distributed", FutureWarning)
    return deepspeed


def make_config(
    model: nn.Module, stage: int, dtype: torch.dtype, accumulate: int, clip: float | None, options: Mapping[str, Any]
) -> dict[str, Any]:
    """DeepSpeed's configuration, with the user's ``options`` on top."""
    bucket = min(_MOST_BUCKET_ELEMENTS, max(1024, sum(each.numel() for each in model.parameters())))
    zero = {"stage": stage, "reduce_bucket_size": bucket}  # The default takes 2 GB, whatever the model.
    if get_device().type == "cpu":  # There, some releases use small parameters before they have arrived.
        zero["stage3_param_persistence_threshold"] = 0
    config: dict[str, Any] = {
        "gradient_accumulation_steps": accumulate,
        "gradient_clipping": clip or 0.0,
        "zero_optimization": zero,
        "zero_force_ds_cpu_optimizer": False,
        "bf16": {"enabled": dtype is torch.bfloat16, "check_grad_overflow": True},
        "fp16": {"enabled": dtype is torch.float16, "hysteresis": 1, "loss_scale_window": 2000},  # As torch's scaler.
        "steps_per_print": 2**62,
    }
    if "train_batch_size" not in options:
        config["train_micro_batch_size_per_gpu"] = 1  # DeepSpeed demands one, for the rates that it reports.
    _merge(config, options)
    if stage == 3:
        _refuse_faulty_fetch(config["zero_optimization"])
    return config


def _refuse_faulty_fetch(zero: Mapping[str, Any]) -> None:
    """DeepSpeed 0.16.0 and 0.17.6 have this fault, and 0.20.4 does not. For those between, only the source tells."""
    if zero.get("stage3_use_all_reduce_for_fetch_params") or zero.get("use_all_reduce_for_fetch_params"):
        source = inspect.getsource(deepspeed_module("runtime.zero.partition_parameters"))
        if "start_param += param.ds_numel\n" in source:
            raise ArgumentError(
                "With stage3_use_all_reduce_for_fetch_params, this DeepSpeed adds the padding of one parameter, which "
                "is uninitialised memory, to the next. Take it out of options, or upgrade DeepSpeed."
            )


def _merge(config: dict[str, Any], options: Mapping[str, Any], prefix: str = "") -> None:
    for key, value in options.items():
        if (argument := _SET_BY_ARGUMENTS.get(prefix + key)) and value != config.get(key):
            raise ArgumentError(f"options sets {prefix}{key}, which {argument} decides. Take it out of options.")
        if isinstance(value, Mapping) and isinstance(config.get(key), dict):
            _merge(config[key], value, f"{prefix}{key}.")
        else:
            config[key] = copy.deepcopy(value)


def partition(model: nn.Module, config: dict[str, Any], dtype: torch.dtype) -> None:
    """For stage 3: send rank 0's parameters to the cards one at a time, each rank keeping its shard.

    Building inside ``zero.Init`` would need no room on the host. But there, what a model does to its layers once they
    exist, such as ``self.apply(init)``, meets empty placeholders and is lost in silence.
    """
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(dtype)
    import_deepspeed().zero.Init(module=model, config_dict_or_path=config)


@contextlib.contextmanager
def showing_shapes(model: nn.Module) -> Iterator[None]:
    """Give ZeRO-3's placeholders their shapes, so that a rule such as "decay where ``p.dim() > 1``" holds."""
    placeholders: list[tuple[Any, torch.Tensor]] = [(p, p.data) for p in model.parameters() if is_partitioned(p)]
    try:
        for parameter, data in placeholders:
            parameter.data = data.new_zeros(()).expand(parameter.ds_shape)
        yield
    finally:
        for parameter, data in placeholders:
            parameter.data = data


def start_engine(model: nn.Module, optimizer: torch.optim.Optimizer, config: dict[str, Any]) -> Any:
    is_deepspeeds = type(optimizer).__module__.startswith("deepspeed.")
    if not config.setdefault("zero_allow_untested_optimizer", is_elementwise(optimizer)) and not is_deepspeeds:
        raise ArgumentError(
            f"ZeRO steps flat slices of the weights, and {type(optimizer).__name__} may need their shapes. Use "
            '"ddp" or "fsdp2". If it treats each element alone, pass options={"zero_allow_untested_optimizer": True}.'
        )
    if not all(any(each.requires_grad for each in group["params"]) for group in optimizer.param_groups):
        raise ArgumentError(
            "One of the optimizer's groups has only frozen parameters, which ZeRO cannot take. Drop it."
        )
    optimizer.state.clear()  # Adagrad has already made state for the parameters, which ZeRO replaces.
    buffers = [
        (module, name, each.data) for module in model.modules() for name, each in module.named_buffers("", False)
    ]
    engine = import_deepspeed().initialize(model=model, optimizer=optimizer, config=config)[0]
    for module, name, before in buffers:
        # Some releases round buffers to 16 bits, which ruins rotary frequencies. Batch norm's must match its weight.
        weight = module.weight if isinstance(module, nn.modules.batchnorm._NormBase) else None
        matches_weight = weight is not None and before.is_floating_point()
        setattr(module, name, before.to(weight.dtype) if weight is not None and matches_weight else before)
    return engine
