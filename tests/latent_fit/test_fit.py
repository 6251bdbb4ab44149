import dataclasses
import functools
import re
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import dcontrol as dc
from experiments.hidden_plants import affine_law, random_plant
from tests.export.harness import Controller, needs_cc

SMALL = {"states": 2, "distractors": 4, "outputs": 10, "inputs": 2}
TRUE = random_plant(7, **SMALL)


@functools.cache
def logged():
    return TRUE.log(6000, 0)


@functools.cache
def fitted():
    return dc.fit_latent(logged(), latent=3, R=TRUE.R)


def altered(**changes):
    log = logged()
    return dc.Log(**{"u": log.u, "y": log.y, "cost": log.cost, "dt": 1.0} | changes)


def ratio(true, logs, latent=2):
    policy = dc.fit_latent(logs, latent=latent, R=true.R).policy
    return true.cost(affine_law(policy)) / true.floor()


def actions(policy, outputs):
    def step(state, y):
        state, u = policy.step(state, y)
        return state, u

    with jax.enable_x64(True):
        return np.asarray(jax.lax.scan(step, policy.init(outputs[0]), jnp.asarray(outputs))[1])


@pytest.mark.parametrize(
    "options",
    [{}, {"rank": 1}, {"outputs": 5}, {"outputs": 1, "distractors": 0}],
    ids=["full cost", "rank-one cost", "few outputs", "one output"],
)
def test_the_cost_is_near_that_of_lqg(options):
    true = random_plant(3, **SMALL | options)
    assert 1 <= ratio(true, true.log(10_000, 1)) < 1.03


def test_feedback_in_the_logs_of_an_unstable_plant_biases_nothing():
    true = random_plant(4, **SMALL, radii=(1.05, 1.1))
    gain = dc.dare(true.A, true.B, true.Q, true.R).K @ np.linalg.pinv(true.C)
    fit = dc.fit_latent(true.log(10_000, 0, gain), latent=2, R=true.R)
    poles = [np.sort_complex(np.linalg.eigvals(A)) for A in (fit.policy.A, true.A[:2, :2])]
    np.testing.assert_allclose(*poles, atol=0.03)
    assert true.cost(affine_law(fit.policy)) < 1.03 * true.floor()


def test_short_logs_with_gaps():
    rng, log = np.random.default_rng(0), logged()
    u, y, cost = (np.where(rng.random(a.shape) < 0.04, np.nan, a) for a in (log.u, log.y, log.cost))
    holed = altered(u=u, y=y, cost=cost)
    assert ratio(TRUE, [holed[i : i + 15] for i in rng.permutation(400) * 15]) < 1.04


def test_units_and_offsets_change_nothing():
    log, rng = logged(), np.random.default_rng(0)
    y_unit, u_unit = 10 ** rng.uniform(-5, 5, 10), np.array([1e-3, 1e4])
    y = (log.y + 20) * y_unit
    other = altered(u=(log.u + 3) * u_unit, y=y, cost=1e6 * (log.cost + 5))
    policy = dc.fit_latent(other, latent=3, R=1e6 * TRUE.R / np.outer(u_unit, u_unit)).policy
    wanted = actions(fitted().policy, log.y[:30])
    np.testing.assert_allclose(actions(policy, y[:30]) / u_unit - 3, wanted, atol=0.03)


def test_the_goal_is_the_cheapest_equilibrium():
    # The state x + 1 costs what x did, so holding it near zero takes a steady input.
    true = dataclasses.replace(TRUE, C=np.vstack([np.eye(2, 6), TRUE.C[2:]]), V=1e-4 * np.eye(10))
    log, A, B = true.log(6000, 0), true.A[:2, :2], true.B[:2]
    cost = np.sum((log.y[:, :2] + 1) ** 2, 1) + 0.1 * np.sum(log.u**2, 1)
    policy = dc.fit_latent(dc.Log(log.u, log.y, dt=1, cost=cost), latent=2, R=0.1).policy
    gain = np.linalg.solve(np.eye(2) - A, B)
    u = -np.linalg.solve(gain.T @ gain + true.R, gain.T @ np.ones(2))
    np.testing.assert_allclose(policy.goal.u, u, atol=0.1)
    np.testing.assert_allclose(policy.goal.y[:2], gain @ u, atol=0.05)
    at_goal = actions(policy, np.tile(policy.goal.y, (5, 1)))
    np.testing.assert_allclose(at_goal, np.tile(policy.goal.u, (5, 1)), atol=1e-4)


def test_the_gain_is_the_riccati_gain():
    policy = fitted().policy
    A, B, Q, R = policy.A, policy.B, policy.Q, policy.R
    P = scipy.linalg.solve_discrete_are(A, B, Q, R)
    assert isinstance(policy, dc.LatentLQR) and A.shape == (3, 3)
    np.testing.assert_allclose(R, TRUE.R, atol=1e-7)
    np.testing.assert_allclose(policy.K, np.linalg.solve(R + B.T @ P @ B, B.T @ P @ A), atol=1e-6)


def test_the_reported_error_is_that_of_the_policy_on_a_new_log():
    first, log = TRUE.log(30_000, 4), TRUE.log(10_000, 5)
    fit = dc.fit_latent(first, latent=3, R=0.1)
    policy, ahead = fit.policy, np.arange(1, 9990)[:, None] + np.arange(8)

    def step(state, row):
        state = policy.step(state, row[0], applied=row[1])[0]
        return state, policy.latent(state)

    z = jax.lax.scan(step, policy.init(log.y[0]), (log.y[1:9990], log.u[:9989]))[1]
    missed = jax.vmap(policy.predict_cost)(z, log.u[ahead]) - log.cost[ahead]
    variance = np.var(first.cost - 0.1 * np.sum(first.u**2, 1))
    assert np.abs(np.mean(missed, 0)).max() < 0.1 * variance**0.5
    assert np.mean(missed**2) / variance == pytest.approx(fit.error, rel=0.25)
    assert fit.errors[0] < fit.error < fit.naive_error and not fit.problems
    assert fit.used == 2 and "2 of the 3 latent coordinates" in repr(fit)


def check_that_it_ships(policy, outputs, folder):
    wanted = actions(policy, outputs)
    dc.save(policy, folder / "policy.dcz")
    np.testing.assert_array_equal(actions(dc.load(folder / "policy.dcz"), outputs), wanted)
    controller = Controller(policy, folder, inputs=2)
    controller.init(outputs[0])
    np.testing.assert_allclose([controller.step(y) for y in outputs], wanted, atol=1e-3)


@needs_cc
def test_it_works_where_any_policy_does(tmp_path):
    true = random_plant(3, **SMALL | {"outputs": 5})
    policy = dc.fit_latent(true.log(6000, 0), latent=2, R=0.1, input_limits=(-1, 2)).policy
    assert len(policy.encoder.taps)
    check_that_it_ships(policy, true.log(20, 1).y, tmp_path)
    plant = dc.discrete(
        lambda x, u, p: true.A @ x + true.B @ u,
        dt=1.0,
        states=6,
        inputs=2,
        output=lambda x, u, p: true.C @ x,
    )
    run = dc.simulate(plant, policy, [9, 9, 0, 0, 0, 0], steps=150)
    assert (run.u.min(), run.u.max()) == (-1, 2) and np.abs(run.x[-1]).max() < 0.1
    assert dc.margins(plant, policy).stable
    held = np.linalg.solve(np.eye(6) - true.A, true.B @ [0.5, 0.5])
    run = dc.simulate(plant, policy, np.zeros(6), steps=150, reference=true.C @ held)
    np.testing.assert_allclose(run.x[-1], held, atol=0.15 * np.abs(held).max())


@needs_cc
@pytest.mark.filterwarnings("ignore:The model hardly predicts")
def test_the_neural_observer_undoes_a_nonlinear_sensor(tmp_path):
    log = random_plant(5, states=2, distractors=2, outputs=4, loudness=2, sensor=0.01).log(4000, 0)
    log = dc.Log(log.u, np.exp(log.y), dt=1, cost=log.cost)
    linear = dc.fit_latent(log, latent=2, R=0.1)
    neural = dc.fit_latent(log, latent=2, R=0.1, observer="neural", hidden=(24,))
    assert neural.errors[0] < 0.5 * linear.errors[0]
    check_that_it_ships(neural.policy, log.y[:20], tmp_path)


def test_memory_is_linear_in_the_outputs():
    log, rng = logged()[:2500], np.random.default_rng(0)
    wide = dc.Log(log.u, log.y @ rng.normal(size=(10, 5000)), dt=1, cost=log.cost)
    tracemalloc.start()
    fit = dc.fit_latent(wide, latent=2, R=0.1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.2 * wide.y.nbytes and fit.errors[0] < 0.2


def test_doubtful_logs_are_named():
    log, gain = logged(), np.linalg.pinv(TRUE.C)[:2]
    for message, logs, settings in (
        ("excite the plant too little.*follows", TRUE.log(3000, 0, 0.1 * gain, shake=0), {}),
        ("excite the plant too little.*noise", TRUE.log(3000, 0, shake=0.01), {}),
        ("collapsed", altered(cost=np.random.default_rng(0).permutation(log.cost)), {}),
        ("larger `latent`", log, {"latent": 1}),
        ("0.[45]\\d* times as much as `R`", log, {"R": 0.2}),
    ):
        with pytest.warns(UserWarning) as caught:
            fit = dc.fit_latent(logs, **{"latent": 2, "R": 0.1} | settings)
        assert fit.problems == tuple(str(each.message) for each in caught)
        assert re.search(message, repr(fit))
        assert np.isfinite(fit.policy.K).all()


def test_bad_arguments():
    log = logged()
    for message, logs, settings in (
        ("Log 1 has no costs", [log, altered(cost=None)], {}),
        ("cost is constant", altered(cost=np.ones(6000)), {}),
        ("cost in the logs is missing", altered(cost=np.full(6000, np.nan)), {}),
        ("'u1' is constant", altered(u=log.u * [1, 0]), {}),
        ("output is constant", altered(y=np.ones(6000)), {}),
        ("too few samples", log[:50], {}),
        ("positive definite", log, {"R": [1, 0]}),
        ("`R` must have shape", log, {"R": np.eye(3)}),
        ("`latent`", log, {"latent": 0}),
        ("linear, neural", log, {"observer": "kalman"}),
    ):
        with pytest.raises(dc.InputError, match=message):
            dc.fit_latent(logs, **{"latent": 2, "R": 0.1} | settings)
