"""The figures of a step response, for the signals that a task's goal names."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from ..model.plant import Plant
from ..model.signals import wrap
from ..model.task import Episode, Task
from ..model.trim import all_signals
from ..runtime.arrays import Array, cast


class StepFigures(NamedTuple):
    """Each is the worst of some episodes. See `Evaluation`."""

    settling_time: Float[Array, ""]
    overshoot: Float[Array, ""]
    offset: Float[Array, ""]


class Watched(NamedTuple):
    """The signals that the goal names, or else the states."""

    task: Task

    @property
    def rows(self) -> Float[jax.Array, "j n+m+p"]:
        """They pick those signals out of (x, u, y)."""
        plant = self.task.plant
        default = np.eye(len(plant.states), len(plant.states + plant.inputs + plant.outputs))
        return jnp.asarray(default if self.task.named is None else self.task.named)

    @property
    def angles(self) -> jax.Array:
        own = self.task.plant.signals
        flags = np.concatenate([own.state_angles, np.zeros(len(own.inputs)), own.output_angles])
        return self.rows @ flags.astype(self.rows.dtype) > 0

    def values(self, plant: Plant, x: Array, u: Array) -> Float[jax.Array, " j"]:
        if self.task.named is None:
            return jnp.asarray(x)
        return self.rows.astype(x.dtype) @ all_signals(plant, jnp.concatenate([x, u]))

    def errors(self, plant: Plant, x: Array, u: Array, wanted: Array) -> Float[jax.Array, " j"]:
        away = self.values(plant, x, u) - wanted
        return jnp.where(self.angles, wrap(away, np.ones(len(away), bool)), away)

    def bands(self, tolerance: Array) -> Float[jax.Array, " j"]:
        """How far the states' tolerance lets each signal be off; infinite if it says nothing."""
        x, u = cast((self.task.goal.x, self.task.goal.u), tolerance.dtype)
        slope = jnp.abs(jax.jacfwd(lambda x: self.values(self.task.plant, x, u))(jnp.asarray(x)))
        band = jnp.where(slope > 0, slope * tolerance[None], 0).sum(1)
        return jnp.where(band > 0, band, jnp.inf)

    def is_full(self, step: Float[Array, "k j"], size: Array) -> Array:
        """In which episodes overshoot counts: those with at least half of a signal's largest step.

        A signal that is not named must also start at half of the `size` that it reaches.
        """
        least = (
            step.max(0)
            if self.task.named is not None
            else jnp.maximum(step.max(0), self.bands(size))
        )
        return step >= least[None] / 2


def step_figures(
    task: Task,
    episodes: Episode,
    goals: tuple[Array, Array],
    x: Float[Array, "k times n"],
    u: Float[Array, "k times-1 m"],
    ok: Array,
    size: Array,
    tolerance: Array,
) -> StepFigures:
    """`goals` is each episode's (x, u), and `ok` whether it stayed bounded."""
    watched = Watched(task)
    bands = watched.bands(tolerance)

    def one(episode: Episode, goal: tuple[Array, Array], x: Array, u: Array) -> tuple[Array, ...]:
        plant = task.plant_for(episode)
        wanted = watched.values(plant, *goal)
        band = bands + 100 * jnp.finfo(x.dtype).eps * jnp.abs(wanted)
        first = watched.errors(plant, x[0], goal[1], wanted)

        def sample(seen: tuple[Array, ...], row: tuple[Array, ...]) -> tuple[tuple, None]:
            (before, side, past, outside), (k, x, u) = seen, row
            error = watched.errors(plant, x, u, wanted)
            # An angle's error also changes its sign half a turn from the goal.
            crosses = (before * error <= 0) & ~(watched.angles & (jnp.abs(error - before) > np.pi))
            side = jnp.where((side == 0) & crosses, -jnp.sign(before), side)
            outside = jnp.where((jnp.abs(error) > band).any(), k, outside)
            return (error, side, jnp.maximum(past, side * error), outside), None

        outside = jnp.where((jnp.abs(first) > band).any(), 0, -1).astype(jnp.int32)
        start = (first, jnp.zeros_like(first), jnp.zeros_like(first), outside)
        times = jnp.arange(1, len(x), dtype=jnp.int32)
        (last, _, past, outside), _ = jax.lax.scan(sample, start, (times, x[1:], u))
        return jnp.abs(first), past, jnp.abs(last), outside

    step, past, last, outside = jax.vmap(one)(episodes, goals, x, u)
    counts = jnp.isfinite(bands)[None]
    full = counts & watched.is_full(step, size) & (step > bands[None])
    settled = jnp.where(outside < u.shape[1], (outside + 1).astype(x.dtype), jnp.inf)
    figures = (
        settled.max() * task.plant.dt,
        jnp.where(full, past / jnp.where(full, step, 1), 0).max(),
        jnp.where(counts, last, 0).max(),
    )
    return StepFigures(*(jnp.where(ok.all(), figure, jnp.inf) for figure in figures))
