import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate

import dcontrol as dc
from dcontrol.model.policy_snapshot import as_policy
from dcontrol.model.schemes import RK4, Rosenbrock
from dcontrol.simulation.program import may_share
from plants import motor
from tests.common import balancing, differences, linear_plant, pendulum, quadratic

GAIN = np.array([[25.0, 7.0]])


class Linear(eqx.Module):
    gain: jax.Array

    def __call__(self, y):
        return -self.gain @ y


def test_simulate_equals_stepping_by_hand():
    plant, policy = pendulum(), dc.PID([[25, 7]], [[5, 0]], dt=0.02)
    found = dc.simulate(plant, policy, [0.4, 0], steps=20, disturbance=0.5)
    assert (found.x.shape, found.u.shape, found.t[-1], found.ok) == ((21, 2), (20, 1), 0.4, True)
    with jax.enable_x64(True):
        x, free = np.array([0.4, 0]), pendulum(input_limits=None)
        state = policy.init(x)
        for k in range(20):
            state, u = policy.step(state, x)
            x = free.step(x, np.clip(u, -6, 6) + 0.5)
            np.testing.assert_allclose(found.x[k + 1], x, rtol=1e-10)


def test_noise_has_its_size_and_follows_the_seed():
    plant = linear_plant([[0]], [[0]], dt=1, discrete=True, process_noise=2, sensor_noise=0.5)
    first, again, other = (dc.simulate(plant, np.zeros(4000), [0], seed=s) for s in (1, 1, 2))
    assert (first.x.std(), (first.y - first.x[:-1]).std()) == pytest.approx((2, 0.5), rel=0.05)
    assert np.array_equal(first.x, again.x) and not np.array_equal(first.x, other.x)


def test_divergence_is_a_result_for_that_episode_alone():
    plant = dc.continuous(lambda x, u, p: x**2, dt=0.1, states=1, inputs=1)
    found = dc.simulate(plant, lambda y: 0.0, [[0.95], [-1.0]], steps=20)
    assert found.ok.tolist() == [False, True]
    np.testing.assert_allclose(found.x[0, :11, 0], 1 / (1 / 0.95 - found.t[:11]), rtol=1e-5)
    assert np.isnan(found.x[0, 11:]).all()
    np.testing.assert_allclose(found.x[1, :, 0], -1 / (1 + found.t), rtol=1e-6)


def test_gradients_reach_policy_parameters_and_start(x64):
    def cost(v):
        plant = pendulum().replace(params={"length": v[0]})
        policy = lambda y: -v[1] * y[0] - 5 * y[1]
        return jnp.sum(dc.simulate(plant, policy, jnp.array([v[2], 0.0]), steps=30).x ** 2)

    at = np.array([1.1, 20.0, 0.2])
    np.testing.assert_allclose(jax.grad(cost)(at), differences(cost, at), rtol=1e-5)


@pytest.mark.parametrize("batch", [1, 70, 601])
def test_compile_equals_plain_vmap_and_scan(batch, x64):
    task, policy = balancing(horizon=30), Linear(jnp.asarray(GAIN))
    program = dc.compile(task, policy)
    x0 = np.random.default_rng(0).uniform(-0.4, 0.4, (batch, 2))

    def plain(policy, x0):
        def step(x, _):
            u = jnp.clip(policy(x), -6, 6)
            return program.task.plant.step(x, u), quadratic(x, u)

        return jax.vmap(lambda x: jax.lax.scan(step, x, length=30)[1].sum())(x0).mean()

    value, (gradient, of_start) = jax.value_and_grad(plain, (0, 1))(policy, x0)
    for call in (program.value_and_grad, jax.jit(lambda p, x: program.value_and_grad(p, x))):
        found = call(policy, x0)
        assert float(found[0]) == pytest.approx(float(value), rel=1e-12)
        np.testing.assert_allclose(found[1].gain, gradient.gain, rtol=1e-10)
    np.testing.assert_allclose(jax.grad(program.cost, 1)(policy, x0), of_start, rtol=1e-9)


def test_a_program_is_differentiable_in_its_plant(x64):
    program, x0 = dc.compile(balancing(horizon=30), lambda y: -GAIN @ y), np.array([[0.2, 0.0]])

    def cost(length):
        changed = eqx.tree_at(lambda p: p.task.plant.params["length"], program, jnp.asarray(length))
        return changed.cost(Linear(GAIN), x0)

    assert jax.grad(cost)(1.0) == pytest.approx(differences(cost, 1.0), rel=1e-6)


def test_new_numbers_compile_nothing():
    traces = []

    def f(x, u, p):
        traces.append(1)
        return -p["a"] * x + u

    plant = dc.continuous(f, dt=0.1, states=1, inputs=1, params={"a": 1})
    for a in (1.0, 2.0):
        traces.clear()
        changed, policy = plant.replace(params={"a": a}), dc.PID(a, a, dt=0.1)
        dc.simulate(changed, policy, [a], steps=5, seed=int(a), reference=[a])
        dc.margins(changed, policy)
    assert not traces


@pytest.mark.parametrize("ours_first", [True, False])
def test_numpy_constants_serve_in_both_precisions(ours_first):
    rates, order, gain = np.array([0.1, 0.3]), np.array([1, 0]), np.array(0.7)

    class Own:
        def init(self, y):
            return rates * y

        def step(self, state, y):
            return rates * y, -gain * (y + state)[:1]

    f = lambda x, u, p: p["a"] * rates * x[order] + gain * u[0]
    plant = dc.discrete(f, dt=1, states=2, inputs=1, params={"a": [1, 2]}, input_limits=(-9, 9))
    trim, pid = dc.trim(plant), dc.PID([[1, 0]], dt=1)

    @jax.jit
    def theirs(x):
        x = dc.simulate(plant, Own(), x + trim.x, steps=2).x[-1]
        u = jnp.clip(pid.step(pid.init(x), x)[1], *plant.input_limits)
        return f(plant.step(x, u), trim.u, plant.params) * plant.params["a"] * pid.kp[0]

    def ours(x):
        x = dc.simulate(plant, Own(), x, steps=2).x[-1]
        x = dc.simulate(plant, pid, x, steps=1).x[-1]
        assert dc.margins(plant, Own(), at=trim).stable and x.dtype == np.float64
        return plant.step(x, trim.u) * [1, 0]

    first, second = (g(np.ones(2)) for g in ((ours, theirs) if ours_first else (theirs, ours)))
    np.testing.assert_allclose(first, second, rtol=1e-5)


def test_a_policy_object_that_changes_is_not_served_from_old_compiled_code():
    class Own:
        init = staticmethod(lambda y: ())
        step = lambda self, state, y: (state, -self.gain * y)

    plant, policy = linear_plant([[1]], [[1]], dt=1, discrete=True), Own()
    for policy.gain, stable in ((0.5, True), (3.0, False)):
        assert dc.margins(plant, policy).stable == stable


def test_an_easy_plant_gets_one_step_and_a_stiff_one_an_implicit_method():
    easy = dc.compile(balancing(), Linear(GAIN)).task.plant.integrator
    assert (easy.scheme, easy.substeps) == (RK4, 1)
    stiff = dc.compile(motor.task(), dc.PID(0.1, 1.0, dt=0.01)).task.plant.integrator
    assert stiff.scheme == Rosenbrock() and stiff.substeps <= 6


@pytest.mark.parametrize(
    "A",
    [[[-0.2, 500], [-250, -1e4]], [[0, 1], [-(150**2), -1]]],
    ids=["stiff", "fast"],
)
def test_the_chosen_integration_is_within_a_thousandth(A):
    plant = linear_plant(A, [[0], [5000]], dt=0.01, input_limits=(-1, 1))
    task = dc.Task(plant, cost=quadratic, start=dc.uniform(-1, [1, 1]), horizon=100)
    inputs = np.random.default_rng(0).uniform(-1, 1, (100, 1))
    found = dc.simulate(dc.compile(task, lambda y: 0.0).task.plant, inputs, [1, 0]).x
    exact = [np.array([1.0, 0])]
    for u in inputs:
        field = lambda t, x, u=u: A @ x + [0, 5000 * u[0]]
        exact.append(
            scipy.integrate.solve_ivp(
                field, (0, 0.01), exact[-1], "LSODA", rtol=1e-9, atol=1e-11
            ).y[:, -1]
        )
    assert np.all(np.abs(found - exact).max(0) < 1e-3 * np.ptp(exact, axis=0))


def test_a_plant_that_factors_matrices_runs_on_one_thread():
    f = lambda x, u, p: jnp.linalg.solve(jnp.outer(x, x) + np.eye(8), x + u[0])
    task = dc.Task(dc.discrete(f, dt=1, states=8, inputs=1), cost=quadratic, horizon=5)
    assert not may_share(task, as_policy(lambda y: 0.0, task.plant))
    assert may_share(balancing(), as_policy(Linear(GAIN), balancing().plant))


def test_evaluate():
    plant = linear_plant([[1]], [[1]], dt=1, discrete=True)
    task = dc.Task(plant, cost=quadratic, start=dc.uniform([-1], [1]), horizon=50)
    good = dc.evaluate(task, Linear(np.array([[0.5]])), episodes=4000)
    assert good.cost == pytest.approx(1.025 / 3 / 0.75, rel=0.05)
    assert (good.settled, good.diverged) == (1, 0)
    assert dc.evaluate(task, Linear(np.zeros((1, 1))), episodes=4000).settled == pytest.approx(
        0.02, abs=0.006
    )
    bad = dc.evaluate(task, Linear(np.array([[-2.0]])), episodes=4000)
    assert (bad.cost, bad.settled, bad.diverged) == (np.inf, 0, 1)


@pytest.mark.parametrize(
    ("policy", "options", "message"),
    [
        (dc.PID(1, dt=0.1), {}, "made for dt = 0.1"),
        (lambda y: y, {}, r"`policy` must return a vector of shape \(1,\)"),
        (dc.PID(1, dt=0.02), {}, "`policy` must return a vector"),
        (lambda y: 0.0, {"x0": [np.nan, 0]}, "`x0` contains NaN"),
        (lambda y: 0.0, {"x0": [0, 0, 0]}, "`x0` must have shape"),
        (lambda y: 0.0, {"reference": [0, 0]}, "`reference` needs a policy"),
        (np.zeros((4, 1)), {}, r"`policy` must have shape"),
    ],
)
def test_bad_input(policy, options, message):
    with pytest.raises(dc.InputError, match=message):
        dc.simulate(pendulum(), policy, **{"x0": [0, 0], "steps": 3} | options)


def test_a_program_says_which_back_end_runs_it():
    def backend(f):
        plant = dc.discrete(lambda x, u, p: f(x) + u, dt=1, states=1, inputs=1)
        task = dc.Task(plant, cost=quadratic, start=[0.1], horizon=3)
        return dc.compile(task, lambda y: -y).backend(lambda y: -y)

    assert backend(jnp.sin) == "native"
    assert backend(lambda x: jax.lax.lgamma(x + 1)) == "XLA, because of the operation `lgamma`"
