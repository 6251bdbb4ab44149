import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from dcontrol.cli.main import app
from dcontrol.training.folder import claimed

PLANT = """
import dcontrol as dc

plant = dc.discrete(lambda x, u, p: {pole} * x + u, dt=0.1, states=["$x_{{"], inputs=["<script>"])
task = dc.Task(plant, cost=lambda x, u: x @ x + u @ u, start=dc.uniform(-1, 1), horizon=30)
"""


@pytest.fixture
def call(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("dcontrol.cli.main._keep_compiled_code", lambda: None)
    return lambda *args: CliRunner().invoke(app, args)


def test_train_and_check_a_users_file(call, tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/mine.py").write_text(PLANT.format(pole=1.2))
    (tmp_path / "worse.py").write_text(PLANT.format(pole=2.5))
    trained = call("train", "project/mine.py:task", "-o", "project/run")
    assert trained.exit_code == 0 and "Margins: stable" in trained.stdout
    run = tmp_path / "project/run"
    assert {path.name for path in run.iterdir()} == {
        "policy.dcz",
        "metrics.json",
        "training.png",
        "report.html",
    }
    assert json.loads((run / "metrics.json").read_text())["evaluation"]["settled"] == 1
    page = (run / "report.html").read_text()
    assert "<h1>Stable at the goal" in page and "&lt;script&gt;" in page and "<script" not in page
    assert "exists already" in call("train", "project/mine.py", "-o", "project/run").stderr

    shutil.move("project", "moved")
    assert call("check", "moved/run", "--gain-db", "6", "--plot", "loop.png").exit_code == 0
    assert call("export", "moved/run", "--c", "firmware").stdout.startswith("firmware/controller.h")
    short = call("check", "moved/run", "--gain-db", "40", "--json")
    assert short.exit_code == 1 and json.loads(short.stdout)["shortfalls"][0].startswith("gain_db")
    slow = call("check", "moved/run", "--settling-time", "0.01", "--sensitivity", "9", "--json")
    rows = {name: holds for name, *_, holds in json.loads(slow.stdout)["requirements"]}
    assert slow.exit_code == 1 and rows == {"stable": 1, "sensitivity": 1, "settling_time": 0}
    changed = call("check", "moved/run", "--task", "worse.py")
    assert changed.exit_code == 1 and "unstable" in changed.stdout


def test_train_passes_over_folders_that_are_in_use_or_finished(call, tmp_path):
    (tmp_path / "mine.py").write_text(PLANT.format(pole=1.2))
    (tmp_path / "runs/mine-2").mkdir(parents=True)
    (tmp_path / "runs/mine-2/policy.dcz").touch()
    with claimed(Path("runs/mine")):
        assert call("train", "mine.py").stdout.endswith("in runs/mine-3\n")
        refused = call("train", "mine.py", "-o", "runs/mine")
    assert refused.exit_code == 2 and "Another training is using" in refused.stderr


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (("train", "nothing"), "There is no task"),
        (("train", "missing.py:task"), "does not exist"),
        (("train", "broken.py:task"), "line 2, failed: ZeroDivisionError"),
        (("train", "other.py:task"), "must be or return a dc.Task"),
        (("check", "nowhere"), "does not exist"),
        (("check", "other.py"), "not a dcontrol archive"),
    ],
)
def test_bad_input_exits_with_2(call, tmp_path, args, message):
    (tmp_path / "broken.py").write_text("\n1 / 0")
    (tmp_path / "other.py").write_text("task = 3")
    result = call(*args)
    assert result.exit_code == 2 and message in result.stderr


def test_list(call):
    assert "cartpole " in call("list").stdout


def test_importing_starts_no_jax_and_changes_no_setting():
    code = (
        "import sys, dcontrol.cli.main; assert 'jax' not in sys.modules\n"
        "import jax; before = dict(jax.config.values)\n"
        "from dcontrol import *; assert jax.config.values == before"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
