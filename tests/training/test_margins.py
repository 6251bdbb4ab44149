"""`train` earns its margins and its response, as plain NumPy shows."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dcontrol as dc
from dcontrol.analysis.margins.smooth import AtInputs
from dcontrol.training.exclusion import diagonal_response
from experiments.linear_checks import belt_drive, comes_to_rest
from tests.common import linear_plant, quadratic


@pytest.fixture(scope="module")
def belt():
    return belt_drive()


def test_by_default_a_linear_plant_gets_a_linear_policy_with_the_floor(belt, tmp_path):
    assert dc.margins(belt.task, dc.LatentLQR(belt.task)).phase_deg < 33
    run = dc.train(belt.task, effort=0.3, progress=False)
    run.margins.require(gain_db=6, phase_deg=35)
    assert not run.notes and comes_to_rest(belt, run.policy, run.margins)
    y = np.random.default_rng(0).normal(size=(20, 1))

    def inputs(policy, y):
        return jax.lax.scan(policy.step, policy.init(y[0]), y)[1]

    np.testing.assert_allclose(inputs(run.policy, 100 * y), 100 * inputs(run.policy, y), 1e-3, 0.1)
    dc.save(run.policy, tmp_path / "belt.dcz")
    np.testing.assert_array_equal(inputs(dc.load(tmp_path / "belt.dcz"), y), inputs(run.policy, y))
    run.plot(tmp_path / "report.html")
    row = r"Phase margin \(deg\)</td><td>&gt;= 35 \(default\)</td><td>[\d.]+</td><td>yes"
    assert re.search(row, (tmp_path / "report.html").read_text().partition("</header>")[0])


def test_what_is_required_is_met_and_the_floor_can_be_lifted(belt):
    require = {"delay": 0.25, "sensitivity": 1.4}
    run = dc.train(belt.task, require=require, effort=0.3, progress=False)
    assert comes_to_rest(belt, run.policy, run.margins.require(gain_db=6, **require))
    free = dc.train(belt.task, require={}, effort=0.3, progress=False)
    assert not free.floor and free.evaluation.cost < run.evaluation.cost


def test_a_floor_that_no_controller_reaches_is_a_note_and_a_requirement_an_error():
    # With a pole at 3, the best possible gains are (2/3, 4/3) times some number: 3 dB each way.
    task = dc.Task(
        linear_plant([[3.0]], [[1]], dt=1, discrete=True),
        cost=quadratic,
        start=dc.uniform(-1, 1),
        horizon=30,
    )
    with pytest.warns(UserWarning, match="below the default floor of 6"):
        run = dc.train(task, effort=0.3, progress=False)
    assert 2.6 < run.margins.gain_db <= 10 * np.log10(2) and "gain_db" in run.notes[0]
    with pytest.raises(dc.TrainingError, match="plant may not allow it"):
        dc.train(task, require={"gain_db": 6}, effort=0.1, progress=False)


def test_a_required_response_under_uncertain_dead_time():
    A, B = np.array([[1, 0.1], [0, 0.95]]), np.array([[0], [0.1]])
    plant = dc.discrete(
        lambda x, u, p: A @ x + B @ u, dt=0.1, states=("at", "speed"), inputs=1, delay=0.1
    )
    cost = lambda x, u: (x[0] - 1) ** 2 + u @ u
    task = dc.Task(
        plant, cost=cost, goal={"at": 1}, start=[0, 0], horizon=90, vary={"delay": (0, 0.2)}
    )
    before = dc.evaluate(task, dc.LatentLQR(task))
    assert before.overshoot > 0.02 and before.settling_time > 4
    require = {"overshoot": 0.01, "settling_time": 3.0}
    policy = dc.train(task, require=require, progress=False).policy
    for delay in (0, 1, 2):
        x, line, path = np.zeros(2), [np.zeros(1)] * delay, []
        state = policy.init(x)
        for _ in range(90):
            state, u = policy.step(state, x)
            line.append(np.asarray(u, float))
            x = A @ x + B @ line.pop(0)
            path.append(x[0])
        assert max(path) < 1.011 and np.abs(np.array(path[29:]) - 1).max() < 0.021


def test_the_response_by_doubling_and_its_slope(x64):
    rng, angles = np.random.default_rng(0), np.array([0.01, 1.0, np.pi])
    loop = AtInputs(rng.normal(size=(5, 5)) / 4, rng.normal(size=(5, 2)), rng.normal(size=(2, 5)))

    def exact(loop):
        M = jnp.stack([jnp.diag(loop.at(jnp.asarray(angle))) for angle in angles], 1).ravel()
        return M.real, M.imag

    change = jax.tree.map(lambda a: rng.normal(size=a.shape), loop)
    ours = jax.jit(lambda: jax.jvp(lambda m: diagonal_response(m, angles, 10), (loop,), (change,)))
    np.testing.assert_allclose(
        ours(), jax.jit(lambda: jax.jvp(exact, (loop,), (change,)))(), 1e-8, 1e-10
    )
