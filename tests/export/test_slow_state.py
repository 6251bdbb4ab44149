"""Exported state keeps moving when each step is smaller than float32's rounding of it.

The references are NumPy simulations in float64, or the equations' own solutions.
"""

import ctypes
import platform
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from jax import lax

import dcontrol as dc
from tests.export.harness import any_plant, build, export_law, needs_cc

pytestmark = needs_cc

DT = 1e-4
CPU = Path("/proc/cpuinfo")
HAS_FMA = platform.machine() == "x86_64" and CPU.exists() and " fma " in CPU.read_text()
FUSED = ["-O3", "-ffp-contract=fast", *["-mfma"] * HAS_FMA]
FLAGS = [["-O2"], FUSED, [*FUSED, "-U__FP_FAST_FMAF"]]

LOOP = """
#include "controller.h"
/* x' = A x + B u + d in double precision, for two states, of which the last are measured. */
void loop(const double *A, const double *B, const double *d, double *x, long steps, int tell,
    float *u)
{
    controller_state state;
    float y[CONTROLLER_OUTPUTS];
    for (long k = 0; k < steps; ++k) {
        double next[2];
        for (int i = 0; i < CONTROLLER_OUTPUTS; ++i) y[i] = (float)x[2 - CONTROLLER_OUTPUTS + i];
        if (!k) controller_init(&state, y);
        controller_step(&state, y, 0, tell && k ? u : 0, u);
        for (int i = 0; i < 2; ++i)
            next[i] = A[2 * i] * x[0] + A[2 * i + 1] * x[1] + B[i] * (double)u[0] + d[i];
        x[0] = next[0], x[1] = next[1];
    }
}
"""


def looped(folder, flags, A, B, d, x, steps, tell=False):
    """The plant's last state and the last input."""
    (folder / "loop.c").write_text(LOOP)
    library = folder / f"loop{len(list(folder.iterdir()))}.so"
    build(folder, *flags, "-shared", "-fPIC", "controller.c", "loop.c", "-o", library, "-lm")
    arrays, u = [np.array(a, float) for a in (A, B, d, x)], np.zeros(1, np.float32)
    pointers = [ctypes.c_void_p(a.ctypes.data) for a in (*arrays, u)]
    ctypes.CDLL(str(library)).loop(*pointers[:4], ctypes.c_long(steps), int(tell), pointers[4])
    return arrays[3], float(u[0])


class Own:
    def __init__(self, update, start=300.0, read=jnp.mean):
        self.update, self.start, self.read = update, start, read

    def init(self, y):
        return jnp.asarray(self.start)

    def step(self, s, y, applied=None):
        s = self.update(s, y[0], self.read(s) if applied is None else applied[0])
        return s, self.read(s)


def pole(s, y, _):
    a = jnp.exp(-DT / 2000)
    return a * s + (1 - a) * y


def solved(s, y, _):
    """A pole that comes from LAPACK and from a loop of unknown length."""
    rate = jnp.linalg.inv(jnp.array([[2.0, 1.0], [1.0, 3.0]]))[1, 1]
    a = lax.while_loop(lambda a: a < 1 - 1e-7, lambda a: 1 - (1 - a) / 4096, 1 - rate)
    return a * s + (1 - a) * y


def chosen(s, y, _):
    a = jnp.where(y > 0, 1 - 2e-8, 1 - 1e-8)
    return a * s + (1 - a) * y


def typed(s, y, _):
    seen = jnp.copysign(jnp.interp(y, jnp.array([0.0, 1e3]), jnp.array([0.0, 1e3])), s)
    seen = jnp.hypot(jnp.nan_to_num(seen), 0.0).astype(np.float32).astype(y.dtype)
    return lax.cond(y.astype(int) > 0, lambda: 0.99999999 * s + 1e-8 * seen, lambda: s)


STEPS, Y = 1_000_000, 310.0
RAMP = 300 + STEPS * DT * 0.01
LAG = lambda a: Y + (300 - Y) * a**STEPS
MIXING = (1 - 1e-7) * np.eye(20) + 1e-7 * (np.roll(np.eye(20), 1, 0) - np.eye(20))
POLES = 1 - np.geomspace(1e-9, 1e-6, 20)
first = lambda s: s[0]
OWN = {
    "sum": (Own(lambda s, y, _: s + DT * 1e-3 * (y - 300)), RAMP),
    "conditional": (Own(lambda s, y, _: jnp.where(s < 400, s + 1e-6, s)), RAMP),
    "clamped": (Own(lambda s, y, _: jnp.clip(s + 1e-6, 0, 300.5)), 300.5),
    "wrapped": (Own(lambda s, y, _: (s + 1e-6) % 300.25), 0.75),
    "filter": (Own(lambda s, y, _: s + 1e-7 * (y - s)), LAG(1 - 1e-7)),
    "pole": (Own(lambda s, y, _: 0.99999999 * s + 1e-8 * y), LAG(1 - 1e-8)),
    "computed pole": (Own(pole), LAG(np.exp(-DT / 2000))),
    "solved pole": (Own(solved), LAG(1 - 0.4 / 4096**2)),
    "one of two poles that round alike": (Own(chosen), LAG(1 - 2e-8)),
    "many poles": (
        Own(lambda s, y, _: POLES * s + (1 - POLES) * y, [300.0] * 20),
        LAG(POLES).mean(),
    ),
    "beside code that depends on the type": (Own(typed), LAG(1 - 1e-8)),
    "divided": (Own(lambda s, y, _: (s + 1e-7 * y) / (1 + 1e-7)), LAG(1 / (1 + 1e-7))),
    "matrix": (Own(lambda s, y, _: MIXING @ s + 1e-7 * y, [300.0] * 20), LAG(1 - 1e-7)),
    "one of many": (Own(lambda s, y, _: s.at[0].add(1e-6), [300.0] * 20, first), RAMP),
    "back-calculation": (Own(lambda s, y, applied: s + 1e-6 + 0.5 * (applied - s)), RAMP),
    "velocity form": (
        Own(
            lambda s, y, _: jnp.stack([s[0] + (7 + 1e-7) * (y - 300) - 7 * s[1], y - 300]),
            [300.0, 10.0],
            first,
        ),
        RAMP,
    ),
}


@pytest.mark.parametrize("name", OWN)
def test_a_users_own_slow_state(name, tmp_path):
    policy, wanted = OWN[name]
    export_law(policy, tmp_path, plant=any_plant(1, 1))
    for flags in FLAGS:
        _, u = looped(tmp_path, flags, np.eye(2), [0, 0], [0, 0], [Y, Y], STEPS, tell=True)
        assert u == pytest.approx(wanted, abs=1e-4)


def test_a_slow_derivative_filter(tmp_path):
    export_law(dc.PID(0.0, 0.0, 1.0, dt=DT, filter=1000.0), tmp_path)
    _, u = looped(tmp_path, FUSED, np.eye(2), [0, 0], [0, 2.0**-10], [0, 0], 10_000_000)
    assert u == pytest.approx(-(2.0**-10) / DT * (1 - np.exp(-1)), rel=1e-6)


def oven(outputs):
    def rates(x, u, p):
        flow = 8.0 * (x[0] - x[1])
        return jnp.array([(u[0] - flow) / 300, (flow - 2 * (x[1] - 293)) / 1500])

    names = {"states": ("heater", "load"), "inputs": ("power",), "outputs": outputs}
    plant = dc.continuous(rates, dt=DT, input_limits=(0.0, 2000.0), **names)
    rest = dc.trim(plant, fix={"load": 450.0})
    return rest, dc.linearize(plant, rest.x, rest.u, continuous=True)


def pi():
    """The policy, and the same law as s' = A s + B e, u = u0 + C s + D e for e = x - goal."""
    law = ([[1.0]], [[0, -0.03 * DT]], [[1.0]], [[0, -10 - 0.03 * DT]])
    return dc.PID(10.0, 0.03, dt=DT, reference=450.0, bias=314.0, limits=(0, 2000)), law


def with_derivative():
    policy, law = pi()
    return dc.WithDerivative(policy, 1e-3, dt=DT), law


def closed(policy):
    A, B, C, D, E = (np.asarray(M) for M in (policy.A, policy.B, policy.C, policy.D, policy.E))
    wide = lambda M: np.pad(M, ((0, 0), (2 - M.shape[1], 0)))
    return policy, (A + E @ C, wide(B + E @ D), C, wide(D))


def lqi():
    rest, system = oven(("heater", "load"))
    design = dc.lqr(system, np.diag([0.0, 1]), 0.01, integral=1e-5, integrate=["load"])
    return closed(design.policy(rest))


def lqg():
    rest, system = oven(("load",))
    return closed(dc.lqg(system, np.diag([0.0, 1]), 0.01, 1e-4 * np.eye(2), 1).policy(rest))


@pytest.mark.parametrize("make", [pi, with_derivative, lqi, lqg])
def test_the_oven_at_10_khz(make, tmp_path):
    policy, (A, B, C, D) = make()
    export_law(policy, tmp_path)
    # The plant in deviations, with an extra loss of 60 W as its third, constant state.
    rates = np.zeros((4, 4))
    rates[:2] = [[-8 / 300, 8 / 300, 0, 1 / 300], [8 / 1500, -10 / 1500, -60 / 1500, 0]]
    (F, loss, G), goal = np.hsplit(scipy.linalg.expm(rates * DT)[:2], [2, 3]), [489.25, 450.0]
    n, steps = len(A), 8_000_000
    loop = np.block(
        [
            [F + G @ D, G @ C, loss],
            [np.array(B), np.array(A), np.zeros((n, 1))],
            [np.eye(n + 3)[-1]],
        ]
    )
    wanted = goal + np.linalg.matrix_power(loop, steps)[:2, -1]
    drift = goal - F @ goal - 314 * G[:, 0] + loss[:, 0]
    for flags, tell in ((["-O2"], False), (FUSED, True)):
        x, _ = looped(tmp_path, flags, F, G, drift, goal, steps, tell)
        np.testing.assert_allclose(x, wanted, atol=1e-3)


def test_a_latent_lqrs_integral(tmp_path):
    plant = dc.continuous(lambda x, u, p: u - x, dt=0.01, states=1, inputs=1)
    task = dc.Task(plant, cost=lambda x, u: x @ x + u @ u, start=dc.uniform(-1, 1), horizon=300)
    policy = dc.LatentLQR(task, integral=True, hidden=(3,), latent=3).replace(dt=1e-7)
    export_law(policy, tmp_path)
    y, steps = np.array([0.25]), 10_000_000
    _, u = looped(tmp_path, FUSED, np.eye(2), [0, 0], [0, 0], [0, y[0]], steps)
    # With a constant error, one step that is as long as all of those gives the same integral.
    long = policy.replace(dt=1e-7 * (steps - 1))
    _, wanted = long.step(long.step(long.init(y), y)[0], y)
    assert u == pytest.approx(float(wanted[0]), rel=1e-5)
