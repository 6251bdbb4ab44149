import itertools
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import dcontrol as dc
from dcontrol.learning import candidate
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


def start(*args, **environment):
    command = [sys.executable, "-m", "tests.learning.worker", *map(str, args)]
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
