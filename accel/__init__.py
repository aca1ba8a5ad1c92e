"""One PyTorch training script for NVIDIA GPUs, Intel Gaudi, Huawei Ascend and CPU.

Names load on first use, so importing accel imports no torch and takes no device. It sets a variable only where
``import torch`` would fail without it.
"""

import importlib
from typing import TYPE_CHECKING

from accel_backends.built_in import prepare_imports as _prepare_imports

_prepare_imports()  # The program's own `import torch` may come next.

__version__ = "0.1.0"

_MODULES = {
    "device": "device_count device_name get_backend get_device hardware_name set_device to_device",
    "distributed.broadcast": "broadcast_data",
    "distributed.reduce": "all_reduce",
    "distributed.startup": "init_distributed",
    "distributed.waiting": "barrier rank_0_first",
    "ema.average": "EMA",
    "ema.power": "PowerEMA",
    "ema.teacher": "moving_average",
    "errors": "AccelError AccelWarning ArgumentError DeviceError DistributedError MissingExtraError ShardingError "
    "StateError",
    "metrics": "LossLogger",
    "ranks": "is_local_rank_0 is_rank_0 local_rank local_world_size print0 print_in_rank rank world_size",
    "runtime": "autocast compile empty_cache grad_scaler mark_step memory_stats preferred_dtype supports synchronize",
    "seeding": "get_rng_state seed_worker set_rng_state set_seed",
    "sharding.gathering": "check_sharding full_shape gathered",
    "sharding.parameters": "count_parameters get_trainable_state_dict print_trainable_parameters",
    "sharding.saving": "save",
    "sharding.wrappers": "unwrap_model",
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names.split()}
_PACKAGES = ("data", "hf", "nn")

if TYPE_CHECKING:
    from accel import data as data
    from accel import hf as hf
    from accel import nn as nn
    from accel.device import device_count as device_count
    from accel.device import device_name as device_name
    from accel.device import get_backend as get_backend
    from accel.device import get_device as get_device
    from accel.device import hardware_name as hardware_name
    from accel.device import set_device as set_device
    from accel.device import to_device as to_device
    from accel.distributed.broadcast import broadcast_data as broadcast_data
    from accel.distributed.reduce import all_reduce as all_reduce
    from accel.distributed.startup import init_distributed as init_distributed
    from accel.distributed.waiting import barrier as barrier
    from accel.distributed.waiting import rank_0_first as rank_0_first
    from accel.ema.average import EMA as EMA
    from accel.ema.power import PowerEMA as PowerEMA
    from accel.ema.teacher import moving_average as moving_average
    from accel.errors import AccelError as AccelError
    from accel.errors import AccelWarning as AccelWarning
    from accel.errors import ArgumentError as ArgumentError
    from accel.errors import DeviceError as DeviceError
    from accel.errors import DistributedError as DistributedError
    from accel.errors import MissingExtraError as MissingExtraError
    from accel.errors import ShardingError as ShardingError
    from accel.errors import StateError as StateError
    from accel.metrics import LossLogger as LossLogger
    from accel.ranks import is_local_rank_0 as is_local_rank_0
    from accel.ranks import is_rank_0 as is_rank_0
    from accel.ranks import local_rank as local_rank
    from accel.ranks import local_world_size as local_world_size
    from accel.ranks import print0 as print0
    from accel.ranks import print_in_rank as print_in_rank
    from accel.ranks import rank as rank
    from accel.ranks import world_size as world_size
    from accel.runtime import autocast as autocast
    from accel.runtime import compile as compile
    from accel.runtime import empty_cache as empty_cache
    from accel.runtime import grad_scaler as grad_scaler
    from accel.runtime import mark_step as mark_step
    from accel.runtime import memory_stats as memory_stats
    from accel.runtime import preferred_dtype as preferred_dtype
    from accel.runtime import supports as supports
    from accel.runtime import synchronize as synchronize
    from accel.seeding import get_rng_state as get_rng_state
    from accel.seeding import seed_worker as seed_worker
    from accel.seeding import set_rng_state as set_rng_state
    from accel.seeding import set_seed as set_seed
    from accel.sharding.gathering import check_sharding as check_sharding
    from accel.sharding.gathering import full_shape as full_shape
    from accel.sharding.gathering import gathered as gathered
    from accel.sharding.parameters import count_parameters as count_parameters
    from accel.sharding.parameters import get_trainable_state_dict as get_trainable_state_dict
    from accel.sharding.parameters import print_trainable_parameters as print_trainable_parameters
    from accel.sharding.saving import save as save
    from accel.sharding.wrappers import unwrap_model as unwrap_model
else:
    __all__ = sorted(_HOMES)

    def __getattr__(name):
        _prepare_imports()  # The program may have set its rank since, and most of these modules import torch.
        if name in _PACKAGES:
            return importlib.import_module(f"accel.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'accel' has no attribute {name!r}")
        globals()[name] = value = getattr(importlib.import_module(f"accel.{_HOMES[name]}"), name)
        return value

    def __dir__():
        return [*__all__, *_PACKAGES, "__version__"]
