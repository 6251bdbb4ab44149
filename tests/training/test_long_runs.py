import itertools
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import dcontrol as dc
from dcontrol.training.checkpoints import Checkpoints
from dcontrol.training.folder import FILES
from dcontrol.training.search import candidate
from dcontrol.training.session import Session
from tests.common import balancing, linear_plant

ROOT = Path(__file__).parents[2]


def make_task(pole=1.1):
    plant = linear_plant(
        [[pole, 0.1], [0, 1]], [[0], [1]], dt=0.1, discrete=True, input_limits=(-1, 1)
    )
    return balancing(plant, horizon=40)


@pytest.fixture(scope="module")
def task():
    return make_task()


@pytest.mark.parametrize("cut", [SystemError, KeyboardInterrupt])
def test_a_run_that_is_cut_short_resumes_to_the_same_result(cut, tmp_path, monkeypatch, task):
    train = lambda **more: dc.train(task, effort=0.4, progress=False, **more)
    descend, calls, limit = candidate.descend, itertools.count(), np.inf

    def counted(*args):
        if next(calls) >= limit:
            raise cut
        return descend(*args)

    monkeypatch.setattr(candidate, "descend", counted)
    whole = train()
    total, calls, limit = next(calls), itertools.count(), 3
    with pytest.raises(cut) as caught:
        train(out=tmp_path)
    if cut is KeyboardInterrupt:
        assert caught.value.run.interrupted
        np.testing.assert_array_equal(dc.load(tmp_path / "policy.dcz").K, caught.value.run.policy.K)
        page = (tmp_path / "report.html").read_bytes()
        (tmp_path / "report.html").write_bytes(page + b"mine")
        with pytest.raises(dc.InputError, match=r"report\.html exists already"):
            train(out=tmp_path)
        (tmp_path / "report.html").write_bytes(page)
    damaged = next(tmp_path.glob("checkpoints/*"))
    damaged.write_bytes(damaged.read_bytes()[:-1] + b"?")
    calls, limit = itertools.count(), np.inf
    resumed = train(out=tmp_path)
    assert next(calls) == total - 2
    assert all(map(np.array_equal, *map(jax.tree.leaves, (resumed.policy, whole.policy))))
    assert len(list(tmp_path.iterdir())) == 4


def test_a_sweep_trains_each_task_with_each_seed(tmp_path):
    options = {"effort": 0.2, "fast_mode_penalty": False, "progress": False}
    tasks, start = [make_task(), make_task(1.05)], dc.PID([[3.0, 0.9]], dt=0.1)
    runs = dc.train(tasks, start, seed=[3, 4], out=tmp_path, **options)
    assert [run.seed for run in runs] == [3, 4, 3, 4]
    np.testing.assert_array_equal(
        dc.load(tmp_path / "2/policy.dcz").kp,
        dc.train(tasks[1], start, seed=3, **options).policy.kp,
    )


@pytest.fixture(scope="module")
def finished(task):
    return dc.train(task, effort=0.4, progress=False)


@pytest.fixture
def train(task, finished, monkeypatch):
    """`dc.train`, with one checkpoint in place of the search, and plots that take no time."""

    class Instant(Session):
        def __init__(self, task, policy, seed, options, folder):
            self.checkpoints = Checkpoints(folder)

        def run(self, report):
            self.checkpoints.through(np.negative, 0.0, np.ones(1))
            return finished

    def plot(run, path):
        with path.open("wb", buffering=0) as file:
            file.write(os.urandom(8))  # No two saves are alike.
            os.fsync(file.fileno())
            file.write(b"whole")

    monkeypatch.setattr("dcontrol.training.train.Session", Instant)
    monkeypatch.setattr(type(finished), "plot", plot)
    return lambda out, **more: dc.train(task, out=out, progress=False, **more)


def states_at_a_kill(train, out, monkeypatch, **more):
    """Copies of `out` from before each change to it: what a kill at that moment would leave."""
    copies = []

    def copying(real):
        def call(*args, **keywords):
            copies.append(shutil.copytree(out, f"{out}-{len(copies)}"))
            return real(*args, **keywords)

        return call

    with monkeypatch.context() as patch:
        for name in ("fsync", "replace", "unlink", "rmdir"):
            patch.setattr(os, name, copying(getattr(os, name)))
        train(out, **more)
    return list(map(Path, copies))


@pytest.mark.parametrize("seed", [0, [0, 1]])
def test_a_kill_at_any_point_of_saving_resumes(seed, train, tmp_path, monkeypatch):
    listing = lambda folder: sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))
    wanted = FILES if seed == 0 else ["0", "1", *(f"{i}/{name}" for i in seed for name in FILES)]
    (tmp_path / "run").mkdir()
    killed = states_at_a_kill(train, tmp_path / "run", monkeypatch, seed=seed)
    assert len(killed) > 20
    # The resumed run is killed too, while old and new files lie side by side.
    halfway = next(copy for copy in killed if (copy / ("0" if seed else "") / FILES[1]).exists())
    killed += states_at_a_kill(train, halfway, monkeypatch, seed=seed)
    for copy in killed:
        if copy != halfway:
            train(copy, seed=seed)
        assert listing(copy) == sorted(wanted)
        assert all(path.read_bytes().endswith(b"whole") for path in copy.rglob("*.png"))
        with pytest.raises(dc.InputError, match="exists already"):
            train(copy, seed=seed)
        assert listing(copy) == sorted(wanted)


def test_a_file_that_was_changed_after_a_kill_is_kept(train, tmp_path, monkeypatch):
    copies = states_at_a_kill(train, tmp_path / "run", monkeypatch)
    killed = next(copy for copy in copies if (copy / "metrics.json").exists())
    (killed / "metrics.json").write_text("mine")
    with pytest.raises(dc.InputError, match=r"metrics\.json exists already"):
        train(killed)
    assert (killed / "metrics.json").read_text() == "mine"


HOLDER = """
import pathlib, sys
from dcontrol.training.folder import claimed
with claimed(pathlib.Path(sys.argv[1])):
    print(flush=True)
    input()
"""


def test_a_folder_has_one_writer_until_that_is_killed(train, finished, tmp_path):
    out, pipes = tmp_path / "0", {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER, out], cwd=ROOT, **pipes) as holder:
        holder.stdout.readline()
        for write in (train, finished.save, lambda out: train(out.parent, seed=[0])):
            with pytest.raises(dc.InputError, match="Another training is using"):
                write(out)
        holder.kill()
    train(out)
    assert {path.name for path in out.iterdir()} == set(FILES)


def test_bad_input_leaves_no_folder(task, tmp_path):
    with pytest.raises(dc.InputError, match="no arrays to train"):
        dc.train(task, lambda y: y[:1], out=tmp_path / "runs/new")
    assert not list(tmp_path.iterdir())


def start(*args, **environment):
    command = [sys.executable, "-m", "tests.training.worker", *map(str, args)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, cwd=ROOT, env=os.environ | environment, **pipes)


def finish(process):
    try:
        return process.communicate(timeout=240)
    finally:
        process.kill()


def result(process):
    printed, errors = finish(process)
    assert process.returncode == 0, errors[-3000:]
    return json.loads(printed.splitlines()[-1])


def pair(folder, **second):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    return start(folder, 1, 2, 0, port), start(folder, 1, 2, 1, port, **second)


def test_several_devices_and_processes_agree_with_one(tmp_path):
    one, four = map(result, [start(tmp_path / "one", 1), start(tmp_path / "four", 4)])
    survivor, victim = pair(tmp_path / "two", DIE_AFTER="3")
    finish(victim)
    for line in survivor.stderr:
        if "another process has died" in line:
            break
    else:
        pytest.fail("The other process did not say why it stopped.")
    survivor.kill()
    assert len(list(tmp_path.glob("two/checkpoints/*"))) == 3
    for found in (four, *map(result, pair(tmp_path / "two"))):
        np.testing.assert_allclose(found["gradient"], one["gradient"], rtol=1e-5)
        assert found["cost"] == pytest.approx(one["cost"], rel=1e-3)
