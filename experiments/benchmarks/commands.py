"""The command line, each time in a new process. The compilation cache starts empty."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from .timing import header, row


def main() -> None:
    header("command", "seconds", "peak memory (GB)")
    with tempfile.TemporaryDirectory() as folder:
        for line in ("--help", "train cartpole", "train cartpole --seed 1", "check runs/cartpole"):
            start = time.perf_counter()
            process = subprocess.Popen(
                [Path(sys.executable).with_name("dcontrol"), *line.split()],
                cwd=folder,
                env=os.environ | {"XDG_CACHE_HOME": folder},
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
            _, status, usage = os.wait4(process.pid, 0)
            assert status == 0
            row(f"`dcontrol {line}`", time.perf_counter() - start, usage.ru_maxrss / 1e6)
