"""A save harms nothing that accel did not write, and never passes one rank's state off as the job's."""

import errno
import os
import resource
import shutil
import stat
import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn

import accel
from engines import Training, assert_close, fill, small_model, weights

two = pytest.mark.accel("cpu", ranks=2)


def ema_of(value, size=1):
    layer = nn.Linear(size, size, bias=False)
    fill(layer, value)
    return accel.EMA(layer)


def value_in(folder, size=1):
    ema = ema_of(-1, size)
    ema.load(folder)
    return ema.full_state_dict()["weight"].mean().item()


def fork():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        return os.fork()


def test_a_save_that_another_overtakes_at_any_point_leaves_one_whole_checkpoint(tmp_path):
    slow, fast = ema_of(1), ema_of(2)
    for point in range(1000):
        ema_of(0).save(tmp_path)
        if (child := fork()) == 0:
            remaining, status = [point], 1

            def overtake(event, _, remaining=remaining):
                if event == "open" or event.startswith(("os.", "shutil.")):
                    remaining[0] -= 1
                    if remaining[0] == -1:
                        fast.save(tmp_path)

            try:
                sys.addaudithook(overtake)
                slow.save(tmp_path)
                status = 0 if remaining[0] < 0 else 7
            finally:
                os._exit(status)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, 7)
        assert value_in(tmp_path) in (1, 2)
        assert len(list(tmp_path.iterdir())) == 2
        if status == 7:
            break
    assert 10 < point < 999


def test_saving_into_a_copy_made_of_links_spares_the_original(tmp_path):
    ema_of(1).save(tmp_path / "first")
    accel.save(1, tmp_path / "first" / "step.pt")
    subprocess.run(["cp", "-rs", tmp_path / "first", tmp_path / "second"], check=True, timeout=60)
    ema_of(2).save(tmp_path / "second")
    accel.save(2, tmp_path / "second" / "step.pt")
    for name, value in (("first", 1), ("second", 2)):
        assert value_in(tmp_path / name) == torch.load(tmp_path / name / "step.pt") == value


def test_the_users_own_files_are_left_alone(tmp_path):
    (tmp_path / "manifest.json").write_text('{"mine": 1}')
    with pytest.raises(accel.StateError, match="folder of its own"):
        ema_of(1).save(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ['{"mine": 1}']
    ema_of(1).save(tmp_path / "ema")
    (generation,) = (tmp_path / "ema").glob("shards-*")
    (generation / "notes.txt").write_text("mine")
    os.truncate(tmp_path / "ema" / "manifest.json", 5)  # A damaged checkpoint may be saved over.
    ema_of(2).save(tmp_path / "ema")
    assert [path.read_text() for path in generation.iterdir()] == ["mine"]
    assert value_in(tmp_path / "ema") == 2


def test_a_pipe_or_a_folder_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path, kind in ((tmp_path / "pipe", "a pipe"), (tmp_path, "a folder")):
        with pytest.raises(accel.ArgumentError, match=kind):
            accel.save(1, path)
    assert stat.S_ISFIFO((tmp_path / "pipe").stat().st_mode)


def test_a_tilde_means_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    accel.save(1, "~/step.pt")
    ema_of(1).save("~/ema")
    assert value_in("~/ema") == 1
    assert sorted(os.listdir()) == ["ema", "step.pt"]


@pytest.mark.parametrize("name", ["model.pt", "model.safetensors", "ema"])
def test_a_full_disk_is_named_and_the_old_contents_stay(name, tmp_path):
    def save(value):
        ema = ema_of(value, 300)
        ema.save(tmp_path / name) if name == "ema" else accel.save(ema.full_state_dict(), tmp_path / name)

    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    save(1)
    before = contents()
    if (child := fork()) == 0:  # The limit would also apply to pytest's own files.
        try:
            torch.set_num_threads(1)
            resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
            save(2)
        except accel.AccelError as error:
            named = str(tmp_path / name) in str(error) and os.strerror(errno.EFBIG) in str(error)
            os._exit(0 if named and isinstance(error, OSError) else 1)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert contents() == before


@two
def test_a_save_whose_folder_is_cleared_meanwhile_says_so(shared_tmp_path, monkeypatch):
    ema, fsync = accel.EMA(small_model()), os.fsync
    monkeypatch.setattr(os, "fsync", lambda file: (fsync(file), shutil.rmtree(shared_tmp_path / "ema", True)))
    with pytest.raises((OSError, accel.AccelError)):
        ema.save(shared_tmp_path / "ema")
    assert accel.all_reduce(1) == 2


@pytest.mark.accel("cpu", "npu", ranks=2)
@pytest.mark.parametrize("scheme", ["zero1", "zero2", "zero3"])
def test_state_of_one_rank_is_refused_with_the_alternative(scheme, shared_tmp_path):
    accel.set_seed(0)
    model = accel.to_device(nn.Linear(7, 64, bias=False))
    training = Training(model, scheme)
    training.optimizer.param_groups[0]["momentum"] = 0.9
    training.engine.backward(training.engine(accel.to_device(torch.ones(1, 7))).sum())  # The ranks' halves are equal.
    training.engine.step()
    accel.set_seed(0, per_rank=True)
    states = [
        (accel.EMA(model).state_dict(), r"ema\.save"),
        (accel.get_rng_state(), r"torch\.save"),
        (torch.get_rng_state(), r"torch\.save"),
        (training.engine.optimizer.state_dict(), "save_checkpoint"),
    ]
    if scheme != "zero3":  # There, torch itself cannot make this state dict.
        states.append((training.optimizer.state_dict(), "save_checkpoint"))
    for state, remedy in states:
        with pytest.raises(accel.ShardingError, match=rf"obj\['part'\]\[0\] belongs to one rank.*{remedy}"):
            accel.save({"step": 1, "part": [state]}, shared_tmp_path / "state.pt")
    assert not list(shared_tmp_path.iterdir())


@two
def test_state_that_is_the_whole_jobs_is_saved(shared_tmp_path):
    training, path = Training.of_small_model("ddp"), shared_tmp_path / "state.pt"
    training.optimizer.param_groups[0]["momentum"] = 0.9
    training.step(accel.rank())
    generators = [None, None]
    torch.distributed.all_gather_object(generators, accel.get_rng_state())
    state = {"optimizer": training.optimizer.state_dict(), "rng": generators, "loss": torch.tensor(accel.rank())}
    accel.save(state, path)
    accel.set_rng_state(torch.load(path)["rng"][accel.rank()])
    own = [torch.distributed.new_group([rank]) for rank in range(2)][accel.rank()]
    accel.save(accel.get_rng_state(), shared_tmp_path / f"{accel.rank()}.pt", group=own)
    assert torch.load(shared_tmp_path / f"{accel.rank()}.pt")["rank"] == accel.rank()
    training.optimizer.state[training.model[0].weight]["momentum_buffer"].mul_(1 + accel.rank())
    with pytest.raises(accel.ShardingError, match="momentum_buffer"):
        accel.save(state, path)


@two
@pytest.mark.parametrize("scheme", ["zero0", "zero1", "zero2"])
def test_parameters_that_deepspeed_has_marked_are_saved(scheme, shared_tmp_path):
    training = Training.of_small_model(scheme, torch.bfloat16)
    training.step(0)
    accel.save(training.model.state_dict(keep_vars=True), shared_tmp_path / "model.pt")
    assert_close(torch.load(shared_tmp_path / "model.pt", weights_only=True), weights(training.model), 0)


@pytest.mark.accel("cpu", "hpu", "hpu-lazy")
def test_keys_do_not_depend_on_whether_compile_wrapped_the_model(tmp_path):
    path, expected = tmp_path / "model.pt", nn.Sequential(small_model()).cpu().state_dict()
    for model in (accel.compile(nn.Sequential(small_model())), nn.Sequential(accel.compile(small_model()))):
        accel.save({"model": model.state_dict()}, path)
        for state in (
            torch.load(path)["model"],
            accel.EMA(model).full_state_dict(),
            accel.get_trainable_state_dict(model),
        ):
            assert_close(state, expected, 0)
        own_keys = {name: value.clone() for name, value in model.state_dict().items()}
        for state in (torch.load(path)["model"], own_keys):
            fill(model, 0.0)
            model.load_state_dict(state)
            assert_close(accel.get_trainable_state_dict(model), expected, 0)


def test_a_filter_by_the_compiled_models_own_keys_does_not_load_nothing_in_silence(tmp_path):
    model = accel.compile(nn.Linear(1, 1))
    accel.save(model.state_dict(), tmp_path / "model.pt")
    known = {key: value for key, value in torch.load(tmp_path / "model.pt").items() if key in model.state_dict()}
    with pytest.warns(accel.AccelWarning, match="Nothing was loaded"):
        model.load_state_dict(known, strict=False)


def test_the_users_own_torch_compile_can_load_what_was_saved_from_it(tmp_path):
    model = torch.compile(nn.Sequential(nn.Linear(1, 1), accel.compile(nn.Linear(1, 1))))
    accel.save(model.state_dict(), tmp_path / "model.pt")
    state = torch.load(tmp_path / "model.pt")
    assert list(state) == [f"_orig_mod.{index}.{name}" for index in "01" for name in ("weight", "bias")]
    model.load_state_dict(state)


@two
def test_one_pipeline_stage_is_not_saved_as_the_model(shared_tmp_path):
    stage = nn.ModuleDict({f"layer{accel.rank()}": nn.Linear(2, 2)})
    with pytest.raises(accel.ShardingError, match=r"layer1\.weight.*pipeline stage"):
        accel.save(stage.state_dict(), shared_tmp_path / "model.pt")
