"""A Llama job as its users write one, with no word of accel, for bench_preflight.py. It needs only a configuration."""

import argparse
import os

import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM

SIZES = {  # Hidden size, feed-forward size, layers, heads and key heads.
    "small": (256, 704, 4, 4, 2),
    "7b": (4096, 11008, 32, 32, 32),
    "70b": (8192, 28672, 80, 64, 8),
}

parser = argparse.ArgumentParser()
parser.add_argument("way", choices=("ddp", "fsdp2", "zero1", "zero2", "zero3", "lora"))
parser.add_argument("size", choices=SIZES)
parser.add_argument("--tokens", type=int, default=4096)
parser.add_argument("--steps", type=int, default=1000)
args = parser.parse_args()

hidden, feed_forward, layers, heads, key_heads = SIZES[args.size]
config = LlamaConfig(
    vocab_size=2000 if args.size == "small" else 32000,
    hidden_size=hidden,
    intermediate_size=feed_forward,
    num_hidden_layers=layers,
    num_attention_heads=heads,
    num_key_value_heads=key_heads,
    max_position_embeddings=args.tokens,
    use_cache=False,
)


def build(dtype=torch.float32):
    model = LlamaForCausalLM(config).to(dtype)
    model.gradient_checkpointing_enable()
    return model.train()


def batches():
    for _ in range(args.steps):
        yield torch.randint(config.vocab_size, (1, args.tokens)).cuda()


def with_torch():
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    dist.init_process_group("nccl")
    model = build()
    if args.way == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model.cuda())
    else:
        for unit in (*model.model.layers, model):
            fully_shard(unit, mp_policy=MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32))
    optimizer = torch.optim.AdamW(model.parameters())
    for tokens in batches():
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        print(loss.item())


def with_deepspeed():
    import deepspeed

    settings = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "gradient_clipping": 1.0,
        "zero_optimization": {"stage": int(args.way[-1]), "reduce_bucket_size": hidden * hidden},
    }
    deepspeed.init_distributed()
    with deepspeed.zero.Init(config_dict_or_path=settings, enabled=args.way == "zero3"):
        model = build(torch.bfloat16)
    engine = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=settings)[0]
    for tokens in batches():
        loss = engine(tokens, labels=tokens).loss
        engine.backward(loss)
        engine.step()
        print(loss.item())


def with_trainer():
    from peft import LoraConfig, get_peft_model
    from transformers import Trainer, TrainingArguments

    model = get_peft_model(build(torch.bfloat16), LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(config.vocab_size, (512, args.tokens))]
    settings = TrainingArguments(
        "lora-run", per_device_train_batch_size=1, bf16=True, max_steps=args.steps, save_steps=2, report_to=[]
    )
    Trainer(model, settings, train_dataset=rows).train()


torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
{"ddp": with_torch, "fsdp2": with_torch, "lora": with_trainer}.get(args.way, with_deepspeed)()
if dist.get_rank() == 0:
    print(f"peak {torch.cuda.max_memory_allocated()}.")
dist.destroy_process_group()
