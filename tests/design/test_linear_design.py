import control
import jax
import numpy as np
import pytest
import scipy.linalg

import dcontrol as dc
from experiments import four_disk
from tests.common import differences, linear_plant, pendulum

A, B, C = (
    np.array([[0.9, 0.3, 0], [-0.2, 0.8, 0.4], [0, 0, 1.02]]),
    np.array([[0], [0.5], [1]]),
    np.array([[1, 0, 0.5]]),
)
EYE = np.eye(3)


def loop_cost(a, b, c, d, D=0.0):
    """The stationary cost of the sampled example, from the loop's own equations."""
    through = np.linalg.inv(1 - d * D)
    u, noisy_u = through @ np.hstack([d @ C, c]), through @ d
    closed = np.block([[A, np.zeros((3, len(a)))], [b @ C, a]]) + np.vstack([B, b * D]) @ u
    noisy = np.vstack([np.zeros((3, 1)), b]) + np.vstack([B, b * D]) @ noisy_u
    assert np.abs(np.linalg.eigvals(closed)).max() < 1
    X = scipy.linalg.solve_discrete_lyapunov(closed, np.pad(EYE, (0, len(a))) + noisy @ noisy.T)
    return np.trace(X[:3, :3]) + (u @ X @ u.T + noisy_u**2).item()


@pytest.mark.parametrize("D", [0.0, 0.4])
@pytest.mark.parametrize(
    ("options", "cost"), [({}, 33.897376), ({"order": 2}, 38.963001), ({"direct": True}, 26.627)]
)
def test_lqg_costs(options, cost, D):
    found = dc.lqg(dc.StateSpace(A, B, C, D, dt=1), EYE, 1, EYE, 1, **options)
    k = found.controller
    assert found.cost == pytest.approx(cost, abs=5e-4 if "direct" in options else 5e-7)
    assert loop_cost(k.A, k.B, k.C, k.D, D) == pytest.approx(found.cost, rel=1e-9)
    assert len(k.A) == options.get("order", 3) and k.D.any() == ("direct" in options)


@pytest.mark.parametrize(("q", "order"), [(0.1, 4), (2000, 2)])
def test_four_disk_designs_are_stationary_and_beat_truncation(q, order):
    found = four_disk.matrices(four_disk.design(q, order))
    cut = four_disk.cost(*four_disk.truncated(four_disk.design(q), order), q)
    assert four_disk.cost(*found, q) < cut
    assert four_disk.slope(found, q) < 1e-3


@pytest.mark.parametrize("dt", [None, 0.1])
def test_lqr_and_kalman_match_python_control(dt):
    system, peer = dc.StateSpace(A, B, C, 0.3, dt=dt), control.ss(A, B, C, 0.3, dt or 0)
    np.testing.assert_allclose(dc.lqr(peer, EYE, 2).K, control.lqr(peer, EYE, 2)[0])
    on_outputs = control.lqr(peer, 5 * C.T @ C, 2 + 5 * 0.09, 5 * 0.3 * C.T)[0]
    np.testing.assert_allclose(dc.lqr(system, 5, 2).K, on_outputs)
    found = dc.kalman(system, 3, 2, Bw=B, Dv=0.5)
    gain, P, _ = (control.dlqe if dt else control.lqe)(A, B, C, 3, 0.5)
    np.testing.assert_allclose(found.predictor_gain, gain)
    np.testing.assert_allclose(found.P, P)
    np.testing.assert_allclose((A if dt else EYE) @ found.filter_gain, gain)
    with pytest.raises(dc.SolveError, match="not detectable"):
        dc.kalman(dc.StateSpace(2 * EYE, B, C, dt=dt), EYE, 1)


def test_the_lqg_cost_is_differentiable(x64):
    cost = lambda A: dc.lqg(dc.StateSpace(A, B, C, dt=1), EYE, 1.0, EYE, 1.0).cost
    np.testing.assert_allclose(jax.jit(jax.grad(cost))(A), differences(cost, A), rtol=1e-5)


@pytest.mark.parametrize(("continuous", "delay"), [(False, 0), (True, 0), (False, 0.04)])
def test_lqr_with_integral_action_on_the_nonlinear_plant(continuous, delay):
    plant = pendulum(delay=delay)
    trim = dc.trim(plant, fix={"angle": 0.2})
    system = dc.linearize(plant, trim.x, trim.u, continuous)
    design = dc.lqr(system, np.eye(2), 0.1, integral=30, integrate=["angle"])
    found = dc.simulate(
        plant,
        design.policy(trim),
        [2 * np.pi, 0],
        steps=600,
        disturbance=1,
        reference={"angle": -0.1},
    )
    np.testing.assert_allclose(found.x[-1], [2 * np.pi - 0.1, 0], atol=1e-4)
    if not continuous:
        assert dc.margins(plant, design.policy(trim)).spectral_radius == pytest.approx(
            max(np.abs(np.linalg.eigvals(_augmented(system, design.K))))
        )


def _augmented(system, K):
    n = len(system.A)
    A = np.block([[system.A, np.zeros((n, 1))], [0.02 * system.C[:1], 1]])
    return A - np.vstack([system.B, 0]) @ K


@pytest.mark.parametrize("options", [{}, {"direct": True}, {"order": 2}])
def test_the_lqg_policy_has_the_cost_that_was_promised(options):
    plant = linear_plant(A, B, C, dt=1, discrete=True, process_noise=1, sensor_noise=1)
    trim = dc.trim(plant)
    design = dc.lqg(dc.linearize(plant, trim.x, trim.u), EYE, 1, EYE, 1, **options)
    run = dc.simulate(plant, design.policy(trim), np.zeros((200, 3)), steps=1000)
    assert np.mean((run.x[:, 101:] ** 2).sum(2) + run.u[:, 100:, 0] ** 2) == pytest.approx(
        design.cost, rel=0.02
    )
    with pytest.raises(dc.InputError, match="does not give its state"):
        dc.lqr(design.system, EYE, 1).policy(trim)
