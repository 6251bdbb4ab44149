import os
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = Path(__file__).with_name("vector_program.py")


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux forks by default")
@pytest.mark.parametrize(
    ("case", "context"),
    [
        ("built_inside", "fork"),
        ("built_inside", "spawn"),
        ("built_inside", "forkserver"),
        ("closed_over", "fork"),
        ("closed_over", "spawn"),
        ("refused", "fork"),
    ],
)
def test_workers_act_as_environments_in_one_process_do(case, context):
    environment = os.environ | {"PYTHONPATH": str(PROGRAM.parents[2])}
    command = [sys.executable, PROGRAM, case, context]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
