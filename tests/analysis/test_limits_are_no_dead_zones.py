"""Limits that are not reached at the equilibrium leave the margins of the plain loop."""

import jax.numpy as jnp
import numpy as np
import pytest

import dcontrol as dc
from tests.common import linear_plant

DT = 0.05


class Controller:
    """A PID with a filtered derivative, and one of the usual ways to limit it."""

    def __init__(self, form):
        self.form = form

    def init(self, y):
        return jnp.array([0.0, y[0], 0.0])

    def step(self, state, y):
        integral, slow, last = state
        rate = (y[0] - slow) / 0.1
        wanted, push = integral - 4 * y[0] - 2 * rate, -DT * y[0]
        limited = jnp.clip(wanted, -2, 2)
        u, push = {
            "plain": (wanted, push),
            "rate limit": (jnp.clip(wanted, last - 0.5, last + 0.5), push),
            "rate limit on the change": (last + jnp.clip(wanted - last, -0.5, 0.2), push),
            "both limits": (jnp.clip(limited, last - 0.5, last + 0.5), push),
            "back-calculation": (limited, push + 0.5 * (limited - wanted)),
            "clamping": (limited, jnp.where(limited == wanted, push, 0)),
            "smooth back-calculation": (s := 2 * jnp.tanh(wanted / 2), push + 0.5 * (s - wanted)),
            "smooth rate limit": (last + 0.5 * jnp.tanh((wanted - last) / 0.5), push),
            "override": (jnp.minimum(wanted, 10 * (1 - slow)), push),
        }[self.form]
        return jnp.array([integral + push, slow + DT * rate, u]), u[None]


FORMS = [
    "rate limit",
    "rate limit on the change",
    "both limits",
    "back-calculation",
    "clamping",
    "smooth back-calculation",
    "smooth rate limit",
    "override",
]


@pytest.mark.parametrize("stiffness", [1.0, -1.0])
@pytest.mark.parametrize("form", FORMS)
def test_a_limit_in_a_policy(form, stiffness):
    plant = linear_plant([[0, 1], [stiffness, -0.2]], [[0], [1]], [[1, 0]], dt=DT)
    plain, found = (dc.margins(plant, Controller(each)) for each in ("plain", form))
    assert found.stable and found.ripple is None
    np.testing.assert_allclose([*found.gain, found.delay], [*plain.gain, plain.delay], 1e-6)


@pytest.mark.parametrize("hard", [True, False])
def test_a_rate_limited_actuator_in_a_plant(hard):
    def plant(most):
        def f(x, u, p):
            away = u[0] - x[1]
            force = x[1] + (jnp.clip(away, -most, most) if hard else most * jnp.tanh(away / most))
            return jnp.array([1.1 * x[0] + force, force])

        return dc.discrete(f, dt=1, states=2, inputs=1)

    plain, found = (dc.margins(plant(most), lambda y: -0.5 * y[:1]) for most in (1e30, 0.3))
    assert found.stable and found.ripple is None
    np.testing.assert_allclose(found.gain, plain.gain, 1e-6)


def test_a_one_sided_law_is_judged_where_the_loop_really_rests():
    plant, law = linear_plant([[-1]], [[1]], dt=0.1), lambda y: 3 + 4 * jnp.clip(y - 0.5, 0, 3)
    np.testing.assert_allclose(dc.margins(plant, law, at=[0.4]).equilibrium.x, 15)


def test_a_wheel_that_turns_once_in_each_sample_is_at_no_equilibrium():
    f = lambda x, u, p: jnp.array([x[1], u[0] - x[1]])
    plant = dc.continuous(f, dt=1, states=("angle", "rate"), inputs=1, angles=("angle",))
    law = lambda y: 2 * np.pi - 0.3 * jnp.sin(y[:1])
    assert not dc.margins(plant, law, at=[0, 2 * np.pi]).stable
