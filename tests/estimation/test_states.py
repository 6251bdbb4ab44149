import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.stats

import dcontrol as dc
from tests.common import differences, linear_plant, pendulum

A = np.array([[0.9, 0.2, 0], [-0.1, 0.8, 0.3], [0, 0, 1.0]])
B, C = np.array([[0], [0.5], [1.0]]), np.array([[1.0, 0, 0], [0, 1, 1]])
W, V = np.array([0.1, 0.0, 0.05]), np.array([0.2, 0.1])
PLANT = linear_plant(A, B, C, dt=1, discrete=True, process_noise=W, sensor_noise=V)


def record(steps=12):
    rng = np.random.default_rng(0)
    u, y = rng.normal(size=(steps, 1)), rng.normal(size=(steps, 2))
    y[3], y[5, 0] = np.nan, np.nan
    return u, y


def conditioned(u, y):
    """All states as one Gaussian, given the outputs that are there."""
    steps = len(y)
    chain = np.linalg.inv(np.eye(3 * steps) - np.kron(np.eye(steps, k=-1), A))
    mean = chain @ np.r_[np.zeros(3), (u[:-1] @ B.T).ravel()]
    spread = chain @ np.diag(np.r_[np.ones(3), np.tile(W**2, steps - 1)]) @ chain.T
    seen = np.isfinite(y.ravel())
    H, error = np.kron(np.eye(steps), C)[seen], y.ravel()[seen]
    S = H @ spread @ H.T + np.diag(np.tile(V**2, steps)[seen])
    gain = np.linalg.solve(S, H @ spread).T
    likelihood = scipy.stats.multivariate_normal(H @ mean, S).logpdf(error)
    return (mean + gain @ (error - H @ mean)).reshape(-1, 3), spread - gain @ H @ spread, likelihood


def test_the_filter_and_the_smoother_are_gaussian_conditioning():
    u, y = record()
    mean, spread, likelihood = conditioned(u, y)
    log = dc.Log(u, y, dt=1)
    smoothed, filtered = (f(PLANT, log, covariance=1) for f in (dc.smooth_states, dc.filter_states))
    np.testing.assert_allclose(smoothed.x, mean, atol=1e-10)
    np.testing.assert_allclose(smoothed.covariance[4], spread[12:15, 12:15], atol=1e-10)
    np.testing.assert_allclose(filtered.x[5], conditioned(u[:6], y[:6])[0][-1], atol=1e-10)
    np.testing.assert_allclose(filtered.covariance[-1], spread[-3:, -3:], atol=1e-10)
    assert filtered.log_likelihood == pytest.approx(likelihood)


def test_float32_survives_a_wide_prior_and_exact_sensors():
    plant = linear_plant([[1, 1], [0, 1]], [[0], [1]], [[1, 0]], dt=1, discrete=True)
    u, y = np.zeros((200, 1)), 1e-3 * np.random.default_rng(0).normal(size=(200, 1))
    run = lambda u, y: dc.filter_states(plant, (u, y), covariance=1e4, sensor_noise=1e-3)
    single, double = jax.jit(run)(u, y), run(u, y)
    assert single.x.dtype == np.float32
    np.testing.assert_allclose(single.covariance[5:], double.covariance[5:], rtol=0.05)


def test_the_likelihood_has_the_right_gradient(x64):
    y = np.random.default_rng(1).normal(0, 0.1, (15, 1))
    y[4] = np.nan

    def likelihood(p):
        plant = pendulum(outputs=("angle",), substeps=1).replace(params={"length": p[0]})
        options = {"process_noise": p[1], "sensor_noise": p[2], "covariance": 0.1}
        return dc.filter_states(plant, (np.ones((15, 1)), y), **options).log_likelihood

    at, likelihood = np.array([0.8, 0.05, 0.1]), jax.jit(likelihood)
    np.testing.assert_allclose(jax.grad(likelihood)(at), differences(likelihood, at), rtol=1e-5)


def test_the_iterated_smoother_finds_the_mode_of_the_posterior():
    plant = dc.discrete(
        lambda x, u, p: 0.8 * x + jnp.sin(x) / 2 + u,
        dt=1,
        states=1,
        inputs=1,
        output=lambda x, u, p: x + x**3 / 5,
        process_noise=0.3,
        sensor_noise=0.2,
    )
    u = np.random.default_rng(2).normal(size=(10, 1))
    y = dc.simulate(plant, u, [0.5]).y

    def misfit(x):
        moved = x[1:] - 0.8 * x[:-1] - np.sin(x[:-1]) / 2 - u[:-1, 0]
        return np.r_[x[0], moved / 0.3, (x + x**3 / 5 - y[:, 0]) / 0.2]

    mode = scipy.optimize.least_squares(misfit, np.zeros(10), xtol=1e-14, ftol=1e-14).x
    found = dc.smooth_states(plant, (u, y), covariance=1, iterations=25, damping=0.3)
    np.testing.assert_allclose(found.x[:, 0], mode, atol=1e-6)


def test_a_filter_without_noise_is_refused():
    with pytest.raises(dc.InputError, match="needs noise"):
        dc.filter_states(pendulum(), (np.zeros((5, 1)), np.zeros((5, 2))))
