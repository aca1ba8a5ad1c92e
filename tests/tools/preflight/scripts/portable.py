"""A GPT under accel.distribute. It takes the strategy and the width, and prints its peak if it gets to its end."""

import sys

import torch
from torch import nn

import accel

strategy, width = sys.argv[1], int(sys.argv[2])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = accel.nn.RMSNorm(width)
        self.qkv = accel.nn.get_linear_layer(width, 3 * width, accel.nn.init_method_normal(0.02))
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Dropout(0.1), nn.Linear(4 * width, width))

    def forward(self, x):
        heads = self.qkv(self.norm(x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        return x + self.mlp(accel.nn.attention(*heads, causal=True).transpose(1, 2).flatten(2))


def train():
    model, stepper = accel.distribute(
        lambda: nn.Sequential(nn.Embedding(500, width), Block(), Block(), nn.Linear(width, 500)),
        lambda model: torch.optim.AdamW(model.parameters()),
        strategy,
        accumulate=2,
        clip=1.0,
    )
    ema = accel.EMA(model)
    for _ in range(6):
        tokens = accel.to_device(torch.randint(500, (2, 128)))
        with stepper.forward():
            loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1).float(), tokens.flatten())
        if stepper.step(loss):
            ema.update()
    return accel.memory_stats()


if __name__ == "__main__":
    accel.print0("peak", train()["peak"])
