"""The command line, each time in a new process. The compilation cache starts empty."""

import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np

from .timing import header, row

RELEASED, ROOT = "337ba77", Path(__file__).parents[2]


def run(line: str, source: Path, folder: str) -> list[float]:
    """Seconds in all, in each phase and in the work; and the peak memory in GB."""
    report, start = Path(folder, "phases.json"), time.perf_counter()
    settings = {k: v for k, v in os.environ.items() if k != "OPENBLAS_NUM_THREADS"}
    process = subprocess.Popen(
        [sys.executable, "-P", Path(__file__).with_name("phases.py"), report, *line.split()],
        cwd=folder,
        env=settings | {"XDG_CACHE_HOME": folder, "PYTHONPATH": str(source)},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(process.pid, 0)
    total, phases = time.perf_counter() - start, json.loads(report.read_text())
    assert status == 0
    return [total, *phases, total - sum(phases), usage.ru_maxrss / 1e6]


def cold(source: Path) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        return run("train cartpole", source, folder)


def main(repeats: int = 3) -> None:
    header("command", "seconds", "import", "tracing", "compiling", "work", "peak memory (GB)")
    with tempfile.TemporaryDirectory() as folder:
        released = Path(folder, "released")
        files = subprocess.check_output(["git", "archive", RELEASED], cwd=ROOT)
        with tarfile.open(fileobj=io.BytesIO(files)) as archive:
            archive.extractall(released, filter="data")
        for source in (released, ROOT):
            subprocess.run(
                [sys.executable, "-m", "compileall", "-q", source / "dcontrol"], check=True
            )
        before, now = np.median([[cold(released), cold(ROOT)] for _ in range(repeats)], 0)
        row(f"`dcontrol train cartpole` at {RELEASED}", *before)
        row("`dcontrol train cartpole`", *now)
        run("train cartpole", ROOT, folder)
        for line in ("train cartpole --seed 1", "check runs/cartpole", "--help"):
            row(f"then `dcontrol {line}`", *run(line, ROOT, folder))
    print(f"A cold train takes {now[0] / before[0]:.2f} of its time at {RELEASED}")
