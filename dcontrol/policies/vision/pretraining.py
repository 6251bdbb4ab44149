"""Pretrain a policy on readings of the state, and fit its feature extractor to give those."""

from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from ... import tuning
from ...design.local_model import sample_episodes
from ...errors import InputError
from ...model.policy import Policy
from ...model.signals import wrap
from ...model.task import Episode, Task
from ...model.training_hooks import Checkpointed, Pretraining
from ...runtime.arrays import Array, cast
from ...runtime.jit import jit
from ...runtime.precision import default_float
from ...runtime.trees import changed, take
from ...simulation.rollout import Rules, noise, rollout
from ...solvers.stochastic import minimise
from ..network import Trunk
from .extractor import FeatureExtractor
from .surrogate import Surrogate, open_loop_states

if TYPE_CHECKING:
    from ..latent.lqr import LatentLQR


class Scenes(NamedTuple):
    """States to draw, a batch for each step, with the episode whose parameters each one has."""

    x: Array
    episode: Array


def pretraining_for(policy: "LatentLQR", like: FeatureExtractor, task: Task) -> Pretraining:
    """Train on exact readings, which need no pictures; then fit an extractor `like` this one."""
    surrogate = Surrogate.of(task)
    if surrogate.task.plant.outputs != policy.scaling.outputs:
        raise InputError(
            f"`policy` reads {policy.scaling.outputs} from its pictures, but this task's show "
            f"{surrogate.task.plant.outputs}. Make a new policy for it."
        )

    def transfer(trained: "LatentLQR", seed: int, effort: float, saved: Checkpointed) -> Policy:
        rng = np.random.default_rng([seed, 2**31])
        episodes = cast(sample_episodes(task, tuning.VISION_EPISODES, seed)[0], default_float())
        steps = max(100, round(tuning.VISION_STEPS * effort))
        scenes = _scenes(surrogate, trained.prepared(), episodes, steps, rng)
        widths = [len(bias) for bias in like.trunk.biases]
        trunk = Trunk(len(task.plant.outputs), widths, rng)
        top = rng.normal(0, tuning.VISION_WEIGHT_SIZE * widths[-1] ** -0.5, like.top.shape)
        slopes = (surrogate.slope * surrogate.scale, like.slope_for(surrogate, like.signals))
        start = changed(like, trunk=trunk, top=top)
        args = cast(
            (start, episodes, scenes, surrogate.rows, *slopes, surrogate.scale), default_float()
        )
        return trained.with_extractor(
            saved(_fit, like, task, *args, np.uint32(rng.integers(2**31)))
        )

    start = policy.with_extractor(None)
    return Pretraining(surrogate.task, start, surrogate.distractors, surrogate.obstacle, transfer)


def _scenes(
    surrogate: Surrogate,
    policy: "LatentLQR",
    episodes: Episode,
    steps: int,
    rng: np.random.Generator,
) -> Scenes:
    """Visited states, half of them moved aside; those far from the goal are rare, so preferred."""
    task, shape = surrogate.task, (steps, tuning.VISION_BATCH)
    goal, angles = np.asarray(task.goal.x), task.plant.signals.state_angles
    level = (
        rng.uniform(0, tuning.VISION_NOISE, (tuning.VISION_EPISODES, 1, 1)) * policy.scaling.u_scale
    )
    exploration = level * rng.standard_normal(
        (tuning.VISION_EPISODES, task.horizon, len(task.goal.u))
    )
    x = np.asarray(_visited(task, policy, episodes, exploration.astype(episodes.x0.dtype)))
    if surrogate.distractors.any():
        with jax.enable_x64(True):
            x = np.where(
                surrogate.distractors,
                open_loop_states(surrogate.original, cast(episodes, float), x.shape[1]),
                x,
            )
    away = wrap(x - goal, angles[None, None]).reshape(-1, len(goal))
    farthest = tuning.VISION_OUTLIER * np.maximum(surrogate.scale, _reach(away))
    usable = np.asarray((np.abs(away) < farthest).all(1))
    away = np.where(usable[:, None], away, 0)
    reach = _reach(away)
    distance = np.sqrt(np.mean((away / reach)[:, ~surrogate.distractors] ** 2, 1))
    chance = usable * (np.minimum(distance, 1) + tuning.VISION_FLOOR * np.mean(distance) + 1e-9)
    picks = rng.choice(len(away), shape, p=chance / chance.sum())
    aside = (
        tuning.VISION_SCATTER
        * rng.random((*shape, 1)) ** 3
        * reach
        * rng.standard_normal((*shape, len(goal)))
    )
    # The distractors are drawn on their own, so that the extractor cannot take them for a clue.
    others = rng.integers(len(away), size=shape)
    x = goal + np.where(surrogate.distractors, away[others], away[picks]) + aside
    return Scenes(x, (picks // task.horizon).astype(np.int32))


def _reach(away: np.ndarray) -> np.ndarray:
    return np.nanquantile(np.abs(away), 0.95, axis=0) + 1e-12


@jit
def _visited(task: Task, policy: Policy, episodes: Episode, exploration: Array) -> Array:
    external = noise(
        task.plant, jax.random.key(0), len(exploration), task.horizon, exploration.dtype
    )
    return rollout(
        task.plant,
        policy,
        episodes,
        external._replace(exploration=exploration),
        Rules(record=lambda now: now.before.plant.x),
        steps=task.horizon,
        held=task.goal.u,
    ).records


@jit
def _fit(
    task: Task,
    start: FeatureExtractor,
    episodes: Episode,
    scenes: Scenes,
    rows: Array,
    slope: Array,
    wanted_slope: Array,
    scale: Array,
    seed: Array,
) -> FeatureExtractor:
    dtype, steps = rows.dtype, len(scenes.x)
    u, centre = cast((task.goal.u, start.signals.goal.y), dtype)
    deviation = task.plant.signals.sensor_noise.astype(dtype)

    def pictures(scenes: Scenes) -> Array:
        def one(x: Array, episode: Episode) -> Array:
            return task.plant_for(episode).measure(x, u) - centre

        return jax.vmap(one)(scenes.x, take(episodes, scenes.episode))

    some = lax.map(pictures, take(scenes, slice(4))).reshape(-1, len(centre))
    mean, size = some.mean(0), jnp.sqrt(jnp.mean(some.var(0) + deviation**2) * len(centre))

    def in_pixels(extractor: FeatureExtractor) -> FeatureExtractor:
        """The first layer is trained as if pictures had zero mean and unit length."""
        (weight, *weights), (bias, *biases) = extractor.trunk.weights, extractor.trunk.biases
        weight = weight / size
        trunk = changed(
            extractor.trunk, weights=(weight, *weights), biases=(bias - weight @ mean, *biases)
        )
        return changed(extractor, trunk=trunk)

    def loss(extractor: FeatureExtractor, seen: Array, x: Array) -> Array:
        extractor = in_pixels(extractor)
        error = jax.vmap(lambda y, x: extractor.code(y) - extractor.code_for(rows @ x))(seen, x)
        # The loop's gain at the goal is this slope, so it may not be left to the samples.
        tilt = jax.jacfwd(lambda x: extractor.code(slope @ x))(jnp.zeros_like(scale))
        off = jnp.sum((tilt - wanted_slope * scale[None]) ** 2) / jnp.sum(
            (wanted_slope * scale[None]) ** 2
        )
        return (
            jnp.sqrt(jnp.sum(error**2, 1) + tuning.VISION_KNEE**2).mean()
            + tuning.VISION_SLOPE_WEIGHT * off
        )

    def batch_loss(extractor: FeatureExtractor, row: tuple[Scenes, Array]) -> Array:
        seen = pictures(row[0])
        if deviation.any():
            seen += deviation[None] * jax.random.normal(row[1], seen.shape, jnp.float32)
        return loss(extractor, seen, row[0].x)

    warm_up = steps // tuning.VISION_WARM_UP
    rates = optax.warmup_cosine_decay_schedule(0, tuning.VISION_RATE, warm_up, steps)
    first = start.trunk.weights[0] * (tuning.VISION_WEIGHT_SIZE * len(centre) ** 0.5)
    start = changed(start, trunk=changed(start.trunk, weights=(first, *start.trunk.weights[1:])))
    batches = (scenes, jax.random.split(jax.random.key(seed), steps))
    optimizer = optax.adam(rates, b2=tuning.VISION_SECOND_MOMENTUM)
    return in_pixels(minimise(batch_loss, start, batches, optimizer)[0])
