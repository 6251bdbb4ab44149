"""Use each dependency once. `make lowest` runs this on the least versions that are allowed."""

import os
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

import numpy as np

import dcontrol as dc

USER_FILE = """
import dcontrol as dc

plant = dc.discrete(lambda x, u, p: 1.2 * x + u, dt=0.1, states=1, inputs=1)
task = dc.Task(plant, cost=lambda x, u: x @ x + u @ u, start=dc.uniform(-1, 1), horizon=30)
"""


def command(*args, status=0, says=""):
    program = [sys.executable, "-c", "from dcontrol.cli.main import app; app()", *args]
    done = subprocess.run(program, capture_output=True, text=True, timeout=600)
    output = done.stdout + done.stderr
    assert done.returncode == status and says in output and "Traceback" not in output, output


def lag(**options):
    return dc.continuous(lambda x, u, p: u - x, dt=0.1, states=1, inputs=1, **options)


def command_line():
    command("--help", says="train")
    command("train", "--help", says="Usage")
    command("list", says="cartpole")
    command("train", "--nonsense", status=2, says="nonsense")
    command("train", status=2, says="Missing")


def training():
    Path("mine.py").write_text(USER_FILE)
    command("train", "mine.py:task", "-o", "run", says="Margins: stable")
    command("check", "run", "--gain-db", "3")
    assert Path("run/report.html").exists()


def archives():
    dc.save(dc.PID(2.0, 0.5, dt=0.1), "pid.dcz")
    assert dc.margins(lag(), dc.load("pid.dcz")).stable


def log_files():
    Path("log.csv").write_text("t,u,y\n" + "".join(f"{k / 10},{k % 3},{k}\n" for k in range(20)))
    assert len(dc.read_log("log.csv", inputs="u", outputs="y", time="t")) == 20


def margins_and_plots():
    found = dc.margins(dc.tf(1e-3, [1, -1], dt=1, delay=300))
    np.testing.assert_allclose(found.gain[1], 2e3 * np.sin(np.pi / 1202))
    found.plot("loop.png")


def solvers():
    import diffrax

    for solver in (diffrax.Tsit5(), diffrax.Kvaerno3()):
        path = dc.simulate(lag(solver=solver), np.zeros((11, 1)), [1.0])
        np.testing.assert_allclose(path.y[-1], np.exp(-1), 1e-3)


def other_libraries():
    import control
    import gymnasium

    loop = dc.from_control(control.tf([[[1], [2]], [[-1], [1]]], [[[1, 0]] * 2] * 2))
    assert dc.margins(dc.to_control(loop)).stable

    def make():
        return dc.to_gymnasium(dc.Task(lag(), cost=lambda x, u: x @ x, start=[1.0], horizon=5))

    vector = gymnasium.vector.AsyncVectorEnv([make])
    vector.reset(seed=0)
    np.testing.assert_allclose(vector.step(np.zeros((1, 1)))[0], np.exp(-0.1), 1e-5)
    vector.close()


if __name__ == "__main__":
    uses = (
        command_line,
        archives,
        log_files,
        margins_and_plots,
        solvers,
        other_libraries,
        training,
    )
    failed = False
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for use in uses:
            if sys.argv[1:] and use.__name__ not in sys.argv[1:]:
                continue
            try:
                use()
                print("ok", use.__name__)
            except Exception:
                failed = True
                print("FAILED", use.__name__, traceback.format_exc(limit=-2))
    sys.exit(failed)
