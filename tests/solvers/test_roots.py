import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dcontrol.solvers import roots

pytestmark = pytest.mark.usefixtures("x64")

FOLDED = {
    "a steep stretch": lambda x: x - 3 - 0.8 * jnp.tanh(20 * (x - 0.5)),
    "a limit": lambda x: x - 3 - 4 * jnp.clip(x - 0.5, 0, 3),
}


@pytest.mark.parametrize("name", FOLDED)
@pytest.mark.parametrize("unit", [1, 1e-6])
def test_a_fold_ends_the_descent_unless_it_may_be_crossed(name, unit):
    residual = lambda v: jnp.array([v[1] / unit - v[0], FOLDED[name](v[0]) + v[0] - v[1] / unit])
    guess = jnp.array([0.4, 0.0])
    point, found = roots.newton(residual, guess)
    assert not found and point[0] == pytest.approx(0.45, abs=0.1)
    point, found = roots.newton(residual, guess, folds=1)
    assert found and np.abs(residual(point)).max() < 1e-12


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_no_root_is_invented_far_past_a_fold(dtype):
    guesses = jnp.linspace(-3, 3, 50, dtype=dtype)[:, None]
    solve = lambda guess: roots.newton(lambda x: jnp.sin(x) + 1.5, guess, noise=jnp.abs, folds=2)
    assert not jax.vmap(solve)(guesses)[1].any()


def test_the_pseudoinverse_takes_the_least_step_in_the_given_units():
    J, scale = np.array([[1.0, 2, 3], [2, 4, 6]]), np.array([1e-3, 1, 1e3])
    residual = np.array([1.0, 2])
    expected = scale * (np.linalg.pinv(J * scale) @ residual)
    np.testing.assert_allclose(roots.pseudoinverse(jnp.array(J), scale) @ residual, expected)
    badly_scaled = jnp.array([[1e-12, 1], [1, 2e12]])
    np.testing.assert_allclose(roots.pseudoinverse(badly_scaled), [[2e12, -1], [-1, 1e-12]])


@pytest.mark.parametrize("copies", [1, 2])
def test_first_and_second_derivatives_of_a_root(copies):
    def cube_root(a):
        residual, guess = lambda x: jnp.tile(x**3 - a, copies), jnp.ones(2)
        return roots.implicit(residual, roots.newton(roots.frozen(residual, guess), guess)[0])[0]

    a = jnp.array([2.0, 8.0])
    first, second = jax.jit(jax.vmap(jax.value_and_grad(jax.grad(cube_root))))(a)
    np.testing.assert_allclose(first, a ** (-2 / 3) / 3)
    np.testing.assert_allclose(second, -2 / 9 * a ** (-5 / 3))
