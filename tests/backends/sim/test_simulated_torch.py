"""Ordinary PyTorch gives the CPU's results on a simulated device."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import accel
from engines import assert_close
from support import SIMULATED

pytestmark = pytest.mark.accel(*SIMULATED)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTM(8, 8), nn.GRU(8, 8)

    def forward(self, x):
        return self.gru(self.lstm(x)[0])[0]


MODELS = {
    "convolution": lambda: nn.Sequential(nn.Conv1d(8, 4, 3), nn.BatchNorm1d(4), nn.SiLU(), nn.MaxPool1d(2)),
    "transformer": lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0),
    "recurrent": Recurrent,
}


@pytest.mark.parametrize("name", MODELS)
def test_training_matches_the_cpu(name):
    torch.manual_seed(0)
    original, inputs, results = MODELS[name](), torch.randn(3, 8, 8), []
    for device in ("cpu", accel.get_device()):
        model = copy.deepcopy(copy.deepcopy(original).to(device))
        optimizer = torch.optim.AdamW(model.parameters(), eps=1e-3)
        for _ in range(2):
            checkpoint(model, inputs.to(device), use_reentrant=False).sin().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            accel.mark_step()
        results.append({key: value.cpu() for key, value in model.state_dict().items()})
    assert_close(*results)


def test_views_resizes_and_data_assignment_share_memory():
    base = torch.zeros(2, 3, device=accel.get_device())
    base.t()[1].add_(1)
    assert base.tolist() == [[0, 1, 0]] * 2
    out = base.new_empty(0)
    assert torch.add(base, torch.tensor(1.0), out=out) is out
    assert out.resize_(8)[:6].tolist() == [1, 2, 1] * 2
    parameter = nn.Parameter(torch.ones(1))
    parameter.data = base
    base.zero_()
    assert not parameter.any()
    base.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage was freed"):
        base + 1


def test_tied_weights_stay_tied_through_moving_saving_and_loading():
    model = nn.Sequential(nn.Embedding(4, 2), nn.Linear(2, 4))
    model[1].weight = model[0].weight
    model.to(accel.get_device())
    assert model[1].weight is model[0].weight
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    file.seek(0)
    loaded = torch.load(file)
    assert loaded["0.weight"].data_ptr() == loaded["1.weight"].data_ptr()
    assert torch.equal(loaded["0.weight"], model[0].weight)


def test_dropout_uses_the_devices_generator_and_checkpointing_replays_it():
    ones = torch.ones(1000, device=accel.get_device(), requires_grad=True)
    host_state = torch.get_rng_state()
    dropped = checkpoint(nn.functional.dropout, ones, use_reentrant=False)
    dropped.sum().backward()
    assert torch.equal(ones.grad, dropped)
    assert 400 < dropped.count_nonzero().item() < 600
    assert torch.equal(torch.get_rng_state(), host_state)
    assert not torch.equal(nn.functional.dropout(ones), dropped)


def test_loader_workers_pinning_streams_and_events():
    device = accel.get_device()
    vendor = getattr(torch, device.type)
    named = {"pin_memory_device": device.type} if torch.__version__ < "2.7" else {}  # It would assume CUDA.
    (batch,) = torch.utils.data.DataLoader(torch.arange(4), batch_size=4, num_workers=1, pin_memory=True, **named)
    assert batch.is_pinned()
    side, start, end = vendor.Stream(), vendor.Event(enable_timing=True), vendor.Event(enable_timing=True)
    start.record()
    with vendor.stream(side):
        assert vendor.current_stream() == side
        moved = batch.to(device, non_blocking=True)
    vendor.current_stream().wait_stream(side)
    moved.record_stream(vendor.current_stream())
    end.record()
    assert vendor.current_stream() == vendor.default_stream() != side
    assert start.elapsed_time(end) > 0
    assert moved.tolist() == [0, 1, 2, 3]


@pytest.mark.accel("hpu", "npu", ranks=3)
def test_every_collective_moves_the_right_values():
    rank, device = accel.rank(), accel.get_device()
    row = torch.arange(3.0, device=device) + 10 * rank
    column, parts = [rank, rank + 10, rank + 20], list(torch.empty(3, 1, device=device))
    dist.all_to_all(parts, list(row.view(3, 1)))
    assert torch.cat(parts).tolist() == column
    dist.all_to_all_single(received := torch.empty_like(row), row)
    assert received.tolist() == column
    dist.reduce_scatter(one := row.new_empty(1), list(row.view(3, 1)))
    assert one.item() == sum(column)
    dist.scatter(one, list(row.view(3, 1)) if rank == 1 else None, src=1)
    assert one.item() == 10 + rank
    dist.gather(one, parts if rank == 2 else None, dst=2)
    assert rank != 2 or torch.cat(parts).tolist() == [10, 11, 12]
    dist.reduce(one, dst=0, op=dist.ReduceOp.MAX)
    assert one.item() == (12 if rank == 0 else 10 + rank)
    for work in dist.batch_isend_irecv(
        [dist.P2POp(dist.isend, row, (rank + 1) % 3), dist.P2POp(dist.irecv, received, (rank - 1) % 3)]
    ):
        work.wait()
    assert received[0].item() == 10 * ((rank - 1) % 3)
    dist.all_gather_object(objects := [None] * 3, {"rank": rank})
    assert objects == [{"rank": other} for other in range(3)]
    dist.barrier()


@pytest.mark.accel("cpu", "hpu", "npu")
def test_transformers_trainer_matches_a_loop_on_the_cpu(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    torch.manual_seed(0)
    config = GPT2Config(
        vocab_size=32,
        n_positions=8,
        n_embd=16,
        n_layer=1,
        n_head=2,
        resid_pdrop=0,
        embd_pdrop=0,
        attn_pdrop=0,
        bos_token_id=0,
        eos_token_id=0,
    )
    model, tokens = GPT2LMHeadModel(config), torch.randint(32, (8,))
    reference, labels = copy.deepcopy(model), tokens.clone()
    labels[0] = -100  # The Trainer would count this label, which nothing predicts.
    optimizer = torch.optim.SGD(reference.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        reference(tokens[None], labels=labels[None]).loss.backward()
        optimizer.step()
    options = {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    arguments = TrainingArguments(tmp_path, max_steps=3, save_steps=2, report_to=[], **options)
    Trainer(model, arguments, train_dataset=[{"input_ids": tokens, "labels": labels}]).train()
    assert model.device.type == accel.get_device().type
    assert_close({key: value.cpu() for key, value in model.state_dict().items()}, reference.state_dict())


@pytest.mark.accel("npu", ranks=2)
def test_ddp_broadcasts_its_buffers_inside_a_compiled_call():
    norm = accel.to_device(nn.BatchNorm1d(2)).eval()
    model = torch.compile(nn.parallel.DistributedDataParallel(norm), backend="eager")
    norm.running_mean.fill_(accel.rank() + 1)
    result = model(accel.to_device(torch.ones(3, 2)))
    assert result.cpu().count_nonzero() == 0
