"""Trains a Llama with FSDP2, as people write it for CUDA. docs/guide.md ports a copy of it."""

import argparse
import os

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

SIZES = {
    "tiny": {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2},
    "7b": {"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32},
}


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="tiny")
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--steps", type=int, default=20)
    return parser.parse_args()


def make_model(size):
    heads = max(2, SIZES[size]["hidden_size"] // 128)
    model = LlamaForCausalLM(LlamaConfig(**SIZES[size], num_attention_heads=heads, use_cache=False))
    return model


def make_batch(model, length):
    """Counting, from a random start."""
    vocabulary = model.config.vocab_size
    return (torch.randint(vocabulary, (1, 1)) + torch.arange(length)) % vocabulary


def train(size, length, steps):
    torch.manual_seed(0)
    model = make_model(size)
    for unit in (*model.model.layers, model):
        fully_shard(unit)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    torch.manual_seed(dist.get_rank())
    losses = []
    for _ in range(steps):
        tokens = make_batch(model, length).cuda()
        with torch.autocast("cuda", dtype=torch.bfloat16):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    args = parse_arguments()
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    losses = train(args.size, args.tokens, args.steps)
    if dist.get_rank() == 0:
        print(f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f}.")
    dist.destroy_process_group()
