"""Compile an exported policy, and call it from Python."""

import ctypes
import shutil
import subprocess

import numpy as np
import pytest

import dcontrol as dc

STRICT = ["-std=c99", "-Wall", "-Wextra", "-Werror", "-pedantic", "-Wdouble-promotion", "-O2"]
needs_cc = pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")


def build(folder, *args, compiler="cc"):
    result = subprocess.run([compiler, *STRICT, *args], cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[:2000]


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
