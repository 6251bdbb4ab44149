"""Computed indices, loops, and what is refused."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import dcontrol as dc
from tests.export.harness import any_plant, export_law, needs_cc, replayed

pytestmark = needs_cc

GRID = np.random.default_rng(0).normal(size=(6, 5)).astype(np.float32)
KNOTS = np.linspace(-3, 3, 2000, dtype=np.float32) ** 3


def reads(y):
    i, j = y.astype(int)
    grid, both = GRID * y[0], jnp.stack([i, j])
    return [
        grid[i, j],
        grid[i],
        grid[:, both],
        grid.at[both, 1:4].get(mode="fill", fill_value=-9),
        jnp.take(grid, np.array([1, 40]), axis=0, fill_value=3),
        jnp.take_along_axis(grid, jnp.argmax(grid, 1, keepdims=True), 1),
        lax.dynamic_slice(grid, (i, j), (4, 4)),
        jnp.roll(grid[0], i),
        jnp.ones(30)[i],
        jnp.interp(y, KNOTS, np.sin(KNOTS)),
        jnp.interp(y[1], KNOTS[::100] + y[0], KNOTS[::100] * y[0]),
        jnp.searchsorted(KNOTS, y, side="right"),
        jax.scipy.ndimage.map_coordinates(GRID, list(y), order=1, mode="nearest"),
    ]


def writes(y):
    i, j = y.astype(int)
    grid, both = GRID * y[0], jnp.stack([i, j, i])
    return [
        grid.at[i, j].set(7.0),
        grid.at[both].add(y[1]),
        grid.at[1:3, j].max(y, mode="clip"),
        grid.at[np.array([0, 0]), 2].multiply(y),
        grid.at[1:, 1:].add(grid[:-1, :-1]),
        grid.at[:, both].add(grid[:, :3]),
        grid.at[np.array([9, 1])].min(y[1]),
        jax.vmap(lambda row, k: row.at[k].set(0.0))(grid, jnp.argmin(grid, 1)),
        lax.dynamic_update_slice(grid, grid[:2, :3] + 1, (i, j)),
    ]


def loops(y):
    lag = lambda total, row: (0.5 * total + row @ row * y[1], total * y)
    return [
        lax.fori_loop(0, 8, lambda k, root: (root + (1 + y**2) / root) / 2 + k, jnp.ones(2)),
        *lax.scan(lag, y[0], GRID * y[0], reverse=True),
        jnp.cumsum(GRID * y[0], 1),
        lax.cummax(GRID * y[0], 0, reverse=True),
        jnp.polyval(GRID[0], y),
        jax.checkpoint(jnp.sin)(y),
        jnp.einsum("ij,ik->jk", GRID * y[0], GRID),
        jnp.diag(jnp.outer(y, y)),
    ]


def small_arrays(y):
    matrix = GRID[:3, :3] @ GRID[:3, :3].T + jnp.diag(1 + jnp.append(y, 1) ** 2)
    return [
        jnp.sort(GRID[0] * y[0] + y[1]),
        jnp.linalg.solve(matrix, GRID[0, :3]),
        jnp.linalg.cholesky(matrix),
        jax.random.normal(jax.random.fold_in(jax.random.key(0), y[0].astype(int)), (3,)),
    ]


def fixed(y):
    """What depends on no argument may use anything, and so may what no result needs."""
    matrix = jnp.asarray(GRID[:5]) * 0.3
    drawn = lambda key, _: (jax.random.split(key)[0], jax.random.uniform(key))
    values = [
        jnp.abs(jnp.linalg.eigvals(matrix) * 1j).max(),
        jnp.linalg.pinv(matrix)[1, 2],
        lax.while_loop(lambda x: x > 1, lambda x: x / 3, matrix[0, 0] + 50),
        lax.fori_loop(0, 5000, lambda _, x: jnp.cos(x), matrix[0, 0]),
        lax.scan(drawn, jax.random.key(1), length=3)[1][2],
        jax.random.normal(jax.random.key(2)),
        jax.random.key_data(jax.random.split(jax.random.key(2, impl="rbg")))[1, 3] % 7,
        lax.fori_loop(0, 3, lambda _, x: x + jax.random.bits(jax.random.key(3)) % 99, 0.5),
        jnp.sort(matrix[0])[jax.random.randint(jax.random.key(4), (4,), 0, 5)].sum(),
        jax.jit(lambda y: (jax.scipy.special.gammaln(y), y))(y)[1],
    ]
    return [value * y for value in values]


@pytest.mark.parametrize("parts", [reads, writes, loops, small_arrays, fixed])
def test_c_agrees_with_jax_inside_and_outside_the_range(parts, tmp_path):
    law = jax.jit(lambda y: jnp.concatenate([part.ravel() for part in parts(y)], dtype=y.dtype))
    ys = np.random.default_rng(1).normal(0, 5, (100, 2)).astype(np.float32)
    wanted = np.array([law(y) for y in ys])
    export_law(law, tmp_path, plant=any_plant(2, wanted.shape[1]))
    np.testing.assert_allclose(replayed(tmp_path, ys), wanted, rtol=1e-4, atol=1e-4)


def test_a_running_sum_may_be_longer_than_a_loop(tmp_path):
    law = lambda y: jnp.cumsum(y * np.arange(1100))[np.array([5, -1])]
    export_law(law, tmp_path, plant=any_plant(1, 2))
    assert replayed(tmp_path, [[2]], "-O0").tolist() == [[5 * 6, 1099 * 1100]]


def test_printing_is_left_out(tmp_path):
    export_law(
        lambda y: (jax.debug.print("{}", lax.lgamma(y)), 2 * y)[1], tmp_path, plant=any_plant(1, 1)
    )
    assert replayed(tmp_path, [[3.0]]) == 6


class Single:
    """Its branches agree only while its state is in float32."""

    def init(self, y):
        return jnp.zeros(1, np.float32)

    def step(self, s, y):
        s = lax.cond(y[0] > 0, lambda: s + 1, lambda: jnp.zeros(1, np.float32))
        return s, s


def test_a_state_that_must_be_float32(tmp_path):
    dc.export_c(Single(), tmp_path, plant=any_plant(1, 1))
    assert replayed(tmp_path, [[1], [1], [-1]]).ravel().tolist() == [1, 2, 0]


class Dithered:
    def init(self, y):
        return jax.random.key(3)

    def step(self, key, y):
        key, own = jax.random.split(key)
        return key, y + jax.random.uniform(own, dtype=np.float32)


def test_a_state_that_is_a_random_key(tmp_path):
    policy, ys = Dithered(), np.zeros((5, 1), np.float32)
    dc.export_c(policy, tmp_path, plant=any_plant(1, 1))
    wanted = lax.scan(policy.step, policy.init(ys[0]), ys)[1]
    np.testing.assert_array_equal(replayed(tmp_path, ys), wanted)


REFUSED = {
    "eqx.error_if": lambda y: eqx.error_if(y, y[0] > 1e9, "too far"),
    "`while`": lambda y: lax.while_loop(lambda x: x[0] > 1, lambda x: x / 2, y),
    "`scan`": lambda y: lax.fori_loop(0, 5000, lambda _, x: jnp.sin(x), y),
    "`pure_callback`": lambda y: jax.pure_callback(np.sin, y, y),
    "`lgamma`": jax.scipy.special.gammaln,
    "float16": lambda y: y.astype(np.float16) * 3,
    "complex64": lambda y: jnp.abs(y * 1j),
    "`at\\[...\\].apply`": lambda y: y.at[0].apply(jnp.sin),
    "`sort` on so large": lambda y: jnp.sort(y * KNOTS[:100])[50:51],
    "`eig`|complex": lambda y: jnp.linalg.eigvals(y[0] * GRID[:5])[:1].real,
}


@pytest.mark.parametrize("name", REFUSED)
def test_the_rest_is_refused_by_name(name, tmp_path):
    with pytest.raises(dc.InputError, match=name):
        dc.export_c(REFUSED[name], tmp_path, plant=any_plant(1, 1))
