"""JAX functions and their derivatives: the reference against JAX, LLVM against the reference."""

import functools

import jax
import jax.numpy as jnp
import jax.scipy.linalg as linalg
import mpmath
import numpy as np
import pytest
from jax import lax, random

from dcontrol.compiler import graph
from tests.compiler import harness

pytestmark = pytest.mark.usefixtures("x64")


@jax.custom_vjp
def doubled_gradient(x):
    return x


doubled_gradient.defvjp(lambda x: (x, None), lambda _, g: (2 * g,))


def place(x):
    """An index that differs between episodes, and is sometimes out of range."""
    return (x[0] * 4 * len(x)).astype(np.int32)


def square(x, w):
    """Well conditioned, with pivots that differ between episodes."""
    return w / len(x) ** 0.5 + jnp.eye(len(x))[::-1] * 2 + jnp.outer(jnp.sin(40 * x), x) * 6


def definite(x, w):
    return w @ w.T + jnp.outer(x, x) + jnp.eye(len(x))


def key_of(x):
    return random.key((x[0] * 1e12).astype(np.int64))


def nested_loops(x, w):
    inner = lambda c: lax.scan(lambda d, _: (jnp.sin(d) * w[0] + c[0], None), c + x, length=3)[0]
    return lax.scan(lambda c, _: (inner(c), None), x, length=4)[0]


def every_triangular_solve(x, w):
    a, cases = definite(x, w) + jnp.triu(w) / 9, np.ndindex(2, 2, 2)
    return [
        lax.linalg.triangular_solve(
            a,
            w[:, :2] if left else w[:2],
            left_side=bool(left),
            lower=bool(lower),
            transpose_a=bool(turned),
            unit_diagonal=i % 3 == 0,
        )
        for i, (left, lower, turned) in enumerate(cases)
    ]


def moved_keys(x, w):
    keys = random.split(key_of(x), len(x))
    chosen = [
        keys[place(x) % len(x)],
        jnp.take(keys, place(x)),
        jnp.where(x > 0, keys, keys[::-1]).at[place(x)].set(random.key(3)),
        jnp.concatenate([keys, keys[:1]]).reshape(2, -1).T,
        lax.cond(x[1] > 0, lambda: keys[0], lambda: keys[1]),
    ]
    return [random.key_data(key) for key in chosen]


def keys_in_a_scan(x, w):
    def step(key, other):
        key, used = random.split(key)
        return key, (used, random.bits(other))

    key, (used, bits) = lax.scan(step, random.key(1), random.split(key_of(x), 3))
    return random.key_data(key), random.key_data(used), bits


# Each is a function of a vector x, which is an episode's own, and of a shared square matrix w.
DIFFERENTIABLE = {
    "arithmetic": [
        lambda x, w: jnp.tanh(x) * jnp.sin(x[0]) + jnp.cos(x) ** 2 / (2 + w[0, 0] ** 2),
        lambda x, w: jnp.where(x > 0, jnp.clip(x, 0, 0.2), w[0] * x) + jnp.max(x) + x % 0.7,
        lambda x, w: jax.nn.relu(doubled_gradient(x) * w[0]) + jax.nn.softplus(x) / 3,
        lambda x, w: jax.nn.softmax(x) + jax.nn.gelu(x) + jax.nn.sigmoid(w[0]) + jnp.sinc(x),
        lambda x, w: jnp.hypot(x, w[0]) + jnp.logaddexp(x, w[1]) + jnp.nan_to_num(x) ** -2,
        lambda x, w: (
            jnp.polyval(w[0, :3], x) + jnp.linalg.norm(x) + jnp.exp2(x) + lax.erf_inv(x / 9)
        ),
        lambda x, w: jax.checkpoint(lambda x: jnp.cross(x[:3], w[0, :3]) * x[0])(x),
    ],
    "products": [
        lambda x, w: jnp.tanh(w @ x) + (x @ w) * (x @ x) / 50,
        lambda x, w: np.eye(len(x), k=1) @ x + w[0] * x[0],
        lambda x, w: jnp.sin(jnp.outer(x, x) @ w).T.sum(0) / 9 + jnp.diag(x) @ w[0],
        lambda x, w: jnp.einsum("bi,bj,j->bi", w[:2], w[1:3], x),
        lambda x, w: [jnp.convolve(x, w[0, :3], mode) for mode in ("full", "valid")],
    ],
    "indexing": [
        lambda x, w: x.at[1].add(w[1, 0] * x[0]).at[0].set(x[-1])[::-1] + jnp.roll(x, 1) / 3,
        lambda x, w: x.at[np.array([0, 0, 1])].add(w[0, :3] * x[:3]),
        lambda x, w: jnp.pad(x[np.array([2, 0])], (1, len(x) - 3)) * w[1] + x / 2,
        lambda x, w: x * x[jnp.argmax(x)] + w[jnp.argmin(x)] + jnp.roll(x, place(x)),
        lambda x, w: x.at[jnp.stack([99, place(x)])].get(mode="fill", fill_value=2.0),
        lambda x, w: (
            w.at[place(x)].add(x)
            + lax.dynamic_update_slice(w, x[None, :2], (np.int32(1), place(x)))
        ),
        lambda x, w: jnp.take_along_axis(w, (x[:, None] > 0).astype(int), 1),
        lambda x, w: jnp.interp(x[:2], jnp.linspace(-0.4, 0.4, len(x)), w[0]),
    ],
    "ordering": [
        lambda x, w: (jnp.sort(x) * w[0], jnp.sort(w[:3] * x[0], 0)),
        lambda x, w: (jnp.cumsum(x), lax.cumsum(w * x[0], 1, reverse=True), lax.top_k(x, 2)[0]),
    ],
    "control": [
        lambda x, w: lax.cond(x[0] > 0, lambda: x * w[0], lambda: jnp.sin(x)),
        lambda x, w: lax.switch(place(x), [jnp.sin, lambda x: w @ x, lambda x: w[0]], x),
        lambda x, w: lax.fori_loop(0, 3, lambda i, c: c * w[i] + i, x),
        lambda x, w: lax.scan(lambda c, r: (c / 2 + r @ x, jnp.sin(c)), x[0], w, reverse=True),
        nested_loops,
        lambda x, w: lax.custom_root(
            lambda y: y**3 - x, x, lambda *_: jnp.cbrt(x), lambda g, y: y / g(jnp.ones_like(y))
        ),
    ],
    "solves": [
        lambda x, w: jnp.linalg.solve(square(x, w), x),
        lambda x, w: (jnp.linalg.inv(square(x, w)), jnp.linalg.slogdet(square(x, w))),
        lambda x, w: linalg.cho_solve(linalg.cho_factor(definite(x, w)), x),
    ],
}
OTHERS = {
    "factors": [
        lambda x, w: [lax.linalg.lu(a) for a in (square(x, w)[1:], square(x, w)[:, 1:])],
        lambda x, w: lax.linalg.lu(jnp.stack([square(x, w), w])),
        lambda x, w: jnp.linalg.cholesky(jnp.stack([definite(x, w), -definite(x, w)])),
        lambda x, w: lax.linalg.lu_pivots_to_permutation(jnp.int32(x[1:] > 0) * 2, len(x)),
        lambda x, w: jnp.linalg.det(square(x, w)),
        lambda x, w: jnp.linalg.qr(square(x, w)[:, 1:]) + jnp.linalg.qr(jnp.triu(w), "complete"),
        every_triangular_solve,
    ],
    "random": [
        lambda x, w: [random.bits(key_of(x), x.shape, f"uint{n}") for n in (8, 16, 32, 64)],
        lambda x, w: random.uniform(key_of(x), x.shape) + random.rademacher(key_of(x), x.shape),
        lambda x, w: random.normal(random.fold_in(random.PRNGKey(7), place(x)), x.shape),
        lambda x, w: random.randint(key_of(x), (), 0, 9, np.int32),
        lambda x, w: jax.vmap(random.bits)(random.split(key_of(x), len(x))),
        moved_keys,
        keys_in_a_scan,
    ],
    "whole numbers": [
        lambda x, w: [
            jnp.searchsorted(jnp.linspace(-1, 1, len(x)), x, s) for s in ("left", "right")
        ],
        lambda x, w: jnp.argsort(jnp.where(x > 0.2, -jnp.nan, jnp.round(x * 3))),
        lambda x, w: lax.sort((x > 0, jnp.int32(w[0] * 5), x), num_keys=2),
        lambda x, w: (lax.cummax(x), jnp.cumprod(x), jnp.argmax(jnp.log(x)), jnp.argmax(x > 0)),
        lambda x, w: lax.bitcast_convert_type(
            lax.bitcast_convert_type(x, np.int8)[:, 4:], np.int32
        ),
        lambda x, w: lax.while_loop(lambda c: c @ c < 30, lambda c: c * 2 + w[0], x),
        lambda x, w: jax.vmap(lambda a: lax.while_loop(lambda c: c < 1, lambda c: c + 0.4, a))(x),
    ],
}
SIZES = {"solves": (3, 7), "factors": (3, 7)}
CASES = [(name, n) for name in DIFFERENTIABLE | OTHERS for n in SIZES.get(name, (3, 19))]


def with_derivative(function, x, w):
    results, pull = jax.vjp(function, x, w)
    return results, pull(jax.tree.map(lambda a: a + 1, results))


@functools.cache
def case(name, size):
    """The compiled JAX function, its graph, and the arguments of three episodes."""
    functions = OTHERS.get(name) or [
        functools.partial(with_derivative, function) for function in DIFFERENTIABLE[name]
    ]
    together = jax.jit(lambda x, w: jax.tree.leaves([function(x, w) for function in functions]))
    rng = np.random.default_rng(size)
    x, w = rng.normal(size=(3, size)) / 3, rng.normal(size=(size, size)) / 3
    x[:, 0] = 0.35 / size, -0.6, 0.45
    return together, harness.lowered(together, (x, w), (True, False)), x, w


def assert_agree(found, expected):
    for i, (a, b) in enumerate(zip(found, expected, strict=True)):
        assert (a.shape, a.dtype) == (b.shape, b.dtype), f"result {i}"
        if a.dtype.kind == "f":
            np.testing.assert_allclose(a, b, rtol=1e-9, atol=1e-11, err_msg=f"result {i}")
        else:
            np.testing.assert_array_equal(a, b, err_msg=f"result {i}")


@pytest.mark.parametrize(("name", "size"), CASES)
def test_the_reference_equals_jax_and_machine_code_equals_the_reference(name, size):
    function, batched, x, w = case(name, size)
    expected = harness.by_reference(batched, (x, w), 3)
    assert_agree(expected, map(np.stack, zip(*(function(row, w) for row in x), strict=True)))
    for batch, target in ((1, None), (19, None), (11, harness.AVX2)):
        if target is None or harness.machine.host().has("avx2"):
            rows = np.arange(batch) ** 2 % 7 % 3
            with harness.on(target):
                found = harness.natively(batched, (x[rows], w), batch)
            assert_agree(found, [a[rows] for a in expected])


def test_the_cases_hold_every_kind_of_node():
    def kinds(body):
        nodes = body.nodes()
        inner = (kinds(inner) for node in nodes for inner in graph.bodies(node))
        return {node.op for node in (*body.inputs, *nodes)}.union(*inner)

    table = [line.split("|")[1].strip() for line in graph.__doc__.splitlines() if line[:2] == "| "]
    found = set().union(*(kinds(case(*pair)[1].episode) for pair in CASES))
    assert set(table[1:]) - found == {"tally"}


@pytest.mark.parametrize("size", [3, 7])
def test_singular_and_indefinite_matrices_fail_as_in_jax(size):
    a = np.stack([np.eye(size) + 0.5] * 4)
    a[0, 1], a[1, -1, -1], a[3, 0, 0] = 0, -1, np.nan
    a[2, 1, :], a[2, :, 1] = 0, 0

    @jax.jit
    def function(a):
        return (
            jnp.linalg.solve(a, jnp.ones(size)),
            jnp.linalg.cholesky(a)[-1],
            *jnp.linalg.slogdet(a),
        )

    found = harness.natively(harness.lowered(function, [a], [True]), [a], 4)
    for ours, theirs in zip(found, zip(*map(function, a[:3]), strict=True), strict=True):
        ours, theirs = (np.where(np.isfinite(b), b, np.nan) for b in (ours[:3], np.stack(theirs)))
        np.testing.assert_allclose(ours, theirs, rtol=1e-12, atol=1e-14)
    assert np.isfinite(found[0]).all(1).tolist() == [False, True, False, False]
    # LAPACK does not divide by a NaN pivot, so some of its results stay finite. None of ours do.
    assert all(np.isnan(result[3]).all() for result in (found[0], found[1], found[3]))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_inverse_error_function_is_accurate(dtype):
    rng, gap = np.random.default_rng(0), np.finfo(dtype).epsneg
    x = np.concatenate([rng.uniform(-1, 1, 60), 1 - np.geomspace(gap, 1, 60), [1e-30]])
    x = np.append(x, [1, -1, 1.5, np.nan]).astype(dtype)
    (found,) = harness.natively(harness.lowered(lax.erf_inv, [x], [True]), [x], len(x))
    with mpmath.workdps(35):
        exact = np.array([float(mpmath.erfinv(float(a))) for a in x[:-4]], dtype)
    np.testing.assert_array_max_ulp(found[:-4], exact, 6)
    np.testing.assert_array_equal(found[-4:], [np.inf, -np.inf, np.nan, np.nan])


def test_single_precision_random_numbers_are_those_of_jax():
    def function(seed):
        key = random.key(seed)
        return random.uniform(key, (20,)), random.normal(key, (20,))

    seeds = np.array([0, -5, 2**31 - 1], np.int32)
    with jax.enable_x64(False):
        batched = harness.lowered(function, [seeds], [True])
        uniform, normal = jax.jit(jax.vmap(function))(seeds)
    found = harness.natively(batched, [seeds], 3)
    np.testing.assert_array_equal(found[0], uniform)
    np.testing.assert_allclose(found[1], normal, rtol=3e-6)
