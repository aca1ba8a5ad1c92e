"""Written for CUDA, it spawns its ranks, and does not fit a card of 32 GiB. Comments are as in values.py."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn

WIDTH = 2**15


def train(rank, ranks):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29511")
    dist.init_process_group("nccl", rank=rank, world_size=ranks)
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), nn.Linear(WIDTH, WIDTH, bias=False)).cuda()
    model = nn.parallel.DistributedDataParallel(model, device_ids=[rank], gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters())
    if "pipeline" in sys.argv:
        norm = nn.parallel.DistributedDataParallel(nn.BatchNorm1d(2).cuda())  # It broadcasts while being compiled.
        torch.compile(norm, backend="eager")(torch.ones(2, 2).cuda())
        dist.send(torch.ones(1).cuda(), 1)  # finds: refused
    texts = [None] * ranks
    dist.all_gather_object(texts, "x" * 2**22)
    assert len(texts[-1]) == 2**22
    for step in range(100):
        x = torch.randn(2 + step, WIDTH, device="cuda")
        loss = model(x).unfold(1, 2, 2).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()  # finds: wait


torch.multiprocessing.spawn(train, (4,), nprocs=4)
