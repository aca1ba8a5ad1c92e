"""`accel preflight` on llama_job.py: its cost at real size, and its peaks beside the ordinary simulator's.

With a GPU, it also gives the gap to that card's ``max_memory_allocated``.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from harness import finish, report

JOB = str(Path(__file__).with_name("llama_job.py"))
CHIPS = ("h100", "gaudi2", "ascend910b")
SMALL = ("small", "--tokens", "512", "--steps", "3")


def accel(*words: str, **variables: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        command, environment = [sys.executable, "-m", "accel", *words], {**os.environ, **variables}
        result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(result.stdout + result.stderr)
    return result.stdout


def rehearse(chip: str, ranks: int, *arguments: str) -> dict:
    return json.loads(accel("preflight", "--json", "--chip", chip, "--ranks", str(ranks), JOB, *arguments))["chips"][0]


def real_peak(ranks: int, *arguments: str, **variables: str) -> int:
    return int(re.search(r"peak (\d+)", accel("run", "--nproc", str(ranks), JOB, *arguments, **variables))[1])


def cost() -> None:
    for chip in CHIPS:
        for way, size in (("fsdp2", "7b"), ("zero3", "7b"), ("lora", "7b"), ("fsdp2", "70b"), ("zero3", "70b")):
            found = rehearse(chip, 64, way, size)
            work, detail = f"{size}, {way}, {chip}", f"[peak {found['peak_bytes'] / 2**30:.2f} GiB]"
            if size == "7b":
                report(f"{work}, seconds", found["seconds"], at_most=60, detail=detail)
            memory, detail = found["host_peak_bytes"] / 2**30, f"[{found['seconds']} s]"
            report(f"{work}, GiB on the host", memory, at_most=1 if size == "7b" else 2, detail=detail)


def agreement() -> None:
    for chip in CHIPS:
        for way in ("ddp", "fsdp2", "zero2", "zero3", "lora"):
            rehearsed = rehearse(chip, 2, way, *SMALL)["peak_bytes"]
            real = real_peak(2, way, *SMALL, ACCEL_SIMULATE=chip)
            gap = abs(rehearsed / real - 1) * 100
            report(f"{way}, {chip}, gap in %", gap, at_most=1, detail=f"[{rehearsed}, {real}]")


def on_a_gpu() -> None:
    if not torch.cuda.is_available():
        print("There is no GPU, so the gap to max_memory_allocated is not measured.")
        return
    for way, size in (("fsdp2", SMALL), ("lora", ("7b", "--steps", "3"))):
        rehearsed, real = rehearse("h100", 1, way, *size)["peak_bytes"], real_peak(1, way, *size)
        print(f"{way}, {size[0]}, on {torch.cuda.get_device_name()}: {rehearsed / real - 1:+.1%} [{rehearsed}, {real}]")


if __name__ == "__main__":
    for part in (cost, agreement, on_a_gpu):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
    finish()
