import json
import os
import shutil
import warnings

import pytest
import torch
from torch import nn

import accel
from engines import Training, assert_close, averaged, fill, reference_history, small_model, weights
from support import BACKENDS, FIXTURES


def trained(scheme, steps=2, **options):
    training = Training.of_small_model(scheme)
    ema = accel.EMA(training.model, 0.5, **options)
    for step in range(steps):
        training.step(step)
        ema.update()
    return ema


@pytest.mark.accel(*BACKENDS, ranks=[1, 2, 3])
@pytest.mark.parametrize("scheme", ["plain", "zero3", "fsdp2"])
@pytest.mark.parametrize("version", [1, 2])
def test_a_checkpoint_of_each_version_from_three_ranks_opens_on_any_layout(scheme, version):
    ema = accel.EMA(Training.of_small_model(scheme).model)
    ema.load(FIXTURES / f"ema-v{version}")
    assert ema.steps == 2
    assert_close(ema.full_state_dict(all_ranks=True), averaged(reference_history(2), [0.5] * 2))


def test_version_1_state_dict_opens():
    ema = accel.EMA(small_model())
    ema.load_state_dict(torch.load(FIXTURES / "ema-state-v1.pt", weights_only=True))
    assert_close(ema.full_state_dict(), averaged(reference_history(2), [0.5] * 2))


@pytest.mark.accel(*BACKENDS, ranks=3)
@pytest.mark.parametrize(
    ("first", "second"), [("zero3", "fsdp2"), ("fsdp2", "zero2"), ("ddp", "zero3"), ("zero2", "ddp")]
)
def test_round_trip_between_schemes_is_exact(first, second, shared_tmp_path):
    trained(first, 1).save(shared_tmp_path)
    saved, loaded = trained(first, master_weights=True), trained(second, 0, master_weights=True)
    saved.save(shared_tmp_path)
    loaded.load(shared_tmp_path)
    assert_close(loaded.full_state_dict(all_ranks=True), saved.full_state_dict(all_ranks=True), 0)
    assert len(list(shared_tmp_path.iterdir())) == 2


def last_shard(folder):
    return max(folder.glob("*/*.safetensors"))


def edit_manifest(folder, edit):
    manifest = json.loads((folder / "manifest.json").read_text())
    edit(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))


DAMAGE = {
    "truncated": lambda folder: os.truncate(last_shard(folder), last_shard(folder).stat().st_size - 4),
    "flipped": lambda folder: last_shard(folder).write_bytes(last_shard(folder).read_bytes()[:-1] + b"\x11"),
    "missing": lambda folder: last_shard(folder).unlink(),
    "no manifest": lambda folder: (folder / "manifest.json").unlink(),
    "half a manifest": lambda folder: os.truncate(folder / "manifest.json", 99),
    "newer": lambda folder: edit_manifest(folder, lambda manifest: manifest.update(version=3)),
    "gap": lambda folder: edit_manifest(folder, lambda manifest: manifest["pieces"]["0.weight"].pop(1)),
    "shape": lambda folder: edit_manifest(folder, lambda manifest: manifest["shapes"].update({"0.weight": [7, 5]})),
    "extra": lambda folder: edit_manifest(folder, lambda manifest: manifest["shapes"].update(other=[1])),
}


@pytest.mark.accel("cpu", "npu", ranks=3)
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_checkpoint_is_refused_on_every_rank_with_nothing_changed(damage, shared_tmp_path):
    folder, ema = shared_tmp_path / "ema", trained("fsdp2", 1)
    with accel.rank_0_first():
        if accel.is_rank_0():
            DAMAGE[damage](shutil.copytree(FIXTURES / "ema-v1", folder))
    before = ema.full_state_dict(all_ranks=True)
    with pytest.raises(accel.StateError):
        ema.load(folder)
    assert ema.steps == 1
    assert_close(ema.full_state_dict(all_ranks=True), before, 0)


def swap_starts(manifest):
    first, second, _ = manifest["pieces"]["0.weight"]
    first["start"], second["start"] = second["start"], first["start"]


@pytest.mark.accel("cpu", ranks=3)
@pytest.mark.parametrize("edit", [swap_starts, lambda saved: saved.update(steps=6), lambda saved: saved.pop("crc32")])
def test_a_manifest_that_was_edited_is_noticed(edit, shared_tmp_path):
    ema = trained("zero3")
    ema.save(shared_tmp_path)
    with accel.rank_0_first():
        if accel.is_rank_0():
            edit_manifest(shared_tmp_path, edit)
    with pytest.raises(accel.StateError, match="damaged"):
        ema.load(shared_tmp_path)


@pytest.mark.accel("cpu", ranks=2)
def test_ranks_never_load_different_checkpoints(shared_tmp_path, monkeypatch):
    ema = accel.EMA(small_model())
    for rank in range(2):
        ema.save(shared_tmp_path / str(rank))
        ema.update()
    monkeypatch.chdir(shared_tmp_path / str(accel.rank()))
    with pytest.raises(accel.StateError, match="different checkpoints"):
        ema.load(".")
    ema.load(shared_tmp_path / str(accel.rank()))  # Different folders are a choice.
    assert ema.steps == accel.rank()


def test_a_crash_at_any_point_of_a_save_leaves_a_whole_checkpoint(tmp_path):
    layer = nn.Linear(1, 1, bias=False)
    fill(layer, 1.0)
    accel.EMA(layer).save(tmp_path)
    fill(layer, 2.0)
    new, loaded, seen = accel.EMA(layer), accel.EMA(layer), []
    for point in range(1000):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            child = os.fork()
        if child == 0:
            die_at_call(point)
            new.save(tmp_path)
            os._exit(0)
        crashed = os.waitpid(child, 0)[1] != 0
        loaded.load(tmp_path)
        seen.append(loaded.full_state_dict()["weight"].item())
        if not crashed:
            break
    assert seen == sorted(seen)
    assert (seen.count(1.0) > 5, seen[-1]) == (True, 2.0)
    assert len(list(tmp_path.iterdir())) == 2


def die_at_call(point):
    """End the process, with no clean-up, just before its n-th operation on the file system."""
    import sys

    remaining = [point]

    def count(event, arguments):
        if event == "open" or event.startswith(("os.", "shutil.")):
            remaining[0] -= 1
            if remaining[0] < 0:
                os._exit(1)

    sys.addaudithook(count)


@pytest.mark.accel("cpu", ranks=2)
def test_ranks_that_disagree_cannot_lose_their_averages(shared_tmp_path):
    accel.set_seed(0, per_rank=True)
    with pytest.raises(accel.StateError, match="different averages of weight"):
        accel.EMA(nn.Linear(2, 2)).save(shared_tmp_path)
    stage = nn.ModuleDict({f"stage{accel.rank()}": nn.Linear(2, 2)})
    expected, ema = weights(stage), accel.EMA(stage)
    ema.save(shared_tmp_path)
    loaded = accel.EMA(nn.ModuleDict({f"stage{accel.rank()}": nn.Linear(2, 2)}))
    loaded.load(shared_tmp_path)
    assert_close(loaded.full_state_dict(all_ranks=True), expected, 0)


@pytest.mark.accel(*BACKENDS, ranks=2)
def test_state_dict_belongs_to_its_rank(shared_tmp_path):
    saved, loaded = trained("zero3"), trained("zero3", 0)
    torch.save(saved.state_dict(), shared_tmp_path / str(accel.rank()))
    accel.barrier()
    with pytest.raises(accel.StateError, match="Every rank must save its own"):
        loaded.load_state_dict(torch.load(shared_tmp_path / str(1 - accel.rank())))
    loaded.load_state_dict(torch.load(shared_tmp_path / str(accel.rank())))
    assert_close(loaded.full_state_dict(all_ranks=True), saved.full_state_dict(all_ranks=True), 0)


@pytest.mark.accel(*BACKENDS, ranks=[1, 3])
def test_power_averages_and_their_reconstruction(shared_tmp_path):
    training, history = Training.of_small_model("fsdp2", lr=0.01), reference_history(60, lr=0.01)
    ema = accel.PowerEMA(training.model)
    for step in range(60):
        training.step(step)
        ema.update()
        if step % 5 == 4:
            ema.save(shared_tmp_path / str(step))

    def power(exponent):
        return averaged(history, [(1 - 1 / step) ** (exponent + 1) for step in range(1, 61)])

    snapshots = sorted(shared_tmp_path.iterdir())
    assert_close(ema.full_state_dict(all_ranks=True), power(16.97), 2e-5)  # The paper's exponent for 0.05.
    assert_close(ema.reconstruct(snapshots, sigma_rel=0.1).full_state_dict(all_ranks=True), power(6.94), 2e-5)
    wide = ema.reconstruct(snapshots, sigma_rel=(4 / 150) ** 0.5).full_state_dict(all_ranks=True)
    assert_close(wide, power(3), 2e-4)
    exponential = ema.reconstruct(snapshots, decay=0.9).full_state_dict(all_ranks=True)
    assert_close(exponential, averaged(history, [0.9] * 60), 1e-3)  # An exponential is outside their span.
    assert (power(3)["2.bias"] - power(6.94)["2.bias"]).abs() > 5e-3
    with pytest.warns(accel.AccelWarning, match="snapshots miss"):
        ema.reconstruct([shared_tmp_path / "59"], sigma_rel=0.28)
