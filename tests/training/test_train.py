import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import dcontrol as dc
from experiments.measures import prediction_ratio
from plants import cartpole
from tests.common import balancing, linear_plant, pendulum, quadratic
from tests.export.harness import Controller, needs_cc


@pytest.fixture(scope="module")
def swing_up():
    task = cartpole.task()
    return task, dc.train(task, require={"gain_db": 6, "phase_deg": 30}, progress=False)


def test_the_cart_pole_swings_up_with_the_required_margins(swing_up):
    task, run = swing_up
    assert dc.evaluate(task, run.policy, seed=5).settled >= 0.95
    dc.margins(task.plant, run.policy).require(gain_db=6, phase_deg=30)
    assert run.history["cost"][-1] < run.history["cost"][0] / 2


def test_the_latent_model_is_real(swing_up):
    task, run = swing_up
    A, B, Q, R = (getattr(run.policy, name) for name in "ABQR")
    P = scipy.linalg.solve_discrete_are(A, B, Q, R)
    np.testing.assert_allclose(
        run.policy.K, np.linalg.solve(R + B.T @ P @ B, B.T @ P @ A), 1e-6, 1e-8
    )
    assert prediction_ratio(task, run.policy) < 0.5


@needs_cc
def test_the_exported_c_swings_the_cart_pole_up(swing_up, tmp_path):
    task, run = swing_up
    controller, x = Controller(run.policy, tmp_path), np.array([0, 3.1, 0, 0])
    controller.init(x)
    for _ in range(task.horizon):
        x = task.plant.step(x, controller.step(x))
    assert np.cos(x[1]) > 0.9999 and abs(x[0]) < 0.02


def test_the_gain_limits_hold_in_nonlinear_simulation(swing_up):
    task, run = swing_up
    f = lambda x, u, p: cartpole.dynamics(x, p["scale"] * u, p)
    plant = dc.continuous(f, dt=0.05, states=4, inputs=1, params=task.plant.params | {"scale": 1})
    for limit, outward in zip(run.margins.local.gain, (0.98, 1.02), strict=True):
        for scale, decays in ((limit / outward, True), (limit * outward, False)):
            x = dc.simulate(
                plant.replace(params={"scale": scale}), run.policy, [0, 1e-7, 0, 0], steps=4000
            ).x
            assert (np.abs(x[-200:]).max() < 1e-7) == decays


def test_a_linear_plant_costs_what_its_lqr_does():
    rng = np.random.default_rng(3)
    A, B = rng.normal(size=(4, 4)) / 1.5, rng.normal(size=(4, 2))
    plant = linear_plant(A, B, dt=0.1, discrete=True)
    task = dc.Task(plant, cost=quadratic, start=dc.uniform(-1, np.ones(4)), horizon=50)
    K = dc.dare(A, B, np.eye(4), 0.1 * np.eye(2)).K
    found = dc.evaluate(task, dc.train(task, progress=False).policy).cost
    assert found <= 1.01 * dc.evaluate(task, lambda y: -K @ y).cost


def test_an_oven_in_kelvin_with_dead_time_a_hidden_state_and_an_unknown_loss():
    def f(x, u, p):
        flow, loss = 8 * (x[0] - x[1]), p["h"] * (x[1] - 293) + 5e-9 * (x[1] ** 4 - 293**4)
        return jnp.array([(u[0] - flow) / 300, (flow - loss) / 1500])

    names = {"states": ("heater", "load"), "inputs": 1, "outputs": ("load",)}
    plant = dc.continuous(f, dt=15, params={"h": 2}, input_limits=(0, 2000), delay=15, **names)
    cost = lambda x, u: (x[1] - 450) ** 2 + 1e-4 * u @ u
    start, vary = dc.uniform([293, 293], [400, 400]), {"h": (1.5, 2.5)}
    task = dc.Task(plant, cost=cost, goal={"load": 450}, start=start, vary=vary, horizon=100)
    run = dc.train(task, effort=0.3, progress=False)
    assert run.evaluation.settled >= 0.95 and abs(run.margins.offset).max() < 1e-6


def test_the_penalty_keeps_a_pid_stable_when_sampled_ten_times_faster():
    plant = linear_plant([[-25]], [[1]], dt=0.1)
    task = dc.Task(plant, cost=quadratic, start=dc.uniform([-1], [1]), horizon=40)
    start = dc.PID(1.0, 0.0, 1.3, dt=0.1)
    faster = lambda policy: dc.margins(plant.replace(dt=0.01), policy.replace(dt=0.01))
    assert dc.margins(plant, start).stable and not faster(start).stable
    run = dc.train(task, start, effort=0.5, progress=False)
    assert isinstance(run.policy, dc.PID) and run.policy.ki == 0
    faster(run.policy).require(fast_mode_radius=0.95)


class Gain(eqx.Module):
    gain: jax.Array

    def __call__(self, y):
        return -self.gain @ y


def test_a_users_module_is_stabilised_and_diverged_episodes_are_counted():
    plant = linear_plant([[1.3, 0.1], [0, 1]], [[0], [1]], dt=0.1, discrete=True)
    task = balancing(plant, horizon=40)
    run = dc.train(task, Gain(jnp.zeros((1, 2))), progress=False)
    assert isinstance(run.policy, Gain) and run.diverged > 0
    best = dc.dare([[1.3, 0.1], [0, 1]], [0, 1], np.eye(2), 0.1).K
    assert run.evaluation.cost <= 1.05 * dc.evaluate(task, Gain(best), seed=2**31).cost


def test_an_unstable_result_is_an_error_that_carries_the_run():
    task = balancing(pendulum(outputs=("angle",)), horizon=20)
    with pytest.raises(dc.TrainingError, match="unstable") as caught:
        dc.train(task, Gain(jnp.ones((1, 1))), effort=0.1, progress=False)
    assert not caught.value.run.margins.stable


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        (
            lambda: balancing(linear_plant(np.eye(2), [[1], [0]], dt=0.1)),
            {},
            "cannot be stabilised.*no input",
        ),
        (
            lambda: balancing(linear_plant([[1, 0], [0, 2]], [[1], [1]], [[1, 0]], dt=0.1)),
            {},
            "not show in the outputs",
        ),
        (lambda: balancing(pendulum(input_limits=(1, 2))), {}, "default `goal`.*cannot be held"),
        (lambda: balancing(goal=[0.5, 0], vary={"length": (0.5, 1)}), {}, "`vary`.*out of reach"),
        (lambda: balancing(horizon=10**6), {}, "GB is the limit"),
        (balancing, {"require": {"gain": 3}}, "`require` names 'gain'"),
        (balancing, {"policy": lambda y: -y[0]}, "no arrays to train"),
    ],
)
def test_bad_input_is_refused_before_training(task, options, message, monkeypatch):
    monkeypatch.setattr("dcontrol.training.session.Search", None)
    with pytest.raises(dc.InputError, match=message):
        dc.train(task(), **options)
