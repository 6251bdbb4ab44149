"""Step figures, against the textbook's second-order system."""

import jax.numpy as jnp
import numpy as np
import pytest

import dcontrol as dc


def mass(**options):
    names = {"states": ("position", "speed"), "inputs": 1}
    return dc.continuous(lambda x, u, p: jnp.array([x[1], u[0]]), dt=0.002, **names, **options)


def evaluated(damping, wanted=1.0, horizon=10_000):
    cost = lambda x, u: (x[0] - 1) ** 2 + u @ u
    task = dc.Task(mass(), cost=cost, goal={"position": 1.0}, start=[0, 0], horizon=horizon)
    return dc.evaluate(task, lambda y: wanted - y[:1] - 2 * damping * y[1:], episodes=2)


def test_overshoot_and_settling_time():
    found, t = evaluated(0.3), np.arange(0, 20, 1e-3)
    root = np.sqrt(1 - 0.3**2)
    error = np.exp(-0.3 * t) * np.cos(root * t - np.arcsin(0.3)) / root
    assert found.overshoot == pytest.approx(np.exp(-np.pi * 0.3 / root), abs=0.003)
    assert found.settling_time == pytest.approx(t[np.abs(error) > 0.02][-1], abs=0.05)
    assert found.require(settled=1, settling_time=12, overshoot=0.4, offset=0.01) is found
    with pytest.raises(dc.MarginError, match=r"settling_time is 11.*\n- overshoot is 0.37"):
        found.require(settling_time=10, overshoot=0.3)
    with pytest.raises(dc.InputError, match="share between 0 and 1"):
        found.require(settled=95)


def test_an_offset_never_settles():
    found = evaluated(1.0, wanted=0.9)
    assert (found.overshoot, found.settling_time) == (0, np.inf)
    assert found.signal_offset == pytest.approx(0.1, abs=1e-4)
    with pytest.raises(dc.MarginError, match=r"offset is 0\.1"):
        found.require(offset=0.05)


def test_going_the_long_way_round_is_no_overshoot():
    plant = dc.discrete(lambda x, u, p: x + u, dt=1, states=("angle",), inputs=1, angles=("angle",))
    task = dc.Task(plant, cost=lambda x, u: 1 - jnp.cos(x[0]) + u @ u, start=[3.0], horizon=60)
    found = dc.evaluate(task, lambda y: 0.2 * (2 * np.pi - y), episodes=2)
    assert found.settled == 1 and found.overshoot == 0
