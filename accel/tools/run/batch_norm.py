"""``SyncBatchNorm`` from ordinary ops, since the kernels that torch uses for it are CUDA's."""

import importlib
from typing import Any

import torch
import torch.distributed as dist

from accel.tools.run import journal
from accel.tools.run.patching import Function, replace


def _forward(original: Function, layer: Any, input: torch.Tensor) -> torch.Tensor:
    group = layer.process_group or dist.group.WORLD
    if not (layer.training and dist.is_initialized() and dist.get_world_size(group) > 1):
        return original(layer, input)
    journal.record("SyncBatchNorm -> ordinary ops and all_reduce")
    layer._check_input_dim(input)
    add_up = importlib.import_module("torch.distributed.nn.functional").all_reduce  # This one has a gradient.
    across, per_channel = [0, *range(2, input.dim())], [-1] + [1] * (input.dim() - 2)
    with torch.autocast(input.device.type, enabled=False):
        values = input.float()
        own_count = values.new_full((1,), values.numel() // values.shape[1])
        sums = add_up(torch.cat([values.sum(across), own_count]), group=group)
        count = sums[-1].detach()
        mean = sums[:-1] / count
        centred = values - mean.view(per_channel)
        variance = add_up(centred.square().sum(across), group=group) / count
        output = centred * (variance + layer.eps).rsqrt().view(per_channel)
        if layer.weight is not None:
            output = output * layer.weight.view(per_channel)
        if layer.bias is not None:
            output = output + layer.bias.view(per_channel)
        if layer.track_running_stats:
            _track(layer, mean.detach(), variance.detach() * count / (count - 1))
    return output.to(input.dtype)


def _track(layer: Any, mean: torch.Tensor, variance: torch.Tensor) -> None:
    layer.num_batches_tracked.add_(1)
    share = 1 / layer.num_batches_tracked.item() if layer.momentum is None else layer.momentum
    for running, new in ((layer.running_mean, mean), (layer.running_var, variance)):
        running.lerp_(new.to(running.dtype), share)


def install() -> None:
    if dist.is_available():
        replace(torch.nn.SyncBatchNorm, "forward", _forward)
        # All that this does is to refuse the CPU.
        replace(torch.nn.parallel.DistributedDataParallel, "_passing_sync_batchnorm_handle", lambda *args: None)
