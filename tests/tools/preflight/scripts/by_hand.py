"""It has no optimizer and no module, accumulates gradients, and searches for a batch size that fits."""

import torch
from accelerate.utils import find_executable_batch_size

WIDTH = 1024
weight = torch.randn(WIDTH, WIDTH, device="cuda", requires_grad=True)


@find_executable_batch_size(starting_batch_size=2**25)  # 128 GiB.
def train(rows):
    torch.empty(rows, WIDTH, device="cuda")
    for step in range(100):
        for _ in range(4):
            (torch.ones(2, WIDTH, device="cuda") @ weight).mean().backward()
        weight.data -= weight.grad
        weight.grad = None
        with open("steps", "a") as log:
            log.write(f"{step}\n")


train()
