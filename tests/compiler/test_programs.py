"""Random array programs: the reference against JAX, and machine code against the reference.

All numbers are small and whole, so every order of summation gives the same result, exactly.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from dcontrol.compiler.builder import Graph
from dcontrol.compiler.graph import Batched, Body
from dcontrol.compiler.lowering.lower import Lowering
from tests.compiler import harness

pytestmark = pytest.mark.usefixtures("x64")

EXTENTS = (1, 2, 2, 3, 3, 4, 5, 7, 9, 16, 17, 18, 33)
LARGEST = 700


def wrapped(x):
    """A number from -3 to 4, which keeps products small."""
    if x.dtype.kind != "f":
        return x if x.dtype == bool else (x & 7) - 3
    return x - 8 * lax.floor(x / 8) - 3


class Program:
    """Each of the `STEPS` makes new values from those in a pool."""

    def __init__(self, rng, real, pool, depth=0):
        self.rng, self.real, self.pool, self.depth = rng, real, list(pool), depth

    def below(self, count):
        return int(self.rng.integers(count))

    def one_of(self, options):
        return options[self.below(len(options))]

    def shape(self, least=0):
        extents = [self.one_of(EXTENTS) for _ in range(least + self.below(4 - least))]
        if extents and not self.below(40):
            extents[-1] = 0
        return tuple(extents) if math.prod(extents) <= LARGEST else self.shape(least)

    def dtype(self):
        return np.dtype(self.one_of([self.real] * 5 + [np.int32, np.int32, np.int8, bool]))

    def data(self, shape, dtype):
        values = self.rng.integers(-3, 5, shape)
        return np.asarray(values > 0 if dtype == np.dtype(bool) else values, dtype)

    def any(self, least=0):
        """Recent values are likelier, so that chains grow long."""
        fit = [x for x in self.pool if x.ndim >= least]
        if not fit:
            return self.like(self.shape(least), self.dtype())
        return self.one_of(fit[-3:] if self.below(2) else fit)

    def like(self, shape, dtype):
        same = [x for x in self.pool if x.shape == shape]
        if same and self.below(5):
            return self.one_of(same).astype(dtype)
        x, size = self.any(), math.prod(shape)
        if not (x.size and self.below(8)):
            return jnp.asarray(self.data(shape if self.below(2) else (), dtype)) + jnp.zeros(
                shape, dtype
            )
        flat = lax.reshape(x, (x.size,))
        if x.size < size:
            flat = lax.broadcast(flat, (-(-size // x.size),)).ravel()
        start = self.below(flat.size - size + 1)
        return lax.slice(flat, (start,), (start + size,)).reshape(shape).astype(dtype)

    def index(self, shape=()):
        return wrapped(self.like(shape, np.int32)) * self.one_of([1, 1, 5])

    def numbers(self, least=0):
        x = self.any(least)
        return x.astype(self.real) if x.dtype == bool else x

    def run(self, count):
        for _ in range(count):
            made = self.one_of(STEPS + CONTROL * (self.depth < 2))(self)
            self.pool += [x for x in jax.tree.leaves(made) if x.size <= 2 * LARGEST]
        return self

    def elementwise(self):
        x = self.any()
        y = self.like(x.shape if self.below(4) else (), x.dtype)
        if x.dtype == bool:
            return self.one_of([lax.bitwise_and, lax.bitwise_xor, lax.ne])(x, y)
        product = lambda x, y: wrapped(x) * wrapped(y)
        return self.one_of([lax.add, lax.add, lax.sub, lax.max, lax.lt, product])(x, y)

    def select(self):
        x = self.any()
        condition = self.like(x.shape if self.below(3) else (), bool)
        return lax.select(condition, x, self.like(x.shape, x.dtype))

    def move(self):
        x = self.any(1)
        match self.below(5):
            case 0:
                return lax.transpose(x, tuple(self.rng.permutation(x.ndim)))
            case 1:
                return lax.rev(x, [self.below(x.ndim)])
            case 2:
                return x.reshape(x.shape[::-1])
            case 3 if x.ndim < 3:
                axis, extent = self.below(x.ndim + 1), self.one_of(EXTENTS)
                shape = (*x.shape[:axis], extent, *x.shape[axis:])
                return lax.broadcast_in_dim(x, shape, [i for i in range(x.ndim + 1) if i != axis])
        starts = [self.below(n // 2 + 1) for n in x.shape]
        return lax.slice(x, starts, x.shape, [self.one_of([1, 1, 2]) for _ in x.shape])

    def concatenate(self):
        x = self.any(1)
        axis = self.below(x.ndim)
        shapes = [
            (*x.shape[:axis], n, *x.shape[axis + 1 :]) for n in (x.shape[axis], self.below(4))
        ]
        parts = [x, *(self.like(shape, x.dtype) for shape in shapes[self.below(2) :])]
        return lax.concatenate(parts[:: self.one_of([1, -1])], axis)

    def pad(self):
        x = self.any(1)
        amounts = [(self.below(3) - (n > 1), self.below(2), self.below(4) // 3) for n in x.shape]
        return lax.pad(
            x, self.like((), x.dtype) if self.below(2) else np.zeros((), x.dtype), amounts
        )

    def product(self):
        x = wrapped(self.numbers(1))
        summed, *others = map(int, self.rng.permutation(x.ndim))
        batch = others[: self.below(2)]
        shape = [x.shape[i] for i in (summed, *batch)] + [self.one_of(EXTENTS)] * (
            self.below(4) > 0
        )
        order = self.rng.permutation(len(shape)).tolist()
        y = wrapped(self.like(tuple(shape[i] for i in order), x.dtype))
        axes = ([summed], [order.index(0)]), (batch, [order.index(1)] if batch else [])
        if self.below(2):
            return lax.dot_general(y, x, tuple(pair[::-1] for pair in axes))
        return lax.dot_general(x, y, axes)

    def reduce(self):
        x = self.any(1)
        axis = self.below(x.ndim)
        if not x.size or not self.below(3):
            return jnp.sum(wrapped(x), self.one_of([axis, None]), x.dtype)
        return self.one_of([jnp.max, jnp.min, jnp.argmax, jnp.any, jnp.sort])(x, axis)

    def window(self):
        x = self.any(1)
        starts, sizes = [self.index() for _ in x.shape], [n - self.below(n or 1) for n in x.shape]
        if self.below(2):
            return lax.dynamic_slice(x, starts, sizes)
        return lax.dynamic_update_slice(x, self.like(tuple(sizes), x.dtype), starts)

    def indexed(self):
        x = self.numbers(1)
        if not x.size:
            return x
        shape = self.one_of([(), (3,), (19,)])
        index = self.index(shape) if self.below(3) else self.data(shape, np.int32)
        places = x.at[(slice(None),) * self.below(x.ndim) + (index,)]
        mode = self.one_of(["clip", "fill"])
        found = places.get(mode=mode, fill_value=1)
        if self.below(2) or found.size > LARGEST:
            return found
        # With an index that repeats, JAX does not say which update is set last.
        change = self.one_of([places.add, places.max] + [places.set] * (not shape))
        return change(self.like(found.shape, x.dtype), mode=mode)

    def mixed(self, x):
        """Made to depend on other values, so that less of the program is dead."""
        for _ in range(2):
            other = self.any()
            total = jnp.sum(wrapped(other), dtype=np.int32) % 3
            x = x + self.like(x.shape, x.dtype) * total.astype(x.dtype)
        return wrapped(x)

    def body(self, likes, rows=0):
        """A function that gives values of these shapes and types, and some more."""
        seed = self.below(2**30)

        def function(*args):
            pool = [*self.pool, *args]
            inner = Program(np.random.default_rng(seed), self.real, pool, self.depth + 1)
            inner.run(inner.below(8))
            results = [inner.like(x.shape, x.dtype) for x in likes]
            results = [inner.mixed(x) if inner.below(2) else x for x in results]
            return results, [inner.any() for _ in range(rows)]

        return function

    def carried(self):
        first = self.any()
        return [first, self.like(first.shape, first.dtype), self.any()][: 1 + self.below(3)]

    def scan(self):
        start, length = self.carried(), self.one_of([0, 1, 2, 3, 3, 4, 5])
        rows = [self.like((length, *self.shape()[:1]), self.dtype()) for _ in range(self.below(3))]
        body = self.body(start, self.below(3))
        step = lambda carried, rows: body(*rows, *carried)
        return lax.scan(step, start, rows, length, reverse=bool(self.below(2)))

    def while_loop(self):
        start, limit = self.carried(), self.index() % 4
        body = self.body(start)
        step = lambda c: (c[0] + 1, body(c[0], *c[1])[0])
        return lax.while_loop(lambda c: c[0] < limit, step, (np.int32(0), start))

    def switch(self):
        operands, likes = self.carried(), self.carried()
        cases = [self.body(likes) for _ in range(2 + self.below(2))]
        return lax.switch(self.index(), cases, *operands)


STEPS = [Program.elementwise] * 4 + [Program.move] * 3 + [Program.product] * 2
STEPS += [Program.select, Program.concatenate, Program.concatenate, Program.pad, Program.reduce]
STEPS += [Program.window, Program.indexed]
CONTROL = [Program.scan, Program.scan, Program.while_loop, Program.switch]


def drawn(seed, batch):
    """A function, its graph and its arguments."""
    real = (np.float32, np.float64)[seed % 2]
    maker, own = Program(np.random.default_rng(seed), real, []), (True, False, seed % 3 > 0, False)
    likes = [jax.ShapeDtypeStruct(maker.shape(1), real)]
    likes += [jax.ShapeDtypeStruct(maker.shape(), maker.dtype()) for _ in own[1:]]
    args = [
        maker.data((batch,) * mine + a.shape, a.dtype) for a, mine in zip(likes, own, strict=True)
    ]

    @jax.jit
    def function(*args):
        program = Program(np.random.default_rng([seed, 1]), real, args).run(14)
        return [*program.pool[len(args) :: 5], *map(program.mixed, program.pool[-3:])]

    graph = Graph(small=maker.one_of([16, 16, 4, 1]))
    inputs = [graph.input(like.shape, like.dtype) for like in likes]
    outputs = Lowering(graph).traced(function, inputs)
    return function, Batched(Body(tuple(inputs), tuple(outputs)), own), args


def episodes(batched, args, rows):
    return [a[rows] if mine else a for a, mine in zip(args, batched.own, strict=True)]


def assert_equal(found, expected):
    for i, (a, b) in enumerate(zip(found, expected, strict=True)):
        np.testing.assert_array_equal(a, b, err_msg=f"result {i}", strict=True)


@pytest.mark.parametrize("seed", range(18))
def test_a_random_program_gives_the_same_results_everywhere(seed):
    function, batched, args = drawn(seed, 4)
    expected = harness.by_reference(batched, args, 4)
    assert_equal([a[0] for a in expected], map(np.asarray, function(*episodes(batched, args, 0))))
    narrow = harness.AVX2 if seed % 4 < 2 and harness.machine.host().has("avx2") else None
    for batch in (1, 19):
        rows = np.random.default_rng(seed).integers(4, size=batch)
        with harness.on(narrow):
            found = harness.natively(batched, episodes(batched, args, rows), batch)
        assert_equal(found, [a[rows] for a in expected])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_products_of_awkward_shapes_in_every_layout(dtype):
    rng, matrices = np.random.default_rng(0), []
    for rows, depth, columns in ((19, 37, 1), (1, 16, 9), (9, 64, 2), (23, 3, 35), (5, 17, 70)):
        matrices += [
            rng.integers(-3, 4, s).astype(dtype) for s in ((rows, depth), (depth, columns))
        ]
    args = [np.stack([m, 1 - m]) for m in (*matrices, *(m.T for m in matrices))]

    def function(*args):
        plain, turned = args[:10], [m.T for m in args[10:]]
        pairs = ((left, right) for left in (plain, turned) for right in (plain, turned))
        return [left[i] @ right[i + 1] for left, right in pairs for i in range(0, 10, 2)]

    batched = harness.lowered(function, args, [True] * len(args))
    for batch in (1, 2):
        expected = map(
            np.stack, zip(*(function(*(a[k] for a in args)) for k in range(batch)), strict=True)
        )
        assert_equal(harness.natively(batched, [a[:batch] for a in args], batch), expected)


@pytest.mark.parametrize("batch", [1, 3])
def test_what_a_loop_reads_early_outlives_the_temporaries_that_it_makes_later(batch):
    def function(x):
        w = wrapped(x @ x)

        def step(c):
            for _ in range(3):
                c = wrapped(c @ c.T)
            return c

        early = lax.fori_loop(0, 3, lambda _, c: step(wrapped(c @ w)), x)
        v = wrapped(early @ x)
        nested = lambda c: (c[0] + 1, lax.fori_loop(0, 3, lambda _, d: step(wrapped(d @ v)), c[1]))
        return lax.while_loop(lambda c: c[0] < x[0, 0], nested, (-1.0, x))[1]

    x = np.random.default_rng(0).integers(1, 5, (batch, 6, 6)).astype(float)
    batched = harness.lowered(function, [x], [True])
    assert_equal(harness.natively(batched, [x], batch), harness.by_reference(batched, [x], batch))
