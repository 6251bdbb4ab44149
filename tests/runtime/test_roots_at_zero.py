"""Norms and square roots at rest."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dcontrol as dc
from tests.common import quadratic

DRAG = {
    "norm": lambda v: jnp.linalg.norm(v) * v,
    "power": lambda v: (v @ v) ** 0.5 * v,
    "angle": lambda v: (
        (v @ v) * jnp.stack([f(jnp.arctan2(v[1], v[0])) for f in (jnp.cos, jnp.sin)])
    ),
    "in a loop": lambda v: jax.lax.fori_loop(0, 3, lambda _, a: jnp.sqrt(v @ v) * v, v),
}


@pytest.mark.parametrize("name", DRAG)
def test_drag_at_rest_is_of_second_order(name):
    plant = dc.continuous(lambda v, u, p: u - DRAG[name](v), dt=0.1, states=2, inputs=2)
    np.testing.assert_allclose(dc.linearize(plant, [0, 0], [0, 0]).A, np.eye(2), atol=1e-12)
    found = dc.margins(plant, dc.PID(2.0, dt=0.1))
    assert found and not found.notes and found.spectral_radius == pytest.approx(0.8)


def test_a_gradient_from_rest_is_finite():
    plant = dc.continuous(lambda v, u, p: u - DRAG["norm"](v), dt=0.1, states=2, inputs=2)
    task, pid = dc.Task(plant, cost=quadratic, horizon=3), dc.PID(2.0, dt=0.1)
    slopes = [
        dc.compile(task, pid).value_and_grad(pid, x0)[1].kp for x0 in ([[1, 0]], [[1, 0], [0, 0]])
    ]
    assert slopes[0] == pytest.approx(2 * slopes[1]) != 0


@pytest.mark.parametrize("f", [jnp.sqrt, jnp.cbrt, lambda v: jnp.linalg.norm(v) + 0 * v])
def test_what_has_no_slope_is_still_refused(f):
    plant = dc.continuous(lambda x, u, p: u - f(x), dt=0.1, states=1, inputs=1)
    for continuous in (True, False):
        with pytest.raises(dc.SolveError, match="no finite Jacobian"):
            dc.linearize(plant, 0, 0, continuous=continuous)


@pytest.mark.parametrize(
    ("root", "outputs"),
    [
        (jnp.sqrt, None),
        (lambda h: jnp.sqrt(jnp.maximum(h, 0)), None),
        (lambda h: jnp.sign(h) * jnp.abs(h) ** 0.5, None),
        (lambda h: jnp.sqrt(jnp.maximum(h, 0)), ["x1"]),
    ],
)
def test_mpc_fills_empty_tanks(root, outputs):
    def f(x, u, p):
        flow = 0.3 * root(x)
        return jnp.array([u[0] - flow[0], flow[0] - flow[1]])

    plant = dc.continuous(f, dt=0.5, states=2, inputs=1, input_limits=(0, 1), outputs=outputs)
    cost = lambda x, u: (x[1] - 2) ** 2 + 0.1 * (u[0] - 0.3 * 2**0.5) ** 2
    task = dc.Task(plant, cost=cost, goal={"x1": 2.0}, start=dc.uniform([0, 0], [3, 3]), horizon=60)
    mpc, y = dc.MPC(task, horizon=15), np.zeros(len(plant.outputs))
    state, u = mpc.step(mpc.init(y), y)
    assert state.ok and u == pytest.approx(1)
