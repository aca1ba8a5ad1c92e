"""Before release 1.24, Gaudi's collectives can sum but not average."""

import sys

import torch
import torch.distributed as dist

import accel

FIXED = "--fixed" in sys.argv
accel.init_distributed(force=True)
device = accel.get_device()

loss = torch.tensor(float(accel.rank()), device=device)
if FIXED:
    loss = accel.all_reduce(loss, "mean")
else:
    dist.all_reduce(loss, dist.ReduceOp.AVG)
assert loss.item() == (accel.world_size() - 1) / 2
