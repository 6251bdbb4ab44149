"""Compile an exported policy, and call it from Python."""

import ctypes
import shutil
import subprocess
from unittest import mock

import numpy as np
import pytest

import dcontrol as dc

STRICT = ["-std=c99", "-Wall", "-Wextra", "-Werror", "-pedantic", "-Wdouble-promotion", "-O2"]
SANITIZERS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
needs_cc = pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")


def build(folder, *args, compiler="cc"):
    result = subprocess.run([compiler, *STRICT, *args], cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[:2000]


def any_plant(outputs, inputs, **options):
    """Only its sizes, limits and sample time matter."""
    options = {"dt": 1.0, "states": outputs, "inputs": inputs} | options
    return dc.discrete(lambda x, u, p: x, **options)


def export_law(policy, folder, **options):
    """Export with an empty self-test, whose recording takes two compilations by XLA."""
    with mock.patch("dcontrol.export.files.recorded", lambda _: []):
        dc.export_c(policy, folder, **options)


REPLAY = """
#include <stdio.h>
#include "controller.h"
int main(void) {
    static controller_state state;
    static float y[CONTROLLER_OUTPUTS], u[CONTROLLER_INPUTS];
    for (int k = 0; fread(y, sizeof y, 1, stdin); ++k) {
        if (!k) controller_init(&state, y);
        controller_step(&state, y, 0, 0, u);
        fwrite(u, sizeof u, 1, stdout);
    }
}
"""


def replayed(folder, ys, *flags):
    """What the policy exported to `folder` does for these measurements, under the sanitizers."""
    (folder / "replay.c").write_text(REPLAY)
    build(folder, "-O1", *SANITIZERS, *flags, "controller.c", "replay.c", "-o", "replay", "-lm")
    done = subprocess.run([folder / "replay"], input=np.float32(ys).tobytes(), capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[:2000]
    return np.frombuffer(done.stdout, np.float32).reshape(len(ys), -1)


class Controller:
    def __init__(self, policy, folder, inputs=1, **options):
        dc.export_c(policy, folder, **options)
        build(folder, "-shared", "-fPIC", "controller.c", "-o", "controller.so", "-lm")
        self._library, self._inputs = ctypes.CDLL(str(folder / "controller.so")), inputs
        self._state = ctypes.create_string_buffer(1 << 16)

    def init(self, y):
        self._library.controller_init(self._state, _floats(y))

    def step(self, y, reference=None, applied=None):
        u = _floats(np.zeros(self._inputs))
        self._library.controller_step(self._state, *map(_floats, (y, reference, applied)), u)
        return np.array(u)


def _floats(values):
    return None if values is None else (ctypes.c_float * len(values))(*values)
