"""Choose the cheapest fixed integration that is accurate on a task's own episodes."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..compiler.scalar import native
from ..model import episodes as drawing
from ..model import sampled
from ..model.integrator import Integrator, change
from ..model.plant import Plant
from ..model.policy import Policy
from ..model.schemes import RK4, Rosenbrock, Scheme
from ..model.signals import wrap
from ..model.task import Episode, Task
from ..runtime.arrays import Array, is_concrete, is_eager
from ..runtime.jit import jit
from ..runtime.trees import take
from .rollout import ExternalInputs, Rules, Transition, rollout

TOLERANCE = 5e-4
"""The error allowed over a whole episode, relative to each state's range."""

_EPISODES = 32
_MOST_STEPS = 2000
_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)


def calibrated(task: Task, policy: Policy, tolerance: float = TOLERANCE) -> Plant:
    """The task's plant with a fixed number of substeps, for closed loops like this policy's.

    It stays adaptive under a transformation, where there are no numbers to check, and where no
    fixed choice is good enough.
    """
    if not (_is_adaptive(task.plant) and is_eager() and is_concrete((task, policy))):
        return task.plant
    with jax.enable_x64(True):
        episodes = jax.tree.map(np.array, drawing.draw(task, jax.random.key(0), _EPISODES, float))
    if drawing.goal_moves(task):
        ends = drawing.corners(task)
        picks = np.random.default_rng(0).permutation(len(ends.x0))[np.arange(8) % len(ends.x0)]
        for name, values in ends.params.items():
            episodes.params[name][::2] = np.tile(values[picks].T, 2).T
    found = calibrated_on(
        task.varying_plant, policy, episodes, task.goal.u, task.horizon, tolerance
    )
    return dataclasses.replace(task.plant, integrator=found.integrator)


def calibrated_on(
    plant: Plant, policy: Policy, episodes: Episode, held: Array, steps: int, tolerance: float
) -> Plant:
    """`calibrated`, on these episodes. `held` is the input before they start."""
    if not _is_adaptive(plant):
        return plant
    assert plant.integrator is not None
    episodes = take(episodes, np.arange(_EPISODES) % len(episodes.x0))
    with jax.enable_x64(True):
        probes = _probes(plant, policy, episodes, held, min(steps, _MOST_STEPS))
        for scheme, substeps in _candidates(plant.integrator, len(plant.states)):
            errors = np.asarray(_errors(plant, scheme, np.array(substeps, np.int32), *probes))
            quiet, excited = np.split(errors, 2)
            # An excited episode may end where the task never goes, so a few of those may fail.
            if max(np.quantile(quiet, 0.95), np.quantile(excited, 0.75)) <= tolerance:
                return plant.with_integrator(Integrator(scheme, substeps))
    return plant


def _is_adaptive(plant: Plant) -> bool:
    return plant.integrator is not None and plant.integrator.substeps is None


def _candidates(integrator: Integrator, states: int) -> list[tuple[Scheme, int]]:
    """Schemes and substeps, cheapest first."""
    if integrator.scheme is not None:
        return [(integrator.scheme, count) for count in _COUNTS]
    priced = [(count, RK4, count) for count in _COUNTS]
    priced += [(count * (1.5 + states / 2), Rosenbrock(), count) for count in _COUNTS[:10]]
    return [(scheme, count) for _, scheme, count in sorted(priced, key=lambda row: row[0])]


def _probes(
    plant: Plant, policy: Policy, episodes: Episode, held: Array, steps: int
) -> tuple[dict[str, Array], Array, Array]:
    """Accurate episodes: half under the policy alone, half also excited by random inputs."""
    shape = (_EPISODES, steps, len(plant.inputs))
    low, high = plant.input_limits
    size = (high - low) / 4
    if not np.isfinite(size).all():
        u = np.asarray(_trajectories(plant, policy, episodes, held, np.zeros(shape))[1])
        used = np.nan_to_num(np.abs(u - np.asarray(held))).max(1)
        typical = np.median(used, axis=0) / 4
        size = np.where(np.isfinite(size), size, np.where(typical > 0, typical, 1))
    excitation = np.random.default_rng(0).uniform(-size, size, shape)
    excitation = excitation[:, np.arange(steps) // 4]
    excitation[: _EPISODES // 2] = 0
    return episodes.params, *_trajectories(plant, policy, episodes, held, excitation)


@jit(brief=True)
def _trajectories(
    plant: Plant, policy: Policy, episodes: Episode, held: Array, excitation: Array
) -> tuple[Array, Array]:
    """The states, and the inputs that act on them."""

    def record(now: Transition) -> tuple[Array, Array]:
        varied = plant.varied(now.episode.params)
        return now.after.plant.x, sampled.acting(varied, now.before.plant, now.sample.u)

    x, u = rollout(
        plant,
        policy,
        episodes,
        ExternalInputs(exploration=excitation),
        Rules(record=record),
        steps=excitation.shape[1],
        held=held,
    ).records
    return jnp.concatenate([episodes.x0[:, None], x], 1), u


@jit(brief=True)
@native
def _errors(
    plant: Plant,
    scheme: Scheme,
    substeps: Array,
    params: dict[str, Array],
    x: Array,
    u: Array,
) -> Array:
    """For each episode, the error that the candidate builds up, relative to the states' ranges.

    Replaying the inputs overstates it for an unstable plant, and adding up the errors of single
    samples overstates it for a damped one. So the smaller of the two counts.
    """
    size = jnp.abs(x).max(2)
    valid = jnp.cumprod(size < 1e3 * (1 + jnp.nanmedian(size[:, :10])), axis=1) > 0
    seen = jnp.where(valid[..., None], x, jnp.nan)
    spread = jnp.nanmax(seen, 1) - jnp.nanmin(seen, 1)
    spread = jnp.nanquantile(spread, 0.75, axis=0) + 1e-9 * jnp.abs(x[:, 0]).max(0) + 1e-300
    spread = jnp.where(plant.signals.state_angles, jnp.minimum(spread, 2 * np.pi), spread)

    def episode(params: dict[str, Array], x: Array, u: Array, valid: Array) -> Array:
        varied = plant.varied(params)

        def advance(x: Array, u: Array) -> Array:
            return x + change(scheme, substeps, lambda x: varied.f(x, u), x, plant.dt)

        def sample(replayed: Array, row: tuple[Array, ...]) -> tuple[Array, Array]:
            before, u, after, valid = row
            both = jax.vmap(advance, (0, None))(jnp.stack([replayed, before]), u)
            error = (
                jnp.abs(wrap(both - after[None], plant.signals.state_angles[None])) / spread[None]
            )
            return both[0], jnp.where(valid, jnp.nan_to_num(error, nan=1e9, posinf=1e9), 0)

        errors = lax.scan(sample, x[0], (x[:-1], u, x[1:], valid[1:]))[1]
        return jnp.minimum(errors[:, 0].max(), errors[:, 1].sum(0).max())

    return jax.vmap(episode)(params, x, u, valid)
