"""`accel preflight`, through its command. Each rehearsal takes seconds, so each script tries many things."""

import json
import re
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest
import torch

import accel
from accel.cli import main
from skip_guard import is_older
from support import finish, run, skip_unless_torch_can_simulate, start

SCRIPTS = Path(__file__).parent / "scripts"
GIB = 2**30


def preflight(folder, chip, *words, **variables):
    skip_unless_torch_can_simulate(chip.removesuffix("-lazy"))
    command = [sys.executable, "-m", "accel", "preflight", "--chip", chip, *words]
    return run(command, check=False, cwd=folder, **variables)


def rehearse(folder, chip, *words, status=0, **variables):
    result = preflight(folder, chip, "--json", *words, **variables)
    (report,) = json.loads(result.stdout)["chips"]
    assert result.returncode == status, f"{report['stopped']}\n{report['traceback']}"
    return report


def marked(script):
    lines = enumerate((SCRIPTS / script).read_text().splitlines(), 1)
    return {(match[1], number) for number, line in lines if (match := re.search(r"# finds: (\S+)", line))}


def placed(findings):
    return {(finding["id"], int(finding["place"].rpartition(":")[2])) for finding in findings}


def script(folder, code):
    (folder / "train.py").write_text(code)
    return "train.py"


def test_real_data_stays_real_and_each_use_of_an_invented_value_is_reported(tmp_path):
    report = rehearse(tmp_path, "npu", SCRIPTS / "values.py", STEP_LOG=tmp_path / "steps")
    assert (report["runs"], report["fits"], report["launch"]) == (True, True, "python")
    assert placed(report["invented"]) == marked("values.py")
    assert (tmp_path / "steps").read_text().split() == ["0", "1", "2"]
    for role, copies in {"weights": 1, "gradients": 1, "optimizer_state": 2}.items():
        assert report["memory"][role] == pytest.approx(copies * 4 * GIB, rel=0.01)
    assert sum(report["memory"].values()) == report["peak_bytes"]
    assert report["capacity_bytes"] == 64 * GIB
    assert report["host_peak_bytes"] < 1.5 * GIB


def test_no_save_or_clean_up_touches_a_checkpoint(tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(vocab_size=256, hidden_size=128, intermediate_size=256, num_hidden_layers=1)
    LlamaForCausalLM(config).save_pretrained(tmp_path / "pretrained")
    shutil.copytree(tmp_path / "pretrained", tmp_path / "trainer" / "checkpoint-900")
    for name in ("model.pt", "no_suffix", "old.ckpt"):
        torch.save({"real": torch.ones(3)}, tmp_path / name)
    accel.save_checkpoint(tmp_path / "run", model=torch.nn.Linear(2, 2))
    shutil.copytree(tmp_path / "pretrained", tmp_path / "steps" / "step-0")
    (tmp_path / "steps" / "latest").write_text("step-0")
    (tmp_path / "steps" / "current").symlink_to("step-0")

    def contents():
        paths = {str(path.relative_to(tmp_path)): path for path in tmp_path.rglob("*")}
        return {name: path.read_bytes() if path.is_file() else path.resolve() for name, path in paths.items()}

    before = contents()
    report = rehearse(tmp_path, "npu", "--ranks", "4", SCRIPTS / "saves.py")
    after = contents()
    assert {name: after.get(name) for name in before} == before
    new = {"log.txt", "meta.json", "corpus", "corpus/train.bin", "data.pt", "of_another_job.pt"}
    assert after.keys() - before.keys() == new
    assert after["of_another_job.pt"] == before["old.ckpt"] and torch.load(tmp_path / "data.pt").sum() == 10
    last_line = len((SCRIPTS / "saves.py").read_text().splitlines())
    assert placed([report["stopped"]]) == {("needs-save", last_line)}
    listed = "\n".join(finding["what"] for finding in report["skipped_saves"])
    for save in (
        *("torch.save to model.pt", "safetensors's save_file", "PreTrainedModel.save_pretrained", "EMA.save"),
        *(
            "Trainer._save_checkpoint to trainer/checkpoint-2, and its clean-up",
            "DeepSpeedEngine.save_checkpoint",
            "accel.save",
        ),
        *("accel's save_checkpoint to run", "Deleting old.ckpt", "Deleting trainer/checkpoint-900", "weights.npy"),
        *("torch.save to forked.pt", "Writing steps/latest", "Linking steps/current"),
    ):
        assert save in listed


def test_a_rehearsal_that_is_cancelled_leaves_no_checkpoint_folder(tmp_path):
    code = """import os, time, torch
model = torch.nn.Linear(2, 2).npu()
os.makedirs("step-1")
torch.save(model.state_dict(), "step-1/model.pt")
open("saved.log", "w").close()
time.sleep(300)
"""
    skip_unless_torch_can_simulate("npu")
    process = start([sys.executable, "-m", "accel", "preflight", "--chip", "npu", script(tmp_path, code)], cwd=tmp_path)
    while process.poll() is None and not (tmp_path / "saved.log").exists():
        time.sleep(0.05)
    was_made = (tmp_path / "step-1").is_dir()
    process.terminate()
    assert finish(process, check=False).returncode == 128 + signal.SIGTERM
    assert was_made and {path.name for path in tmp_path.iterdir()} == {"train.py", "saved.log"}


@pytest.mark.parametrize(("chip", "strategy"), [("npu", "fsdp2"), ("hpu", "zero3")])
def test_the_peak_is_that_of_real_ranks(tmp_path, chip, strategy):
    job = SCRIPTS / "portable.py", strategy, "256"
    report = rehearse(tmp_path, chip, "--ranks", "2", *job)
    real = run([sys.executable, "-m", "accel", "run", "--simulate", chip, "--nproc", "2", *job], cwd=tmp_path)
    gap = 0.02 if is_older("torch", "2.7") else 0.01  # docs/installation.md says why.
    assert report["peak_bytes"] == pytest.approx(int(re.search(r"peak (\d+)", real.stdout)[1]), rel=gap)
    assert "same-card" not in {finding["id"] for finding in report["findings"]}
    assert (report["steps"], report["ranks"], report["invented"]) == (3, 2, [])
    shard = (2 * 500 + 2 * 11 * 256) * 256 // 2  # Gathered weights are not among them.
    assert report["memory"]["weights"] == pytest.approx(shard * {"fsdp2": 4, "zero3": 2}[strategy], rel=0.05)
    assert report["attention"] == [{"npu": "npu_fusion_attention", "hpu": "FusedSDPA"}[chip]]
    assert report["per_step"]["recompiles"] == 0


def test_a_cuda_script_that_does_not_fit_gets_its_whole_peak_and_what_is_slow(tmp_path):
    report = rehearse(tmp_path, "gaudi1-lazy", SCRIPTS / "for_cuda.py", status=1)
    assert (report["runs"], report["fits"], report["launch"], report["ranks"]) == (True, False, "accel run", 4)
    assert report["peak_bytes"] > 4 * 8 * GIB == report["capacity_bytes"]
    step = report["per_step"]
    assert step["communicated"]["all_reduce"] == 8 * GIB
    assert step["host_fallbacks"] > 0 and step["recompiles"] > 0
    assert {"out-of-memory", "recompile", "other-ranks"} <= {finding["id"] for finding in report["findings"]}
    assert placed(each for each in report["findings"] if each["id"] == "wait") < marked("for_cuda.py")
    assert any(hazard["id"] == "host-fallback" and hazard["fix"] for hazard in report["hazards"])


def test_a_hand_written_optimizer_takes_whole_steps_with_the_batch_that_fits(tmp_path):
    report = rehearse(tmp_path, "h100", SCRIPTS / "by_hand.py")
    assert (tmp_path / "steps").read_text().split() == ["0", "1", "2"]
    assert report["fits"] and report["memory"]["weights"] == 4 * 2**20
    assert "no-optimizer" in {finding["id"] for finding in report["findings"]}


def test_a_script_that_was_not_seen_to_train_gets_no_answer(tmp_path):
    skip_unless_torch_can_simulate("hpu")
    code = """import os, subprocess, accel, torch
optimizer = torch.optim.SGD(torch.nn.Linear(2, 2).to(accel.get_device()).parameters())
if accel.get_device().type == "hpu":
    subprocess.run("true", env={**os.environ, "LOCAL_RANK": "1"})
"""
    result = preflight(tmp_path, "npu", "--chip", "hpu", "--json", script(tmp_path, code))
    idle, launching = json.loads(result.stdout)["chips"]
    assert (result.returncode, idle["fits"], launching["fits"]) == (2, None, None)
    assert "without taking a step" in idle["stopped"]["what"]
    assert "starts its other ranks" in launching["stopped"]["what"]


def test_a_pipeline_is_refused_by_name(tmp_path):
    report = rehearse(tmp_path, "h100", SCRIPTS / "for_cuda.py", "pipeline", status=2)
    assert report["runs"] is None and report["fits"] is None
    assert "same-card" in {finding["id"] for finding in report["findings"]}  # The script never calls set_device.
    assert "Pipeline parallelism" in report["stopped"]["what"]
    assert placed([report["stopped"]]) < marked("for_cuda.py")


def test_the_table_sets_chips_side_by_side_and_gives_the_line_where_one_stops(tmp_path):
    skip_unless_torch_can_simulate("hpu")
    code = """import os
os.environ["PT_HPU_LAZY_MODE"] = "1"
import accel, torch
model = torch.nn.Linear(256, 256).to(accel.get_device())
torch.ones(2, dtype=torch.complex64, device=accel.get_device())
assert model(torch.ones(256, 256, device=accel.get_device())).mean().item() < 0.5
"""
    result = preflight(tmp_path, "hpu", "--chip", "npu", script(tmp_path, code))
    assert result.returncode == 1
    assert re.search(r"^Runs +NO: train.py:5 +cannot tell: train.py:6$", result.stdout, re.MULTILINE)
    assert "reading an invented value" in result.stdout and "workspaces, fragmentation" in result.stdout
    assert result.stderr.count("hpu: starting") == 2  # The second time in the script's own mode.


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ([], "Name the script"),
        (["torchrun", "train.py"], "--ranks in place of a launcher"),
        (["--chip", "tpu", __file__], "gaudi2"),
        (["--ranks", "0", __file__], "--ranks must be"),
        (["--steps", "0", __file__], "--steps must be"),
    ],
)
def test_bad_arguments_are_explained(words, complaint, capsys):
    assert main(["preflight", *words]) == 2
    assert complaint in capsys.readouterr().err
