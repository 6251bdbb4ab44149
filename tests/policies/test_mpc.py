import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.optimize

import dcontrol as dc
from tests.common import balancing, differences, linear_plant, pendulum, quadratic

A, B = np.array([[1.0, 0.1], [0.05, 1.0]]), np.array([[0.005, 0.02], [0.1, -0.03]])
Q, R = np.eye(2), 0.1 * np.eye(2)
P = scipy.linalg.solve_discrete_are(A, B, Q, R)


def linear_task(**options):
    return balancing(linear_plant(A, B, dt=0.1, discrete=True, **options), horizon=60)


def first_input(policy, y):
    return policy.step(policy.init(y), y)[1]


def best_inputs(model, weights, z0, steps, limit, change, last=0.0, lowest=None):
    """The quadratic program, by SLSQP on the inputs alone."""
    (A, B), (Q, R, P), m = model, weights, model[1].shape[1]
    chain = np.linalg.inv(np.eye(len(A) * steps) - np.kron(np.eye(steps, k=-1), A))
    G, free = chain @ np.kron(np.eye(steps), B), chain[:, : len(A)] @ A @ z0
    W = scipy.linalg.block_diag(*[Q] * (steps - 1), P)
    H, slope = G.T @ W @ G + np.kron(np.eye(steps), R), G.T @ W @ free
    before = np.r_[np.full(m, last), np.zeros(m * (steps - 1))]
    moves = np.eye(m * steps) - np.eye(m * steps, k=-m)
    rules = [scipy.optimize.LinearConstraint(moves, before - change, before + change)]
    if lowest is not None:
        rules.append(scipy.optimize.LinearConstraint(G[1::2], lowest - free[1::2]))
    found = scipy.optimize.minimize(
        lambda u: (u @ H @ u / 2 + slope @ u, H @ u + slope),
        np.zeros(m * steps),
        jac=True,
        method="SLSQP",
        bounds=[(-limit, limit)] * (m * steps),
        constraints=rules,
        options={"ftol": 1e-15, "maxiter": 500},
    )
    return found.x.reshape(steps, m)


def test_on_a_continuous_plant_with_a_delay_it_has_the_gain_of_the_lqr():
    plant = linear_plant([[0, 1], [4, -0.2]], [[0], [1]], dt=0.1, delay=0.1)
    trim, task = dc.trim(plant), balancing(plant)
    mpc, weight = dc.MPC(task, horizon=6, iterations=1), np.diag([1, 1, 0])
    system = dc.linearize(plant, trim.x, trim.u)
    K = dc.lqr(system, weight, 0.1).K
    np.testing.assert_allclose(first_input(mpc, [0.3, -0.1]), -K @ [0.3, -0.1, 0], rtol=1e-6)


def test_margins_are_the_lqrs_whatever_the_budget():
    task = linear_task()
    K = np.linalg.solve(R + B.T @ P @ B, B.T @ P @ A)
    found = dc.margins(task, dc.MPC(task, horizon=5, iterations=1))
    wanted = dc.margins(task, lambda y: -K @ y)
    for name in ("gain", "phase_deg", "delay", "disk"):
        np.testing.assert_allclose(getattr(found, name), getattr(wanted, name), rtol=1e-6)


def test_input_rate_and_state_limits_give_the_quadratic_programs_optimum():
    task = linear_task(input_limits=(-1.2, 1.2))
    options = {"rate_limits": 5.0, "limits": {"x1": (-0.35, None)}, "tolerance": 1e-8}
    mpc = dc.MPC(task, horizon=12, iterations=100, **options)
    for x0 in np.random.default_rng(0).uniform([0.3, -0.2], [1.2, 0.2], (5, 2)):
        state, _ = mpc.step(mpc.init(x0), x0)
        wanted = best_inputs((A, B), (Q, R, P), x0, 12, 1.2, 0.5, lowest=-0.35)
        assert state.status == dc.Status.CONVERGED
        np.testing.assert_allclose(state.plan.u, wanted, atol=1e-5)

    # A limit that cannot be met gives way, and the others still hold.
    run = dc.simulate(task.plant, mpc, [0.0, -0.8], steps=80)
    assert np.abs(np.diff(run.u, axis=0, prepend=0)).max() <= 0.5 + 1e-12
    assert np.abs(run.x[-1]).max() < 0.02

    state, u = mpc.step(state, [1e200, 0.0])
    assert state.status == dc.Status.FAILED
    assert np.abs(u).max() <= 1.2
    assert mpc.step(state, [0.1, 0.0])[0].ok


def test_it_swings_up_from_exactly_hanging_under_jit_and_vmap():
    task = balancing(cost=lambda x, u: 2 * (1 - jnp.cos(x[0])) + 0.1 * x[1] ** 2 + 0.01 * u @ u)
    task = eqx.tree_at(lambda task: task.plant, task, pendulum(dt=0.05, substeps=1))
    mpc, starts = dc.MPC(task, horizon=50), jnp.array([[np.pi, 0], [-2.0, 1], [np.nan, 0]])
    run = jax.jit(jax.vmap(lambda x0: dc.simulate(task.plant, mpc, x0, steps=150)))(starts)
    assert run.x.dtype == np.float32
    assert list(run.ok) == [True, True, False]
    assert np.cos(run.x[:2, -1, 0]).min() > 0.9999


def test_the_derivative_by_cost_and_model_is_that_of_the_optimum(x64):
    def action(p):
        plant = pendulum(dt=0.1, substeps=1).replace(params={"length": p[0]})
        task = balancing(plant, cost=lambda x, u: p[1] * x[0] ** 2 + x[1] ** 2 + 0.1 * u @ u)
        mpc = dc.MPC(task, horizon=8, rate_limits=25.0, iterations=200, tolerance=1e-10)
        plan = mpc.step(mpc.init(jnp.zeros(2)), jnp.array([p[2], 0.0]))[0].plan
        return jnp.sum(plan.u[:, 0] * np.arange(8)), plan.u

    both, at = jax.jit(jax.value_and_grad(action, has_aux=True)), np.array([1.0, 2.0, 0.42])
    (_, u), gradient = both(at)
    assert np.isclose(u, -6).any()
    assert u[0, 0] == pytest.approx(-2.5)
    np.testing.assert_allclose(gradient, differences(lambda p: both(p)[0][0], at, 1e-5), rtol=2e-3)


def test_a_reference_is_met_despite_a_disturbance_and_a_wrong_model(tmp_path):
    def tanks(x, u, p):
        return jnp.array([p["pump"] * u[0] - jnp.sqrt(x[0]), jnp.sqrt(x[0]) - jnp.sqrt(x[1])])

    options = {"params": {"pump": 1.0}, "input_limits": (0, 4), "substeps": 2}
    plant = dc.continuous(tanks, dt=0.5, states=("a", "b"), inputs=1, outputs=("b",), **options)
    task = dc.Task(
        plant,
        output_cost=lambda y, u, r: (y[0] - r[0]) ** 2 + 0.1 * u @ u,
        start=dc.uniform([1, 1], [3, 3]),
        references={"b": (1, 3)},
        horizon=80,
    )
    mpc, real = dc.MPC(task, horizon=15), plant.replace(params={"pump": 0.8})
    wanted = np.repeat([1.5, 3.0], 120)
    run = dc.simulate(real, mpc, [2, 2], steps=240, reference=wanted, disturbance=-0.3)
    np.testing.assert_allclose(run.y[[119, 239], 0], [1.5, 3], atol=1e-4)
    found = dc.margins(real, mpc)
    assert found.stable
    assert found.equilibrium.y == pytest.approx(2)

    dc.save(mpc, tmp_path / "mpc")
    with pytest.raises(dc.InputError, match="MPC runs a solver"):
        dc.export_c(mpc, tmp_path)
    with pytest.raises(dc.ArchiveError, match="several"):
        dc.load(tmp_path / "mpc", function=tanks)
    state, u = mpc.step(mpc.init([2.0]), [np.nan])
    again = dc.load(tmp_path / "mpc", function=task)
    np.testing.assert_allclose(again.step(again.init([2.0]), [np.nan])[1], u, rtol=1e-12)
    assert state.ok


def test_it_minimises_the_expected_cost():
    plant = linear_plant([[0.0]], [[1.0]], dt=1, discrete=True, process_noise=1, sensor_noise=1)
    task = balancing(plant, cost=lambda x, u: jnp.exp(x[0]) - x[0], start=[0.0])
    mpc = dc.MPC(task, horizon=3, tolerance=1e-8)
    state = mpc.init([0.0])
    for _ in range(3):
        state, u = mpc.step(state, [0.0])
    # The mean of exp(x) - x over x = u ± s is least at u = -log(cosh(s)), not at zero.
    assert u[0] == pytest.approx(-np.log(np.cosh(0.5**0.5)), rel=1e-4)


def test_train_tunes_a_short_sighted_mpc():
    plant = linear_plant(A, B[:, :1], dt=0.1, discrete=True)
    task = balancing(plant, horizon=25, tolerance=0.1)
    mpc = dc.MPC(task, horizon=1, terminal=lambda x: x @ np.array([[3, 1], [1, 1]]) @ x)
    run = dc.train(task, mpc, effort=0.1, progress=False)
    assert run.margins.stable
    assert run.evaluation.cost < 0.95 * dc.evaluate(task, mpc).cost


@pytest.mark.parametrize("noise", [0.0, 0.1])
def test_inference_control_is_finite_horizon_lqr_but_optimistic_about_noise(noise):
    final, x0 = np.diag([30.0, 5.0]), np.array([0.5, -0.2])
    task = linear_task(process_noise=noise)
    policy = dc.InferenceControl(task, horizon=7, goal_precision=final)
    both = np.hstack([B, noise * np.eye(2)])
    weight = scipy.linalg.block_diag(R, np.eye(2))
    for _ in range(7):
        K = np.linalg.solve(weight + both.T @ final @ both, both.T @ final @ A)
        final = A.T @ final @ (A - both @ K)
    np.testing.assert_allclose(first_input(policy, x0), -K[:2] @ x0, rtol=1e-6)


def test_latent_mpc_is_the_lqr_inside_the_limits_and_the_optimum_on_them(x64):
    plant = linear_plant([[0, 1], [0, 0]], [[0], [1]], dt=0.2, input_limits=(-0.3, 0.3))
    task = balancing(plant, start=dc.uniform([-6, -1], [6, 1]), horizon=120)
    lqr = dc.LatentLQR(task, latent=2, hidden=(3,))
    mpc = dc.LatentMPC(lqr, horizon=25)
    np.testing.assert_allclose(first_input(mpc, [0.02, 0]), first_input(lqr, [0.02, 0]), rtol=1e-8)
    assert dc.evaluate(task, mpc, episodes=20).cost < 0.9 * dc.evaluate(task, lqr, episodes=20).cost

    weights = (lqr.Q, 3 * lqr.R, scipy.linalg.solve_discrete_are(lqr.A, lqr.B, lqr.Q, lqr.R))
    cost = lambda z, u: z @ weights[0] @ z + u @ weights[1] @ u
    mpc = dc.LatentMPC(lqr, horizon=20, rate_limits=0.4, cost=cost)
    for y in np.random.default_rng(0).uniform([-1, -0.5], [1, 0.5], (6, 2)):
        state, _ = mpc.step(mpc.init(y), y)
        wanted = best_inputs((lqr.A, lqr.B), weights, mpc.latent(state), 20, 0.3, 0.08)
        np.testing.assert_allclose(state.plan.u, wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"horizon": 0}, "horizon"),
        ({"limits": {"speed": (0, 1)}}, "'speed'"),
        ({"limits": {"x0": (1, 0)}}, "reversed"),
        ({"rate_limits": -1.0}, "rate_limits"),
        ({"terminal": lambda x: x}, "one number"),
    ],
)
def test_bad_arguments_are_named(options, message):
    task = dc.Task(linear_plant(A, B, dt=0.1, discrete=True), cost=quadratic, horizon=5)
    with pytest.raises(dc.InputError, match=message):
        dc.MPC(task, **{"horizon": 3} | options)
