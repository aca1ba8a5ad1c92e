import re
import runpy
import sys

import pytest

import accel
from engines import skip_unless_fsdp2_runs
from runs import STRATEGIES
from support import CUDA, ROOT, cached_for_the_run, run, skip_unless_torch_can_simulate

PATH = ROOT / "examples" / "train_llama.py"
SCRIPT = [str(PATH), "--steps=4", "--batch-size=4", "--log-every=1"]


def losses(output):
    return [float(loss) for loss in re.findall(r"loss\D+(\d+\.\d+)", output)]


def check_losses(monkeypatch, capsys, tolerance, *arguments):
    monkeypatch.setattr(sys, "argv", [*SCRIPT, *arguments])
    runpy.run_path(SCRIPT[0], run_name="__main__")
    output = capsys.readouterr().out
    if accel.is_rank_0():
        on_cpu = cached_for_the_run("llama", lambda: run([sys.executable, *SCRIPT], ACCEL_BACKEND="cpu").stdout)
        assert len(losses(output)) == 6 and losses(output) == pytest.approx(losses(on_cpu), abs=tolerance)
        assert re.search(r"\d tokens/s \| MFU ", output)


@pytest.mark.accel("cpu", ranks=2)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_every_strategy_has_the_losses_of_one_process(strategy, monkeypatch, capsys):
    if strategy == "fsdp2":
        skip_unless_fsdp2_runs()
    check_losses(monkeypatch, capsys, 1e-4, f"--strategy={strategy}")


@pytest.mark.accel(CUDA, "hpu", "hpu-lazy", "npu", ranks=2, strict="all")
@pytest.mark.parametrize("strategy", ["fsdp2", "zero3"])
def test_so_has_every_card(strategy, monkeypatch, capsys):
    check_losses(monkeypatch, capsys, 1e-4, f"--strategy={strategy}", "--fp32")
    check_losses(monkeypatch, capsys, 0.02, f"--strategy={strategy}")


def test_a_run_moves_from_gaudi_under_zero3_to_ascend_under_fsdp2():
    skip_unless_torch_can_simulate("hpu")
    output = run([sys.executable, ROOT / "examples" / "move_a_run.py", "--batch-size=6", "--accumulate=1"]).stdout
    rows = re.findall(r"(\d+) +(\d\.\d+) +(\d\.\d+)  (\d x simulated \w+)", output)
    assert [(int(row[0]), row[3][0]) for row in rows] == [(2, "2"), (4, "2"), (6, "2"), (8, "3"), (10, "3"), (12, "3")]
    assert [float(row[2]) for row in rows] == pytest.approx([float(row[1]) for row in rows], abs=1e-4)
    assert float(rows[-1][2]) < float(rows[0][2]) - 0.5


def test_it_names_no_vendor_or_engine():
    assert not re.search(r"(?i)cuda|\b[hn]pu|gaudi|habana|ascend|deepspeed|fully_shard|DataParallel", PATH.read_text())
