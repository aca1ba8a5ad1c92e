"""DeepSpeed's expert parallelism, under which ranks hold different experts under the same names.

``deepspeed.moe.layer.MoE`` has a module for each local expert. AutoEP stacks them along dimension 0 of one parameter.
"""

import re
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from accel.errors import AccelWarning, ShardingError
from accel.launch import ranks
from accel.sharding.internals import deepspeed_module, private, unknown_version
from accel.sharding.wrappers import plain_modules

EXPERT_LIST = "deepspeed_experts"  # The ModuleList of a layer's local experts.
_UNDECIDED = "DeepSpeed has not yet decided which experts this rank holds."
_ASSUMED = "accel assumes its default order. With another order, do this after deepspeed.initialize()."


class ExpertGroup(NamedTuple):
    """The ranks that hold a layer's experts between them. ``deepspeed.initialize`` makes the process groups."""

    name: str
    size: int

    def _process_group(self, getter: str) -> Any:
        return private(deepspeed_module("utils.groups"), getter)().get(self.name)

    @property
    def _is_whole_job(self) -> bool:
        return self.size == ranks.world_size()

    def replicas(self) -> Any:
        """The group of the ranks that hold the same experts as this one, if it exists yet."""
        return self._process_group("_get_expert_data_parallel_group_dict")

    def peers(self) -> Any:
        """The group of the ranks that hold the other experts."""
        group = self._process_group("_get_expert_parallel_group_dict")
        if group is None and not (self._is_whole_job and ranks.active_dist()):
            raise ShardingError(f"{_UNDECIDED} Call deepspeed.initialize() first.")
        return group or torch.distributed.group.WORLD

    def rank(self) -> int:
        """This rank's position among its peers."""
        if (group := self._process_group("_get_expert_parallel_group_dict")) is not None:
            return torch.distributed.get_rank(group)
        if not self._is_whole_job:
            warnings.warn(f"{_UNDECIDED} {_ASSUMED}", AccelWarning, stacklevel=2)
        return ranks.rank() % self.size


def group_of(parameter: torch.Tensor) -> ExpertGroup | None:
    """None unless this is the weight of an expert, in a layer whose experts are spread over several ranks."""
    name = getattr(parameter, "group_name", None)
    if getattr(parameter, "allreduce", True) or name is None or deepspeed_module("utils.groups") is None:
        return None
    if not (match := re.fullmatch(r"ep_size_(\d+)", name)):
        raise unknown_version(f"it is an expert's, in a group called {name!r}")
    return ExpertGroup(name, int(match[1])) if int(match[1]) > 1 else None


def stack_group_of(parameter: torch.Tensor) -> ExpertGroup | None:
    """``group_of``, but only for a parameter that stacks this rank's experts."""
    is_stack = getattr(parameter, "ds_zero_placement_family", None) == "autoep_expert"
    return group_of(parameter) if is_stack or getattr(parameter, "is_expert_group", False) else None


def any_spread() -> bool:
    """Whether this process has a share of some layer's experts."""
    module = deepspeed_module("utils.groups")
    return module is not None and any(name != "ep_size_1" for name in module._get_expert_parallel_group_dict())


class Numbering:
    """Turns the names of a model's local experts into those of a model that has every expert."""

    def __init__(self, model: nn.Module) -> None:
        self._experts = dict(_local_experts(model)) if deepspeed_module("utils.groups") else {}

    def __call__(self, name: str) -> tuple[str, ExpertGroup | None]:
        match = re.match(rf"(.*?\b{EXPERT_LIST}\.)\d+\.", name) if self._experts else None
        if match is None or match[0] not in self._experts:
            return name, None
        number, group = self._experts[match[0]]
        return f"{match[1]}{number}.{name[match.end() :]}", group


def _local_experts(model: nn.Module) -> Iterator[tuple[str, tuple[int, ExpertGroup]]]:
    """The prefix of each local expert's names, with its global number and its group."""
    for prefix, module in plain_modules(model):
        if type(module).__module__ == "deepspeed.moe.experts":
            experts = private(module, EXPERT_LIST)
            if group := next(filter(None, map(group_of, experts.parameters())), None):
                first = group.rank() * len(experts)
                for index in range(len(experts)):
                    yield f"{prefix}{EXPERT_LIST}.{index}.", (first + index, group)
