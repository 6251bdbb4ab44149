"""Simulate a plant under a policy or a given input."""

import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Bool, Float

from ..errors import InputError
from ..model.plant import Plant
from ..model.policy import Policy
from ..model.policy_snapshot import as_policy, source_of
from ..model.signals import Signals
from ..model.task import Episode
from ..model.user_policy import PolicyLike, is_stateful
from ..runtime import checks
from ..runtime.arrays import Array, ArrayLike, is_eager
from ..runtime.jit import jit
from ..runtime.precision import default_float, precise
from ..runtime.registry import self_contained
from .rollout import ExternalInputs, Rules, Transition, finite_and_bounded, noise, rollout

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Reference = ArrayLike | Mapping[str, ArrayLike]


class Trajectory(eqx.Module):
    """Row k holds the time, the state, its measurement `y` and the input `u` sent after it.

    `t` and `x` have one row more. After an episode diverges, `ok` is false and its rows are NaN.
    """

    t: Float[Array, " times"]
    x: Float[Array, "*batch times n"]
    u: Float[Array, "*batch times-1 m"]
    y: Float[Array, "*batch times-1 p"]
    ok: Bool[Array, "*batch"]
    signals: Signals = eqx.field(static=True)

    def plot(self, path: str | os.PathLike | None = None) -> "Figure":
        """A matplotlib figure of the states and inputs, also saved to `path` if one is given."""
        from ..report.response import plot_response

        return plot_response(self, path)

    def __repr__(self) -> str:
        return f"Trajectory(x of shape {self.x.shape}, dt={self.signals.dt:g}, ok={self.ok})"


@self_contained
class _NoFeedback(Policy[tuple[()]]):
    """Leaves the input to `ExternalInputs.exploration`, which is how an open loop runs."""

    inputs: int = eqx.field(static=True)

    def init(self, y: ArrayLike) -> tuple[()]:
        return ()

    def step(
        self, state: tuple[()], y: ArrayLike, *_: ArrayLike | None, **__: ArrayLike | None
    ) -> tuple[tuple[()], Array]:
        return state, jnp.zeros(self.inputs, jnp.asarray(y).dtype)


def trajectories(
    plant: Plant,
    policy: Policy,
    episodes: Episode,
    external: ExternalInputs,
    held: Array,
    steps: int,
    score: Callable[[Transition], Array] | None = None,
) -> tuple[Trajectory, Array]:
    """A batch of trajectories, and the sum of `score` along each."""
    x0 = episodes.x0
    bound = finite_and_bounded(x0)

    def record(now: Transition) -> tuple[Array, ...]:
        x, u, y = now.after.plant.x, now.sample.u, now.sample.measured
        kept = (now.alive & bound(x), now.alive, now.alive)
        return tuple(jnp.where(keep, a, jnp.nan) for keep, a in zip(kept, (x, u, y), strict=True))

    rules = Rules(score, record, bound)
    result = rollout(plant, policy, episodes, external, rules, steps=steps, held=held)
    x, u, y = result.records
    t = jnp.arange(steps + 1, dtype=x0.dtype) * plant.dt
    x = jnp.concatenate([x0[:, None], x], 1)
    return Trajectory(t, x, u, y, result.ok, plant.signals), result.total


@jit
def _run(
    plant: Plant,
    policy: Policy,
    x0: Array,
    external: ExternalInputs,
    held: Array,
    seed: int | Array,
    steps: int,
) -> Trajectory:
    own = noise(plant, jax.random.key(seed), len(x0), steps, x0.dtype)
    external = external._replace(sensor=own.sensor, process=own.process)
    return trajectories(plant, policy, Episode(x0, {}, None), external, held, steps)[0]


def _series(
    value: ArrayLike, name: str, batch: int, steps: int, size: int, dtype: DTypeLike
) -> Array:
    """A constant, a row for each step, or that for each episode, as (batch, steps, size)."""
    array = checks.real(value, name)
    if size == 1 and array.shape == (steps,):
        array = array[:, None]
    if array.shape not in ((), (size,), (steps, size), (batch, steps, size), (batch, 1, size)):
        raise InputError(
            f"`{name}` must have shape ({size},), ({steps}, {size}) or "
            f"({batch}, {steps}, {size}), but has shape {array.shape}."
        )
    xp = np if is_eager() else jnp
    return xp.broadcast_to(array.astype(dtype), (batch, steps, size))


def _reference(plant: Plant, policy: Policy, reference: Reference) -> ArrayLike:
    if isinstance(policy, _NoFeedback) or not is_stateful(source_of(policy)):
        raise InputError("`reference` needs a policy whose `step` takes one, not a plain function.")
    if not isinstance(reference, Mapping):
        return reference
    checks.known(reference, plant.outputs, "reference")
    goal = policy.interface().goal
    rest = np.zeros(len(plant.outputs)) if goal is None else goal.y
    columns = [reference.get(name, y) for name, y in zip(plant.outputs, rest, strict=True)]
    return jnp.stack(jnp.broadcast_arrays(*(checks.real(c, "reference") for c in columns)), -1)


def check_size(plant: Plant, episodes: int, steps: int) -> None:
    """Raise unless the trajectories, with the copies that are made of them, fit in memory."""
    size = 3 * episodes * steps * len(plant.states + plant.inputs + plant.outputs)
    checks.fits(size, f"{episodes} episodes of {steps} steps", "Run fewer at a time.")


def resting_input(plant: Plant, policy: Policy) -> np.ndarray:
    """The input before the start: the one that holds the policy's goal, else the nearest to 0."""
    goal = policy.interface().goal
    return np.clip(np.zeros(len(plant.inputs)) if goal is None else goal.u, *plant.input_limits)


@precise
def simulate(
    plant: Plant,
    policy: PolicyLike | ArrayLike,
    x0: ArrayLike,
    *,
    steps: int | None = None,
    seed: int | Array = 0,
    reference: Reference | None = None,
    disturbance: ArrayLike | None = None,
) -> Trajectory:
    """Run the closed loop from `x0`, or from each row of it.

    Args:
        policy: a policy, a function `y -> u`, or an array of inputs with a row for each step.
        seed: for the plant's noise.
        reference: the wanted output: constant, a row for each step, or `{output name: value}`.
        disturbance: added to the input after its limits, unknown to the policy; shaped likewise.
    """
    if not isinstance(plant, Plant):
        raise InputError("`plant` must be a plant. For a task, pass task.plant.")
    n, m = len(plant.states), len(plant.inputs)
    x0 = checks.real(x0, "x0")
    if x0.ndim > 2 or not x0.size or (x0.shape[-1:] or (1,)) != (n,):
        raise InputError(f"`x0` must have shape ({n},) or (batch, {n}), but has {x0.shape}.")
    dtype = x0.dtype if isinstance(x0, jax.Array) else default_float()
    starts = x0.reshape(-1, n).astype(dtype)
    if callable(policy) or is_stateful(policy):
        law, inputs = as_policy(policy, plant), None
    else:
        law, inputs = _NoFeedback(m), checks.real(policy, "policy")  # pyright: ignore[reportArgumentType]
        if steps is None and inputs.ndim:
            steps = inputs.shape[1 if inputs.ndim == 3 else 0]
    length = checks.count(steps, "steps")
    check_size(plant, len(starts), length)

    def series(value: ArrayLike | None, name: str, size: int) -> Array | None:
        return None if value is None else _series(value, name, len(starts), length, size, dtype)

    wanted = None if reference is None else _reference(plant, law, reference)
    external = ExternalInputs(
        exploration=series(inputs, "policy", m),
        disturbance=series(disturbance, "disturbance", m),
        reference=series(wanted, "reference", len(plant.outputs)),
    )
    held = resting_input(plant, law)
    result = _run(plant, law, starts, external, held, checks.seed(seed), length)
    if x0.ndim == 2:
        return result
    x, u, y, ok = (np.asarray(a)[0] if is_eager() else a[0] for a in jax.tree.leaves(result)[1:])
    return Trajectory(result.t, x, u, y, ok, plant.signals)
