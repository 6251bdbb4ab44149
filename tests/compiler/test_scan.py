import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from dcontrol.compiler.lower import Lowering, reaches
from dcontrol.compiler.scan import batch_scan
from dcontrol.compiler.trig import sincos


@jax.custom_vjp
def doubled_gradient(x):
    return x


doubled_gradient.defvjp(lambda x: (x, None), lambda _, g: (2 * g,))

STEPS = {
    "elementwise": lambda x, w: jnp.tanh(x) * jnp.sin(x[0]) + jnp.cos(x) ** 2 / (2 + w[0, 0] ** 2),
    "products": lambda x, w: jnp.tanh(w @ x) + (x @ w) * (x @ x) / 50,
    "structural zeros": lambda x, w: np.eye(len(x), k=1) @ x + w[0] * x[0],
    "indexing": lambda x, w: (
        x.at[1].add(w[1, 0] * x[0]).at[0].set(x[-1])[::-1] + jnp.roll(x, 1) / 3
    ),
    "repeated indices": lambda x, w: x.at[np.array([0, 0, 1])].add(w[0, :3] * x[:3]),
    "gather and pad": lambda x, w: jnp.pad(x[np.array([2, 0])], (1, len(x) - 3)) * w[1] + x / 2,
    "traced index": lambda x, w: x * x[jnp.argmax(x)] / 3 + jnp.sort(x) * w[0],
    "out of range": lambda x, w: (
        x * w[0] + x.at[np.array([99])].get(mode="fill", fill_value=2.0)[0]
    ),
    "select": lambda x, w: jnp.where(x > 0, jnp.clip(x, 0, 0.5), w[0] * x) + jnp.max(x) + x % 0.7,
    "matrices": lambda x, w: jnp.sin(jnp.outer(x, x) @ w).T.sum(0) / 9 + jnp.diag(x) @ w[0],
    "solve": lambda x, w: jnp.linalg.solve(jnp.outer(x, x) + np.eye(len(x)), w[0]),
    "custom rules": lambda x, w: jax.nn.relu(doubled_gradient(x) * w[0]) + jax.nn.softplus(x) / 3,
    "cond": lambda x, w: lax.cond(x[0] > 0, lambda: x * w[0], lambda: jnp.cumsum(x) / 9),
    "loops": lambda x, w: lax.scan(
        lambda c, _: (
            lax.scan(lambda d, _: (jnp.sin(d) * w[0] + c[0], None), c + x, length=3)[0],
            None,
        ),
        x,
        length=4,
    )[0],
    "scan with inputs": lambda x, w: lax.scan(lambda c, r: (c / 2 + r @ x, jnp.sin(c)), x[0], w)[1],
    "constant": lambda x, w: w[0] + jnp.arange(len(x)),
}


@pytest.mark.parametrize("size", [3, 14])
@pytest.mark.parametrize("name", STEPS)
def test_values_and_gradients_equal_vmap_of_scan(name, size, x64):
    rng = np.random.default_rng(0)
    w, x0, drive = (rng.normal(size=s) / 3 for s in ((size, size), (5, size), (5, 3, size)))
    gain = rng.normal(size=5)

    def loss(compiled, w, x0):
        def step(gain, x, push):
            after = STEPS[name](x, w) + gain * push
            return after, after[0] * x

        if compiled:
            last, ys = batch_scan(step, gain, x0, drive, length=3)
        else:
            last, ys = jax.vmap(lambda g, x, d: lax.scan(lambda *a: step(g, *a), x, d))(
                gain, x0, drive
            )
        return jnp.sum(last**2) + jnp.sum(ys * drive)

    both = jax.jit(lambda w, x: [jax.value_and_grad(loss, (1, 2))(c, w, x) for c in (True, False)])
    for ours, plain in zip(*map(jax.tree.leaves, both(w, x0)), strict=True):
        np.testing.assert_allclose(ours, plain, rtol=1e-9, atol=1e-11)


def test_zeros_ones_and_repeats_cost_nothing():
    A = np.array([[0.0, 1.0], [0.0, 0.0]], np.float32)
    closed = jax.make_jaxpr(lambda x: (A @ x, jnp.sin(x[0]), jnp.sin(x[0])))(
        np.zeros(2, np.float32)
    )
    lowering = Lowering()
    x = lowering.input((2,), np.dtype(np.float32))
    product, first, second = lowering.call(closed, [x])
    assert product.args[0] is x.args[1]
    assert product.args[1].equals(0)
    assert first is second


def test_reaches_sees_through_jit_and_slices():
    closed = jax.make_jaxpr(jax.jit(lambda x, u: (jnp.concatenate([x, u])[:2], x * u[0])))
    assert reaches(closed(np.ones(2), np.ones(1))).tolist() == [[True, False], [True, True]]


def test_sine_and_cosine_are_accurate():
    x = np.random.default_rng(0).uniform(-1, 1, 200_000) * np.geomspace(1e-6, 8000, 200_000)
    x = x.astype(np.float32)
    sine, cosine = sincos(x)
    assert np.abs(sine - np.sin(x.astype(float))).max() < 1e-7
    assert np.abs(cosine - np.cos(x.astype(float))).max() < 1e-7
    assert np.isnan(sincos(np.float32([np.inf, np.nan]))).all()
    assert np.abs(sincos(np.float32([1e9, -3e38]))).max() <= 1.0001


def test_a_long_scan_is_exact_and_its_gradient_stores_little(x64):
    drive = np.random.default_rng(0).normal(size=(2, 5003))

    def loss(compiled, w):
        def step(_, x, push):
            return jnp.tanh(w * x + push), x.sum()

        if compiled:
            return batch_scan(step, None, jnp.ones((2, 50)), drive, length=5003)[1].sum()
        return jax.vmap(lambda d: lax.scan(lambda *a: step(0, *a), jnp.ones(50), d))(drive)[1].sum()

    ours, plain = (jax.jit(jax.grad(lambda w, c=c: loss(c, w))) for c in (True, False))
    assert float(ours(0.5)) == pytest.approx(float(plain(0.5)), rel=1e-10)
    assert ours.lower(0.5).compile().memory_analysis().temp_size_in_bytes < 8 * 100 * 5003 / 4
