"""Teach a lens to read the pictures that a policy will meet, before it is trained end to end."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from ..design.local_model import sample_episodes
from ..eager import Array, cast, default_float, jit
from ..model.policy import changed
from ..model.signals import wrap
from ..model.task import Episode, Task
from ..policies.lens import Lens
from ..policies.network import Trunk
from ..policies.sketch import Sketch, drift
from ..simulation.rollout import noise, rollout
from .checkpoints import Checkpoints
from .problem import take

_EPISODES = 256
_BATCH = 128
_STEPS = 6000
_RATE = 1e-2
_SMALL = 0.01
"""A larger error of the code counts by its size, not its square, so no rare one dominates."""


class Scenes(NamedTuple):
    """States to draw, a batch for each step, with the episode whose parameters each one has."""

    x: Array
    episode: Array


def focused(
    sketch: Sketch, policy: Any, lens: Lens, seed: int, effort: float, checkpoints: Checkpoints
) -> Lens:
    """A lens like this one, fitted to the states around `policy`'s episodes of the sketch."""
    rng, task = np.random.default_rng([seed, 2**31]), sketch.original
    episodes = cast(sample_episodes(task, _EPISODES, seed)[0], default_float())
    scenes = _scenes(sketch, policy, episodes, max(100, round(_STEPS * effort)), rng)
    widths = [len(bias) for bias in lens.trunk.biases]
    trunk = Trunk(len(task.plant.outputs), widths, rng)
    start = changed(lens, trunk=trunk, top=rng.normal(0, 0.3 * widths[-1] ** -0.5, lens.top.shape))
    goals = (sketch.rows, sketch.slope * sketch.scale, Lens.slope_for(sketch, lens.camera))
    args = cast((start, episodes, scenes, *goals, sketch.scale), default_float())
    return checkpoints.through(_fit, lens, task, *args, np.uint32(rng.integers(2**31)))


def _scenes(
    sketch: Sketch, policy: Any, episodes: Episode, steps: int, rng: np.random.Generator
) -> Scenes:
    """Visited states, half of them moved aside; those far from the goal are rare, so preferred."""
    task, shape = sketch.task, (steps, _BATCH)
    goal, angles = np.asarray(task.goal.x), task.plant.signals.state_angles
    level = rng.uniform(0, 0.7, (_EPISODES, 1, 1)) * policy.frame.u_scale
    shake = level * rng.standard_normal((_EPISODES, task.horizon, len(task.goal.u)))
    x = np.asarray(_visited(task, policy, episodes, shake.astype(episodes.x0.dtype)))
    if sketch.scenery.any():
        with jax.enable_x64(True):
            x = np.where(
                sketch.scenery, drift(sketch.original, cast(episodes, float), x.shape[1]), x
            )
    away = wrap(x - goal, angles[None, None]).reshape(-1, len(goal))
    usable = (np.abs(away) < 30 * np.maximum(sketch.scale, _reach(away))).all(1)
    away = np.where(usable[:, None], away, 0)
    reach = _reach(away)
    distance = np.sqrt(np.mean((away / reach)[:, ~sketch.scenery] ** 2, 1))
    chance = usable * (np.minimum(distance, 1) + 0.3 * np.mean(distance) + 1e-9)
    picks = rng.choice(len(away), shape, p=chance / chance.sum())
    aside = 0.3 * rng.random((*shape, 1)) ** 3 * reach * rng.standard_normal((*shape, len(goal)))
    # The scenery is drawn on its own, so that the lens cannot take it for a clue.
    others = rng.integers(len(away), size=shape)
    x = goal + np.where(sketch.scenery, away[others], away[picks]) + aside
    return Scenes(x, (picks // task.horizon).astype(np.int32))


def _reach(away: np.ndarray) -> np.ndarray:
    return np.nanquantile(np.abs(away), 0.95, axis=0) + 1e-12


@jit
def _visited(task: Task, policy: Any, episodes: Episode, shake: Array) -> Array:
    drive = noise(task.plant, jax.random.key(0), len(shake), task.horizon, shake.dtype)
    return rollout(
        task.plant,
        policy,
        episodes,
        drive._replace(exploration=shake),
        steps=task.horizon,
        held=task.goal.u,
        record=lambda now: now.before.plant.x,
    ).records


@jit
def _fit(
    task: Task,
    start: Lens,
    episodes: Episode,
    scenes: Scenes,
    rows: Array,
    slope: Array,
    wanted_slope: Array,
    scale: Array,
    seed: Array,
) -> Lens:
    dtype, steps = rows.dtype, len(scenes.x)
    u, centre = cast((task.goal.u, start.camera.goal.y), dtype)
    deviation = task.plant.signals.sensor_noise.astype(dtype)

    def pictures(scenes: Scenes) -> Array:
        def one(x: Array, episode: Episode) -> Array:
            return task.plant_for(episode).measure(x, u) - centre

        return jax.vmap(one)(scenes.x, take(episodes, scenes.episode))

    some = lax.map(pictures, take(scenes, slice(4))).reshape(-1, len(centre))
    mean, size = some.mean(0), jnp.sqrt(jnp.mean(some.var(0) + deviation**2) * len(centre))

    def in_pixels(lens: Lens) -> Lens:
        """The first layer is trained as if pictures had zero mean and unit length."""
        (weight, *weights), (bias, *biases) = lens.trunk.weights, lens.trunk.biases
        weight = weight / size
        trunk = changed(
            lens.trunk, weights=(weight, *weights), biases=(bias - weight @ mean, *biases)
        )
        return changed(lens, trunk=trunk)

    def loss(lens: Lens, seen: Array, x: Array) -> Array:
        lens = in_pixels(lens)
        error = jax.vmap(lambda y, x: lens.code(y) - lens.code_for(rows @ x))(seen, x)
        # The loop's gain at the goal is this slope, so it may not be left to the samples.
        tilt = jax.jacfwd(lambda x: lens.code(slope @ x))(jnp.zeros_like(scale))
        off = jnp.sum((tilt - wanted_slope * scale[None]) ** 2) / jnp.sum(
            (wanted_slope * scale[None]) ** 2
        )
        return jnp.sqrt(jnp.sum(error**2, 1) + _SMALL**2).mean() + 0.1 * off

    optimizer = optax.adam(
        optax.warmup_cosine_decay_schedule(0, _RATE, steps // 40, steps), b2=0.99
    )

    def step(carry: Any, row: tuple[Scenes, Array]) -> tuple[Any, None]:
        (lens, state), seen = carry, pictures(row[0])
        if deviation.any():
            seen += deviation[None] * jax.random.normal(row[1], seen.shape, jnp.float32)
        gradient = jax.grad(loss)(lens, seen, row[0].x)
        gradient = jax.tree.map(lambda g: jnp.where(jnp.isfinite(g), g, 0), gradient)
        updates, state = optimizer.update(gradient, state)
        return (optax.apply_updates(lens, updates), state), None

    first = start.trunk.weights[0] * (0.3 * len(centre) ** 0.5)
    lens: Any = changed(
        start, trunk=changed(start.trunk, weights=(first, *start.trunk.weights[1:]))
    )
    keys = jax.random.split(jax.random.key(seed), steps)
    return in_pixels(lax.scan(step, (lens, optimizer.init(lens)), (scenes, keys))[0][0])
