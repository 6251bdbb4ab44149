import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import dcontrol as dc
from plants import motor
from tests.common import balancing, linear_plant, pendulum

ANGLE_ONLY = pendulum(outputs=("angle",))


@pytest.mark.parametrize(
    ("plant", "encoder", "kind"),
    [
        (pendulum(), None, "WindowEncoder"),
        (ANGLE_ONLY, None, "ObserverEncoder"),
        (pendulum(delay=0.04), None, "ObserverEncoder"),
        (ANGLE_ONLY, dc.encoders.Window(3), "WindowEncoder"),
        (pendulum(), eqx.nn.MLP(2, 5, 8, 1, jnp.tanh, key=jax.random.key(0)), "FunctionEncoder"),
    ],
)
def test_a_new_latent_lqr_holds_its_goal_with_its_own_riccati_gain(plant, encoder, kind):
    task = balancing(plant, goal={"angle": 0.1})
    policy = dc.LatentLQR(task, encoder=encoder)
    assert type(policy.encoder).__name__ == kind
    A, B, Q, R = policy.A, policy.B, policy.Q, policy.R
    P = scipy.linalg.solve_discrete_are(A, B, Q, R)
    np.testing.assert_allclose(policy.K, np.linalg.solve(R + B.T @ P @ B, B.T @ P @ A), atol=1e-6)
    state, u = policy.step(policy.init(task.goal.y), task.goal.y)
    np.testing.assert_allclose(u, task.goal.u, atol=1e-4)
    state, u = policy.step(state, task.goal.y + 0.005)
    np.testing.assert_allclose(u, task.goal.u - policy.K @ policy.latent(state), atol=1e-4)
    found = dc.margins(plant, policy)
    assert found.stable and np.abs(found.offset).max() < 1e-9


def test_on_a_linear_plant_it_starts_as_the_lqr_with_an_exact_model():
    A, B, S = np.array([[1.1, 50.0], [0, 0.9]]), np.array([[0], [1e-3]]), np.array([[0.01], [0.0]])
    cost = lambda x, u: x[0] ** 2 + 1e3 * x[1] ** 2 + 0.1 * u @ u + 2 * x @ S @ u
    plant = linear_plant(A, B, dt=0.1, discrete=True)
    policy = dc.LatentLQR(
        dc.Task(plant, cost=cost, start=dc.uniform([-5, -0.1], [5, 0.1]), horizon=80)
    )
    y, inputs = np.array([3.0, 0.05]), np.array([[-20.0], [5.0], [-9.0]])
    state, u = policy.step(policy.init(y), y)
    np.testing.assert_allclose(u, -dc.dare(A, B, np.diag([1, 1e3]), 0.1, S).K @ y, rtol=1e-4)
    true = [cost(*row) for row in zip(dc.simulate(plant, inputs, y).x, inputs, strict=False)]
    np.testing.assert_allclose(policy.predict_cost(policy.latent(state), inputs), true, rtol=0.05)


def test_the_gradient_reaches_the_weights_through_the_riccati_equation(x64):
    task = balancing(horizon=20)
    policy, x0 = dc.LatentLQR(task, latent=3), np.array([[0.1, 0.0]])
    program = dc.compile(task, policy)
    nudged = lambda d: eqx.tree_at(lambda p: p.model.G, policy, policy.model.G + d)
    expected = float(program.cost(nudged(1e-6), x0) - program.cost(nudged(-1e-6), x0)) / 2e-6
    assert abs(expected) > 1e-3
    assert program.value_and_grad(policy, x0)[1].model.G.item() == pytest.approx(expected, rel=1e-4)


def test_integral_action_is_on_where_the_holding_input_moves():
    task = motor.task()
    policy, loaded = dc.LatentLQR(task), task.plant.replace(params={"load": 0.04})
    assert dc.simulate(loaded, policy, [0, 0], steps=200, reference=[250]).y[-1] == pytest.approx(
        250
    )
    assert dc.LatentLQR(balancing(vary={"length": (0.9, 1.1)})).integral.size == 0


@pytest.mark.parametrize("kind", [dc.LatentLQR, dc.MLP])
def test_angles_wrap_and_inputs_are_limited(kind):
    policy = kind(balancing(pendulum(input_limits=(-1, 1))))
    act = lambda y: policy.step(policy.init(y), y)[1]
    np.testing.assert_allclose(act([0.1 + 4 * np.pi, 0.0]), act([0.1, 0.0]), rtol=1e-3)
    inputs = jax.vmap(act)(np.random.default_rng(0).normal(size=(200, 2)))
    assert (inputs.min(), inputs.max()) == (-1, 1)
    assert dc.margins(pendulum(dt=0.002), policy.replace(dt=0.002)).stable


def test_bound_methods_can_be_compiled_and_mapped():
    policy, plant, y = dc.LatentLQR(balancing()), pendulum(), np.float32([0.1, 0])
    _, u = jax.jit(policy.step)(policy.init(y), y)
    assert jax.vmap(policy.step)(jax.vmap(policy.init)(y[None]), y[None])[
        1
    ].item() == pytest.approx(u.item())
    np.testing.assert_allclose(jax.jit(plant.step)(y, u), plant.step(y, u), rtol=1e-5)


def test_pid_follows_its_equation():
    policy = dc.PID(2.0, 3.0, 0.5, dt=0.1, reference=1.0, bias=4.0)
    state, u = policy.step(policy.init([0.0]), [0.0])
    assert u == pytest.approx(4 + 2 + 0.3)
    state, u = policy.step(state, [0.2], reference=[2.0])
    assert u == pytest.approx(4 + 3.6 + 0.3 + 0.54 - 1)


def test_an_integrator_never_pauses_inside_the_limits():
    policy = dc.LatentLQR(balancing(), integral=True, hidden=(3,), latent=4)
    ys = np.random.default_rng(0).normal(0, 0.02, (200, 2)).astype(np.float32)
    steps = [policy.step(policy.init(y), y) for y in ys]
    assert all(abs(u) < 6 and state.integral != 0 for state, u in steps)


def test_pid_does_not_wind_up():
    plant = linear_plant([[-1]], [[1]], dt=0.05, input_limits=(-1, 1))
    reference = np.r_[np.full(400, 5.0), np.full(60, 0.5)]
    run = lambda **k: dc.simulate(
        plant, dc.PID(2, 4, dt=0.05, **k), [0], steps=460, reference=reference
    )
    assert run(limits=(-1, 1)).y[-1] == pytest.approx(0.5, abs=0.02)
    assert run().y[-1] == pytest.approx(1)


def test_the_derivative_branch_wraps_limits_and_retimes():
    policy = dc.WithDerivative(lambda y: 0 * y[:1], [[2.0, 0]], dt=0.1, angles=[0], limits=(-3, 3))
    state = policy.init([np.pi - 0.05, 0.0])
    assert policy.step(state, [0.05 - np.pi, 0.0])[1] == pytest.approx(-2, rel=1e-4)
    assert policy.replace(dt=0.01).step(state, [0.05 - np.pi, 0.0])[1] == -3
    with pytest.raises(dc.InputError, match="cannot change"):
        dc.WithDerivative(dc.LatentLQR(balancing(ANGLE_ONLY)), 0.0, dt=0.02).replace(dt=0.01)
