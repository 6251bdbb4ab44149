import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dcontrol.linear.balancing import balancing, equilibration
from dcontrol.linear.factors import unpivoted_inverse
from dcontrol.linear.response.frequency import resolvent, transfer


@pytest.mark.parametrize("xp", [np, jnp])
def test_balancing_undoes_a_change_of_units(xp, x64):
    units = np.array([1e-4, 1.0, 1e5])
    skewed = np.ones((3, 3)) * units[:, None] / units[None]
    d = np.asarray(balancing(xp.asarray(skewed), 60))
    np.testing.assert_allclose(d / d[1], units, rtol=1e-6)
    both = balancing(xp.stack([skewed, skewed.T]), 60)
    np.testing.assert_allclose(both, [d, 1 / d], rtol=1e-6)


def test_equilibration_leaves_empty_rows_alone():
    sizes = np.outer([1e-8, 0, 1e3], [1.0, 1e6])
    rows, columns = equilibration(sizes)
    np.testing.assert_allclose(sizes / rows / columns, [[0.5, 0.5], [0, 0], [0.5, 0.5]])


@pytest.mark.parametrize("dt", [None, 0.1])
def test_the_response_is_the_same_in_numpy_and_under_jit(dt, x64):
    A, B, C = np.array([[0.0, 1], [-0.2, -0.3]]), np.array([[0.0], [1]]), np.array([[1.0, 0]])
    w = np.array([[0.0, 0.5], [2.0, 9.0]])
    s = 1j * w if dt is None else np.exp(1j * w * dt)
    for function in (transfer, jax.jit(transfer, static_argnums=4)):
        np.testing.assert_allclose(function(A, B, C, w, dt)[..., 0, 0], 1 / (s**2 + 0.3 * s + 0.2))


def test_the_resolvent_steps_off_a_pole_only_if_asked():
    integrator = np.zeros((1, 1)), np.ones((1, 1)), np.array([0j, 1j])
    with pytest.raises(np.linalg.LinAlgError):
        resolvent(*integrator)
    on_pole, beside = resolvent(*integrator, off_poles=True).ravel()
    assert 1e12 < abs(on_pole) < np.inf and beside == -1j


@pytest.mark.parametrize("diagonal", [[3.0], [3.0, -4.0], [5.0, -6.0, 7.0, -8.0]])
def test_the_unpivoted_inverse_and_its_sign(diagonal, x64):
    A = np.diag(diagonal) + np.random.default_rng(0).uniform(-1, 1, (len(diagonal),) * 2)
    inverse, sign = jax.jit(unpivoted_inverse)(A)
    np.testing.assert_allclose(inverse, np.linalg.inv(A))
    assert sign == np.sign(np.linalg.det(A))
