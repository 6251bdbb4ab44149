import errno
import itertools
import os
import shutil
import subprocess

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dcontrol as dc
from tests.common import POLICIES, balancing, pendulum
from tests.export.harness import SANITIZERS, Controller, any_plant, build, needs_cc

pytestmark = needs_cc

W = np.random.default_rng(0).normal(size=(20, 2))


def assorted(y):
    h = jax.nn.softplus(W @ y)
    h = jnp.concatenate([h[::-1][::2], jnp.pad(h[np.array([3, 1, 7])], 2), jnp.split(h, [3])[1]])
    grid = jnp.outer(h[:5], jnp.sign(h[5:9] - 1) * y[0] ** -1).T
    turn = jax.lax.cond(y[1] > 0, lambda: jnp.arctan2(y[0], y[1]), lambda: jnp.round(y[0]) % 0.7)
    return jnp.tanh(grid.max(1) @ h[:4] / 99 + jax.nn.gelu(h).mean() / 9) + turn


class Counting:
    def init(self, y):
        return {"count": 0, "seen": jnp.zeros(20), "first": True}

    def step(self, state, y):
        seen = jnp.roll(state["seen"], 1).at[0].set(y[0])
        u = jnp.where(state["first"], 0.0, seen.sum() / (1 + state["count"])) + y[1]
        return {"count": state["count"] + 1, "seen": seen, "first": False}, u


ALL = POLICIES | {
    "wide": lambda: dc.LatentLQR(balancing(), encoder=dc.encoders.Window(6)),
    "function": lambda: assorted,
    "module": lambda: eqx.nn.MLP(2, 1, 16, 2, key=jax.random.key(0)),
    "own": Counting,
}


@pytest.mark.parametrize("name", ALL)
def test_c_matches_python_and_its_self_test_is_clean(name, tmp_path):
    policy = ALL[name]()
    controller = Controller(policy, tmp_path)
    ys = np.random.default_rng(1).normal(0, 0.1, (12, 2)).astype(np.float32)
    controller.init(ys[0])
    state = None if callable(policy) else policy.init(ys[0])
    for k, y in enumerate(ys):
        extras = {"reference": np.float32([0.05, 0])} if k % 2 else {}
        extras |= {"applied": np.float32([0.5])} if k % 3 else {}
        if callable(policy):
            u = policy(jnp.asarray(y))
        else:
            state, u = policy.step(state, y, **({} if name == "own" else extras))
        np.testing.assert_allclose(controller.step(y, **extras), np.ravel(u), atol=1e-4)
    build(tmp_path, *SANITIZERS, "controller.c", "controller_test.c", "-o", "check", "-lm")
    assert subprocess.run([tmp_path / "check"], capture_output=True).stdout.startswith(b"passed")


def test_the_self_test_notices_another_law(tmp_path):
    for folder, gain in ((tmp_path, 1.0), (tmp_path / "other", 1.01)):
        dc.export_c(dc.PID(gain, dt=0.1), folder)
    build(tmp_path, "other/controller.c", "controller_test.c", "-o", "check", "-lm")
    assert subprocess.run([tmp_path / "check"], capture_output=True).returncode == 1


def test_a_fault_holds_the_input_and_leaves_no_trace(tmp_path):
    policy = dc.PID(1, 2, 0.1, dt=0.1, limits=(0.5, 9), reference=3)
    clean, faulty = (Controller(policy, tmp_path / name) for name in "ab")
    clean.init([1])
    faulty.init([np.nan])
    assert faulty.step([np.inf]) == 0.5
    for y in (1, 1.2, 1.1):
        u = clean.step([y])
        assert faulty.step([y]) == u
        assert faulty.step([np.nan]) == faulty.step([-np.inf]) == faulty.step([y], [np.nan]) == u


@pytest.mark.skipif(not shutil.which("arm-none-eabi-gcc"), reason="there is no Arm compiler")
def test_it_compiles_for_a_cortex_m4(tmp_path):
    dc.export_c(POLICIES["observer"](), tmp_path)
    target = ("-mcpu=cortex-m4", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16")
    build(tmp_path, *target, "-c", "controller.c", compiler="arm-none-eabi-gcc")


@pytest.mark.skipif(not shutil.which("avr-gcc"), reason="there is no AVR compiler")
def test_it_compiles_where_int_has_16_bits(tmp_path):
    dc.export_c(POLICIES["observer"](), tmp_path)
    files = ("controller.c", "controller_test.c", "-o", "check.elf", "-lm")
    build(tmp_path, "-mmcu=atmega1284p", "-Os", *files, compiler="avr-gcc")


def test_a_large_product_is_indexed_with_32_bits(tmp_path):
    wide = np.random.default_rng(0).normal(size=(200, 200))
    law = lambda y: jnp.tanh(wide @ y)[::50]
    _, source, _ = dc.export_c(law, tmp_path, plant=any_plant(200, 4))
    lines = source.read_text().splitlines()
    (k,) = (k for k, line in enumerate(lines) if "200 * " in line)
    assert all("for (int32_t " in line for line in lines[k - 2 : k])


@pytest.mark.parametrize("failing", ["fsync", "replace", "replace from then on"])
def test_a_failed_export_leaves_the_old_files_as_a_set(failing, tmp_path, monkeypatch):
    contents = lambda: {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    dc.export_c(dc.PID(1, dt=1), tmp_path)[1].unlink()
    before, name = contents(), failing.split()[0]
    for count in range(3):
        calls, real = itertools.count(), getattr(os, name)

        def faulty(*args, calls=calls, real=real, count=count):
            if (call := next(calls)) == count or (call > count and failing != name):
                raise OSError(errno.ENOSPC, "No space left on device")
            return real(*args)

        with monkeypatch.context() as patch, pytest.raises(dc.InputError, match="No space"):
            patch.setattr(os, name, faulty)
            dc.export_c(dc.PID(2, dt=2), tmp_path)
        assert contents() == before


def test_names_stay_text(tmp_path):
    plant = pendulum(
        states=("*/ #error /*", 'a"??/\n\\'), inputs=["{{ 1 }} \N{MICRO SIGN}"], angles=()
    )
    Controller(lambda y: -99 * y[0], tmp_path, plant=plant)
    assert "{{ 1 }}" not in (tmp_path / "controller.h").read_text()
    with pytest.raises(dc.InputError, match="C identifier"):
        dc.export_c(dc.PID(1, dt=1), tmp_path, name="../x")


def test_refusals_leave_the_folder_alone(tmp_path):
    with pytest.raises(dc.InputError, match="`lgamma`"):
        dc.export_c(lambda y: jax.lax.lgamma(W @ y)[0], tmp_path)
    with pytest.raises(dc.InputError, match="Pass `plant`"):
        dc.export_c(lambda y: y.sum(), tmp_path)
    assert not list(tmp_path.iterdir())
    for gain in (1, 2):
        header, source, _ = dc.export_c(dc.PID(gain, dt=1), tmp_path)
    edited, before = source.read_text() + "/* mine */\n", header.read_text()
    source.write_text(edited)
    with pytest.raises(dc.InputError, match="not as an export left it"):
        dc.export_c(dc.PID(3, dt=2), tmp_path)
    assert (source.read_text(), header.read_text()) == (edited, before)
    dc.export_c(dc.PID(3, dt=2), tmp_path, overwrite=True)
    assert "mine" not in source.read_text()
