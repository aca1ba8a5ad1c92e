"""Indexing with a mask gives each batch a shape of its own. Gaudi waits for it, and in lazy mode compiles again."""

import sys

import torch

import accel

FIXED = "--fixed" in sys.argv
device = accel.get_device()

losses = torch.tensor([1.0, 3.0, 9.0], device=device)
real = torch.tensor([5, 7, -100], device=device) != -100
loss = (losses * real).sum() / real.sum() if FIXED else losses[real].mean()
assert loss.item() == 2
