"""Before release 1.22, Gaudi cannot make a generator. Noise drawn on the host is also the same on every backend."""

import sys

import torch

import accel

FIXED = "--fixed" in sys.argv
device = accel.get_device()

if FIXED:
    noise = torch.randn(4, 4, generator=torch.Generator().manual_seed(0)).to(device)
else:
    noise = torch.randn(4, 4, generator=torch.Generator(device).manual_seed(0), device=device)
assert noise.std().item() > 0
