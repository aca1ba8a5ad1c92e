"""Building a model, and wrapping it for one of the strategies."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from accel.device.binding import get_device
from accel.device.runtime import training_dtype
from accel.distributed.communicator import Communicator
from accel.distributed.startup import init_distributed
from accel.errors import ArgumentError, require_choice
from accel.sharding import torch_setup, zero_setup
from accel.training import building
from accel.training.engines import Settings
from accel.training.stepper import Stepper, check_settings

_ZERO_STAGES = {"zero1": 1, "zero2": 2, "zero3": 3}


def distribute(
    make_model: Callable[[], nn.Module],
    make_optimizer: Callable[[nn.Module], torch.optim.Optimizer],
    strategy: str,
    *,
    dtype: torch.dtype | None = None,
    accumulate: int = 1,
    clip: float | None = None,
    make_scheduler: Callable[[torch.optim.Optimizer], Any] | None = None,
    init: Callable[[nn.Module], object] | None = None,
    blocks: Callable[[nn.Module], bool] | None = None,
    options: Mapping[str, Any] | None = None,
    skip_nonfinite: bool = True,
    reduce_every_pass: bool | None = None,
) -> tuple[nn.Module, Stepper]:
    """Build a model on the host, spread it over the ranks' cards, and make its ``Stepper``.

    Every rank must call. It starts the process group if there is none, also in a single process. All ranks begin with
    rank 0's weights. Under ``"fsdp2"`` and ``"zero3"`` no card holds the whole model at any time.

    Args:
        make_model: Returns the model, on the CPU. For one that the host cannot hold, it returns the model on the meta
            device, and ``init`` gives the values.
        make_optimizer: Is given the model, and returns its optimizer. The parameters have their full shapes.
        strategy: ``"ddp"``, ``"fsdp2"``, ``"zero1"``, ``"zero2"`` or ``"zero3"``.
        dtype: What to compute in, by default ``preferred_dtype()``. The optimizer steps float32 weights.
        accumulate: As for ``Stepper``.
        clip: As for ``Stepper``.
        make_scheduler: Is given the optimizer, and returns a scheduler of its learning rate.
        init: Is given the model once it is sharded, and sets its values with ``accel.nn.init_model``,
            ``accel.load_checkpoint`` or ``accel.gathered``.
        blocks: Says whether a module is one that FSDP2 gathers as a unit. By default those are the members of the
            model's outermost ``ModuleList``, ``ModuleDict`` or ``Sequential``. Other strategies ignore it.
        options: Keywords for ``DistributedDataParallel`` or ``fully_shard``, or entries for DeepSpeed's configuration.
        skip_nonfinite: As for ``Stepper``.
        reduce_every_pass: As for ``Stepper``.

    Returns:
        The wrapped model, which is the one to call, and its ``Stepper``.

    Raises:
        ArgumentError: An argument is invalid or contradicts ``options``, the ranks built different models, a tensor
            from the meta device got no values, or ZeRO cannot run this optimizer.
        MissingExtraError: ZeRO was asked for, and DeepSpeed is not installed.
        DeviceError: The device lacks ``dtype``, or this torch has no FSDP2 for it.
    """
    require_choice("strategy", strategy, ("ddp", "fsdp2", *_ZERO_STAGES))
    check_settings(Settings(dtype, accumulate, clip, skip_nonfinite, reduce_every_pass))
    for name, maker in {"make_model": make_model, "make_optimizer": make_optimizer}.items():
        if isinstance(maker, nn.Module) or not callable(maker):
            raise ArgumentError(
                f"{name} must be a function that builds one, not a {type(maker).__name__}. Use a lambda."
            )
    init_distributed(force=True)
    comm, stage, options = Communicator(), _ZERO_STAGES.get(strategy), options or {}
    comm.check_in("distribute", strategy)
    with comm.raise_on_all_ranks():
        dtype = training_dtype(dtype or getattr(options.get("mp_policy"), "param_dtype", None))
        if stage:
            zero_setup.import_deepspeed()
        elif strategy == "fsdp2":
            torch_setup.require_fsdp2()
        model = building.build(make_model)
        unset = building.give_memory(model, dtype if stage else torch.float32)
        if not stage or dtype is torch.float32:
            building.widen(model, frozen_too=dtype is torch.float32)
        if unset and init is None:
            raise ArgumentError(f"{unset[0]} is on the meta device, and has no values. Pass init= to set them.")
        config = zero_setup.make_config(model, stage, dtype, accumulate, clip, options) if stage else {}
    building.require_same_shapes(model, comm)

    building.place_buffers(model, comm)
    if strategy == "fsdp2":
        torch_setup.shard_with_fsdp2(model, dtype, blocks, options)
    elif strategy == "zero3":
        zero_setup.partition(model, config, dtype)
    else:
        model.to(get_device())
    if init is not None:
        building.initialise(model, init, unset, comm)

    with comm.raise_on_all_ranks(), zero_setup.showing_shapes(model):
        optimizer = make_optimizer(model)
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise ArgumentError(f"make_optimizer returned a {type(optimizer).__name__}. Return one torch optimizer.")
    # DeepSpeed drops empty groups, and a checkpoint's groups must match under every strategy.
    optimizer.param_groups[:] = [group for group in optimizer.param_groups if group["params"]]
    if stage:
        model = zero_setup.start_engine(model, optimizer, config)
    elif strategy == "ddp":
        model = torch_setup.wrap_in_ddp(model, options)
    return model, Stepper(
        model,
        optimizer,
        dtype=dtype,
        accumulate=accumulate,
        clip=clip,
        scheduler=make_scheduler(optimizer) if make_scheduler else None,
        skip_nonfinite=skip_nonfinite,
        reduce_every_pass=reduce_every_pass,
    )
