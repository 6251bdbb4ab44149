"""The extended Kalman filter and the iterated smoother along a record."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Float

from ..linear.dense import module, product
from ..linear.factors import times, triangular
from ..model.plant import Plant
from ..model.signals import Signals, wrap
from ..runtime.arrays import Array
from ..runtime.trees import chosen, take
from .belief import Belief, Innovations, corrected, difference, predicted, with_slope


class Record(NamedTuple):
    """For each sample: the output, the input held while it was measured, and the one after it."""

    y: Array
    held: Array
    acting: Array
    process: Array
    """The deviation of the noise on each state over this sample."""
    fresh: Array
    """Where an experiment begins, so that the belief is the prior again."""
    spread_factor: Array | None = None
    """A factor on the belief's spread. Below 1, the filter trusts the model more than it should."""


class Row(NamedTuple):
    """One sample of a filter: the beliefs before and after its output, and its linearisation."""

    before: Array
    after: Belief
    expected: Array
    innovations: Innovations
    A: Array
    C: Array
    next: Array


def plant_inputs(signals: Signals | None, u: Array) -> tuple[Array, Array]:
    """For inputs as they were sent: those held at each measurement, and those that then act."""
    xp, delay = module(u), signals.delay_steps if signals else 0
    queue = xp.concatenate([xp.repeat(u[:1], delay + 1, 0), u])
    if signals is not None:
        queue = xp.clip(
            queue, signals.low[None].astype(u.dtype), signals.high[None].astype(u.dtype)
        )
    return queue[: len(u)], queue[1 : len(u) + 1]


def run_filter(
    plant: Plant,
    record: Record,
    prior: Belief,
    sensor: Array,
    about: Float[Array, "steps n"] | None = None,
    slopes: Callable[[Array], Array] = lambda J: J,
) -> Row:
    """Filter, linearising at the estimates, or at the states `about`.

    `slopes` is applied to each Jacobian.
    """
    signals = plant.signals

    def linearised(
        function: Callable[[Array], Array], mean: Array, at: Array | None
    ) -> tuple[Array, Array]:
        value, J = with_slope(function, mean if at is None else at)
        if at is not None:
            value += times(J, wrap(mean - at, signals.state_angles))
        return value, slopes(J)

    def step(belief: Belief, row: tuple[Record, Array | None]) -> tuple[Belief, Row]:
        now, at = row
        belief = chosen(now.fresh, prior, belief)
        expected, C = linearised(lambda x: plant.measure(x, now.held), belief.mean, at)
        error = difference(now.y, expected, signals.output_angles)
        after, innovations = corrected(belief, error, C, sensor, jnp.isfinite(now.y))
        mean, A = linearised(lambda x: plant.advance(x, now.acting), after.mean, at)
        result = Row(belief.mean, after, expected, innovations, A, C, mean)
        A = A if now.spread_factor is None else A * now.spread_factor
        return predicted(after, mean, A, jnp.diag(now.process)), result

    return lax.scan(step, prior, (record, about))[1]


def _backward(rows: Row, process: Array) -> Belief:
    """The backward pass of Rauch, Tung and Striebel (1965), on square roots."""
    n = rows.A.shape[1]

    def step(later: Belief, row: tuple[Row, Array]) -> tuple[Belief, Belief]:
        (now, noise), S = row, row[0].after.root
        joint = triangular(jnp.block([[product(now.A, S), jnp.diag(noise)], [S, 0 * S]]))
        ahead, shared, own = joint[:n, :n], joint[n:, :n], joint[n:, n:]
        # A direction that is known exactly has a zero column, and gets no gain.
        ahead += jnp.diag(jnp.diagonal(ahead) == 0).astype(S.dtype)
        gain = jax.scipy.linalg.solve_triangular(ahead, shared.T, trans=1, lower=True).T
        root = triangular(jnp.concatenate([own, product(gain, later.root)], 1))
        smoothed = Belief(now.after.mean + times(gain, later.mean - now.next), root)
        return smoothed, smoothed

    last = take(rows.after, -1)
    early = lax.scan(step, last, take((rows, process), slice(-1)), reverse=True)[1]
    return jax.tree.map(lambda a, b: jnp.concatenate([a, b[None]]), early, last)


def run_smoother(
    plant: Plant, record: Record, prior: Belief, sensor: Array, iterations: int, damping: float
) -> tuple[Belief, Row]:
    """Smooth one experiment, and linearise again at the result: Gauss-Newton on the posterior."""
    rows = run_filter(plant, record, prior, sensor)

    def again(_: int, state: tuple[Array, Belief, Row]) -> tuple[Array, Belief, Row]:
        about = state[0]
        rows = run_filter(plant, record, prior, sensor, about)
        smoothed = _backward(rows, record.process)
        about += (1 - damping) * wrap(smoothed.mean - about, plant.signals.state_angles[None])
        return chosen(jnp.isfinite(smoothed.mean).all(), (about, smoothed, rows), state)

    return lax.fori_loop(0, iterations, again, (rows.after.mean, rows.after, rows))[1:]
