"""Its assertions hold only if real data stays real. Each comment `finds:` names what its line must be reported for."""

import json
import math
import os

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import accel

device = accel.get_device()
COUNT = 3_000_000
array = np.arange(COUNT, dtype=np.float32) % 7
for data in (torch.from_numpy(array), torch.from_numpy(array).to(device), torch.arange(COUNT, device=device) % 7.0):
    assert (data * 2).cpu().double().sum().item() == 2 * array.sum(dtype=np.float64)
for place in ("cpu", device):
    assert torch.ones(COUNT, device=place).sum().item() == COUNT
    assert torch.ones(COUNT, device=place).zero_().add(2).mean().item() == 2
    assert abs(torch.randn(COUNT, device=place).std().item() - 1) < 0.01


class Model(nn.Module):
    def __init__(self, vectors):
        super().__init__()
        self.embedding = nn.Embedding.from_pretrained(vectors, freeze=False)
        self.large = nn.Parameter(torch.randn(2**15, 2**15) * 0.02)  # 4 GiB.
        self.router = nn.Linear(512, 8)
        self.register_buffer("triangle", torch.ones(512, 512).tril())

    def forward(self, tokens):
        x = self.embedding(tokens) @ self.large[:512, :512]
        chosen = self.router(x).topk(2).indices  # finds: routing
        counts = F.pad(chosen.flatten()[:, None] == torch.arange(8, device=device), (0, 0)).sum(0)
        assert counts.tolist() == [len(tokens) // 4] * 8  # finds: count
        return x


vectors = torch.full((1000, 512), 3.0)
model = Model(vectors).to(device)
assert vectors.mean().item() == 3
assert model.triangle.sum().item() == 512 * 513 / 2
optimizer = torch.optim.AdamW(model.parameters())
loader = torch.utils.data.DataLoader(torch.arange(64_000) % 1000, batch_size=2000, num_workers=1)

# Meta kernels alone would let these pass.
with pytest.raises(IndexError, match="1000 is out of range"):
    model.embedding(torch.tensor([1000], device=device))
with pytest.raises(RuntimeError, match="dtype"):
    model.large @ model.large.half()
with pytest.raises(RuntimeError):
    model.large @ model.router.weight

for step, tokens in enumerate(loader):
    tokens = tokens.to(device)
    if tokens.max() > 1000:  # Real, so no finding.
        raise ValueError
    x = model(tokens)
    loss = x.square().mean()
    assert x.isfinite().all()  # finds: control-flow
    assert x[x > 0].shape == (x.numel(),)  # finds: shape
    assert len(x[tokens < 10]) == 20
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    value = loss.item()  # finds: read
    print(json.dumps({"loss": value}), math.exp(value), f"{value:.3f}")
    if value * 2 < 0.1:  # finds: control-flow
        break
    with open(os.environ["STEP_LOG"], "a") as log:
        log.write(f"{step}\n")
