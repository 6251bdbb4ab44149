"""What "settled" means comes from the task alone."""

import jax
import numpy as np
import pytest

import dcontrol as dc
from tests.common import linear_plant, quadratic


def growing(**options):
    return linear_plant([[1.1]], [[1]], dt=1, discrete=True, **options)


def test_the_tolerance_does_not_depend_on_the_policy():
    task = dc.Task(growing(), cost=quadratic, start=dc.uniform([-3], [3]), horizon=50)
    good, slow, bad = (dc.evaluate(task, dc.PID(k, dt=1)) for k in (1.0, 0.12, 0.0))
    assert good.tolerance == slow.tolerance == bad.tolerance == pytest.approx(0.06, rel=0.01)
    assert good.settled == 1 and bad.settled < 0.002
    assert slow.settled == pytest.approx(0.02 / 0.98**45, abs=0.02)
    assert bad.offset == pytest.approx(3 * 1.1**50, rel=0.01)
    assert "x0 3.5e+02 (0.06)" in repr(bad)
    closed = jax.jit(lambda policy: dc.evaluate(task, policy))(dc.PID(1.0, dt=1))
    passed = jax.jit(dc.evaluate)(task, dc.PID(1.0, dt=1))
    assert closed.tolerance == pytest.approx(0.06, rel=0.01) == passed.tolerance


@pytest.mark.parametrize("options", [{}, {"tolerance": 0.01}, {"start": [0.0]}])
def test_a_start_on_the_goal_is_nudged_at_no_cost(options):
    task = dc.Task(growing(input_limits=(-2, 2)), cost=quadratic, horizon=50, **options)
    good, bad = (dc.evaluate(task, dc.PID(k, dt=1), episodes=8) for k in (1.0, 0.0))
    assert (good.settled, bad.settled, good.cost, bad.cost) == (1, 0, 0, 0)


@pytest.mark.parametrize("noise", ["process_noise", "sensor_noise"])
def test_what_noise_forces_is_allowed(noise):
    task = dc.Task(growing(**{noise: 0.1}), cost=quadratic, start=[1.0], horizon=100)
    good, ringing = (dc.evaluate(task, dc.PID(k, dt=1)) for k in (0.7, 2.099))
    assert good.settled > 0.97 and ringing.settled < 0.4 and good.tolerance < 0.7


def test_each_state_has_its_own_tolerance():
    """In any units, and for a state that starts on its goal."""

    def tolerance(unit):
        plant = linear_plant([[0, 1 / unit], [0, 0]], [[0], [unit]], dt=0.1)
        cost = lambda x, u: x[0] ** 2 + (x[1] / unit) ** 2 + u @ u
        task = dc.Task(plant, cost=cost, start=dc.uniform([-1, 0], [1, 0]), horizon=100)
        return dc.evaluate(task, dc.PID([[1, 1.7 / unit]], dt=0.1), episodes=20)

    plain, scaled = tolerance(1), tolerance(1e4)
    np.testing.assert_allclose(scaled.tolerance, plain.tolerance * [1, 1e4], 1e-3)
    assert plain.settled == 1 and 1e-3 < plain.tolerance[1] < 0.02
