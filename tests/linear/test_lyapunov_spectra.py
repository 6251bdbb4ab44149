import jax
import numpy as np
import pytest
import scipy.linalg
from jax.test_util import check_grads

import dcontrol as dc
from tests.common import differences


@pytest.mark.parametrize("seed", range(12))
def test_lyapunov_for_stable_unstable_and_defective_matrices(seed):
    rng, n = np.random.default_rng(seed), 2 + seed
    A, Q = rng.normal(size=(2, n, n))
    A = [0.4 * A / n**0.5 - 0.3 * np.eye(n), A, 1.5 * np.eye(n) + np.eye(n, k=1) * (n < 6)][
        seed % 3
    ]
    for ours, theirs in (
        (dc.dlyap(A, Q), scipy.linalg.solve_discrete_lyapunov(A, Q)),
        (dc.lyap(A, Q), scipy.linalg.solve_continuous_lyapunov(A, -Q)),
    ):
        np.testing.assert_allclose(ours, theirs, atol=1e-10 * np.abs(theirs).max())


def test_a_singular_lyapunov_equation_raises_or_is_nan():
    for solver, A in (
        (dc.dlyap, np.diag([2, 0.5])),
        (dc.lyap, [[0, 1], [-1, 0]]),
        (dc.lyap, [[0]]),
    ):
        with pytest.raises(dc.SolveError, match="no unique solution"):
            solver(A, np.ones(np.shape(A)))
    found = jax.vmap(lambda a: dc.dlyap(a, 3.0))(np.float32([0.5, 1, 2]))
    np.testing.assert_allclose(found.ravel(), [4, np.nan, -1], rtol=1e-5)


@pytest.mark.parametrize("solver", [dc.dlyap, dc.lyap])
@pytest.mark.parametrize("size", [0.2, 2.0])
def test_lyapunov_derivatives(solver, size, x64):
    A, Q = np.random.default_rng(0).normal(size=(2, 3, 3))
    check_grads(jax.jit(solver), (size * A - 0.5 * np.eye(3), Q), 2, atol=1e-4, rtol=1e-4, eps=1e-6)


def test_spectral_radius_where_power_iteration_fails():
    assert dc.spectral_radius([[0, 2], [-0.1, 0]]) == pytest.approx(0.2**0.5, rel=1e-14)
    assert dc.stability_loss(np.diag([1.1, 0.2])) == pytest.approx(0.2**2)
    assert dc.stability_loss(np.diag([0.7, 0.2]), margin=0.2) == 0


def test_spectral_radius_gradient(x64):
    gradient = jax.jit(jax.grad(dc.spectral_radius))
    for seed in range(10):
        M = np.random.default_rng(seed).normal(size=(4, 4))
        expected = differences(lambda M: np.abs(np.linalg.eigvals(M)).max(), M)
        np.testing.assert_allclose(gradient(M), expected, atol=1e-6)


@pytest.mark.parametrize(
    "M", [np.zeros((3, 3)), np.eye(3), np.eye(3, k=1), np.eye(9) + np.eye(9, k=1)]
)
def test_the_gradient_is_finite_at_repeated_eigenvalues(M):
    value, gradient = jax.value_and_grad(dc.stability_loss)(M.astype(np.float32))
    assert value == pytest.approx(0.01 * M[0, 0], rel=1e-4)
    assert np.isfinite(gradient).all()
    assert (np.trace(gradient) > 0) == (value > 0)
