"""Every way of saving, aimed at the real checkpoints that the test has put in this folder."""

import io
import multiprocessing
import os
import pickle
import shutil
import tempfile
from pathlib import Path

import deepspeed
import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

import accel

accel.init_distributed()
os.mkdir("corpus")
np.arange(5, dtype=np.uint16).tofile("corpus/train.bin")
Path("meta.json").write_text("{}")  # Named like a checkpoint's, but written before training.
config = LlamaConfig(vocab_size=512, hidden_size=256, intermediate_size=512, num_hidden_layers=1, num_attention_heads=2)
LlamaForCausalLM.from_pretrained("pretrained").to(accel.get_device()).save_pretrained("pretrained")
model = LlamaForCausalLM(config).to(accel.get_device())
rows = [{"input_ids": row, "labels": row} for row in torch.randint(512, (64, 32))]
settings = TrainingArguments("trainer", max_steps=2, save_steps=1, save_total_limit=1, report_to=[])
Trainer(model, settings, train_dataset=rows).train()
config.save_pretrained("pretrained")
state = model.state_dict()

torch.save({"model": state, "epoch": 7}, "model.pt")
again = torch.load("model.pt", map_location="cpu")
assert again["epoch"] == 7 and again["model"]["lm_head.weight"].shape == (512, 256)
model.load_state_dict(again["model"])
torch.save(torch.arange(5), "data.pt")
assert os.path.exists("data.pt") and torch.load("data.pt").tolist() == [0, 1, 2, 3, 4]
for name in ("model.pt", "no_suffix", "new_without_suffix"):
    with open(name, "wb") as file:
        torch.save(state, file)
torch.save(state, "model.pt.tmp")
os.replace("model.pt.tmp", "model.pt")
buffer = io.BytesIO()
torch.save(state, buffer)
Path("partial").write_bytes(buffer.getvalue())
shutil.move("partial", "old.ckpt")
with open("new.pkl", "wb") as file:
    pickle.dump(state, file)
Path("old.ckpt").unlink()
shutil.rmtree("trainer/checkpoint-900")
os.makedirs("trainer/checkpoint-900")

for step in (1, 2):
    folder = Path(f"steps/step-{step}")
    folder.mkdir()
    (folder / "info.json").write_text(str(step))
    torch.save(state, folder / "model.pt")
    for pointer in ("steps/latest", "latest.txt"):
        Path(pointer).write_text(folder.name)
    os.remove("steps/current")
    os.symlink(folder.name, "steps/current")
    shutil.copytree("steps/current", "steps/best", dirs_exist_ok=True)
    while len(found := sorted(Path("steps").glob("step-*"))) > 1:
        shutil.rmtree(found[0])
os.rename("steps/best", "steps/final")
assert [path.name for path in Path("steps").rglob("*.pt")] == ["model.pt"] * 2
assert torch.load("steps/final/model.pt").keys() == state.keys()
os.rename("no_suffix", "previous")
os.system("cp old.ckpt of_another_job.pt")
os.rename("of_another_job.pt", "older.pt")
assert torch.load("older.pt")["real"].tolist() == [1, 1, 1]
with tempfile.NamedTemporaryFile(dir=".", delete=False) as file:
    torch.save(state, file)
os.replace(file.name, "model.pt")
fork = multiprocessing.get_context("fork").Process(target=torch.save, args=(again, "forked.pt"))
fork.start()
fork.join()
assert os.path.exists("forked.pt")

save_file(state, "pretrained/model.safetensors")
dcp.save(state, storage_writer=dcp.FileSystemWriter("dcp"))
Path("dcp/done").touch()
accel.save(state, "model.pt")
accel.EMA(model).save("ema")
(accel.save_checkpoint("run", model=model) / "notes.json").write_text("{}")
zero = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 1, "reduce_bucket_size": 1000}}
engine = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=zero)[0]
engine.save_checkpoint("deepspeed")
Path("log.txt").write_text("a side effect")
np.save("weights.npy", model.lm_head.weight.detach().cpu().numpy())
with tempfile.NamedTemporaryFile(dir=".", delete=False) as file:
    np.save(file, np.load("weights.npy"))
os.replace(file.name, "head.npy")
LlamaForCausalLM.from_pretrained("./ema")
