"""`train` on set points, on an MLP and on a derivative branch, each judged in plain NumPy."""

import jax.numpy as jnp
import numpy as np
import pytest

import dcontrol as dc
from tests.common import balancing, linear_plant


def play(policy, advance, measure, x, steps, reference=None):
    state, path = policy.init(measure(x)), []
    for _ in range(steps):
        state, u = policy.step(state, measure(x), reference)
        x = advance(x, np.asarray(u, float))
        path.append(x)
    return np.array(path)


def test_a_tank_follows_its_references_without_offset():
    def advance(x, u, xp=np):
        return x + 0.2 * (xp.clip(u, 0, 2) - xp.sqrt(x))

    plant = dc.discrete(
        lambda x, u, p: advance(x, u, jnp), dt=1, states=("level",), inputs=1, input_limits=(0, 2)
    )
    task = dc.Task(
        plant,
        output_cost=lambda y, u, r: (y - r) @ (y - r) + 0.05 * u @ u,
        references={"level": (0.5, 2.0)},
        start=dc.uniform(0.3, 2.5),
        horizon=60,
    )
    run = dc.train(task, effort=0.3, progress=False)
    assert run.evaluation.settled > 0.98
    assert run.evaluation.cost <= dc.evaluate(task, dc.LatentLQR(task), seed=2**31).cost
    for wanted in (0.5, 1.1, 2.0):
        path = play(run.policy, advance, lambda x: x, np.array([1.5]), 150, np.array([wanted]))
        assert path[-1, 0] == pytest.approx(wanted, abs=1e-3)


def test_an_mlp_learns_what_a_linear_law_cannot():
    def advance(x, u, xp=np):
        return 0.9 * x + 0.8 * xp.sin(3 * x) + u

    plant = dc.discrete(lambda x, u, p: advance(x, u, jnp), dt=1, states=1, inputs=1)
    cost = lambda x, u: x @ x + 1e-3 * u @ u
    task = dc.Task(plant, cost=cost, start=dc.uniform(-1.5, 1.5), horizon=12)
    run = dc.train(task, dc.MLP(task, hidden=(16, 16)), progress=False)
    assert isinstance(run.policy, dc.MLP)
    starts = np.linspace(-1.5, 1.5, 9)[:, None]
    later = lambda policy: [play(policy, advance, lambda x: x, x, 11) for x in starts]
    linear = [[dc.PID(k, dt=1)] for k in (1.0, 1.5, 2.0, 2.5)]
    best = min(np.sum(np.square(later(policy))) for (policy,) in linear)
    assert np.sum(np.square(later(run.policy))) < 0.1 * best


def test_a_derivative_branch_learns_the_damping_that_its_policy_cannot_give():
    A, B = np.array([[1, 0.1], [-0.1, 1]]), np.array([[0], [0.1]])
    task = balancing(linear_plant(A, B, [[1, 0]], dt=0.1, discrete=True), horizon=80)
    start = dc.WithDerivative(dc.MLP(task, hidden=(4,)), 0.0, dt=0.1)
    assert not dc.margins(task, start).stable
    run = dc.train(task, start, effort=0.5, progress=False)
    assert isinstance(run.policy, dc.WithDerivative) and run.policy.gain[0, 0] > 0.5
    path = play(run.policy, lambda x, u: A @ x + B @ u, lambda x: x[:1], np.array([0.3, 0.3]), 80)
    assert np.abs(path[-1]).max() < 5e-3
