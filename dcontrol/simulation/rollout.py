"""Run the closed loop on a batch of episodes, through the compiler."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import PyTree

from ..compiler.scan import batch_scan
from ..model.plant import Plant
from ..model.policy import Policy
from ..model.signals import WIDE
from ..model.task import Episode
from ..runtime.arrays import Array, cast
from . import loop as closed

_DIVERGED = 1e12
"""An episode has diverged once a state is this many times its start, or its start plus one."""


class ExternalInputs(NamedTuple):
    """What acts on the loop from outside. Each is None or has shape (batch, steps, size)."""

    sensor: "Array | Seeds | None" = None
    """The noise itself, or its `Seeds`."""
    process: Array | None = None
    exploration: Array | None = None
    """Added to the policy's input before the limits. The policy is told the result."""
    disturbance: Array | None = None
    """Added after the limits. The policy is not told."""
    reference: Array | None = None


class Seeds(NamedTuple):
    """Stands for the noise of many sensors, which is drawn a sample at a time to save memory."""

    key: Array
    level: Array


class Transition(NamedTuple):
    """One sample of one episode, as `record` and `score` see it."""

    episode: Episode
    extra: PyTree
    before: closed.LoopState
    sample: closed.Sample
    after: closed.LoopState
    reference: Array | None
    alive: Array


class Rollout(NamedTuple):
    last: closed.LoopState
    total: Array
    ok: Array
    records: PyTree


_Carry = tuple[closed.LoopState, Array | None, Array, Array]
"""The loop, the last input if the policy is to be told it, the score, and whether it is alive."""


def noise(plant: Plant, key: jax.Array, batch: int, steps: int, dtype: DTypeLike) -> ExternalInputs:
    """The plant's own sensor and process noise."""

    def draw(key: jax.Array, deviation: np.ndarray) -> Array | None:
        if not deviation.any():
            return None
        unit = jax.random.normal(key, (batch, steps, len(deviation)), jnp.float32)
        return unit.astype(dtype) * np.asarray(deviation, dtype)[None, None]

    (first, second), signals = jax.random.split(key), plant.signals
    process = draw(second, signals.process_noise)
    if len(plant.outputs) <= WIDE or not signals.sensor_noise.any():
        return ExternalInputs(draw(first, signals.sensor_noise), process)
    keys = jax.random.bits(first, (batch, steps, 2), jnp.uint32)
    return ExternalInputs(Seeds(keys, jnp.ones((batch, steps), dtype)), process)


def _sensing(plant: Plant, term: Array | Seeds | None) -> closed.Tap:
    if isinstance(term, Seeds):
        deviation = np.asarray(plant.signals.sensor_noise, term.level.dtype)
        term = _normal(term.key, len(deviation)) * deviation * term.level
    return _adding(term)


def _normal(key: Array, count: int) -> Array:
    """Standard normal numbers, by hashing their indices with each half of a random key in turn.

    The hash is MurmurHash3's finaliser. On a CPU, JAX's own generator would cost twice as much as
    all the rest of a rollout on pixels.
    """
    bits = np.arange(count, dtype=np.uint32)
    for half in key:
        bits = bits + half
        bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
        bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
        bits = bits ^ (bits >> 16)
    uniform = ((bits >> 9).astype(jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-22 - 1
    return 2**0.5 * jax.lax.erf_inv(uniform)


def _adding(term: Array | None) -> closed.Tap:
    return (lambda signal: signal) if term is None else (lambda signal: signal + term)


def rollout(
    plant: Plant,
    policy: Policy,
    episodes: Episode,
    external: ExternalInputs,
    *,
    steps: int,
    held: Array,
    score: Callable[[Transition], Array] | None = None,
    record: Callable[[Transition], PyTree] = lambda _: None,
    extra: PyTree = None,
    bound: Callable[[Array], Array] | None = None,
    at_command: closed.Tap = lambda u: u,
    backward: jax.tree_util.Partial | None = None,
) -> Rollout:
    """Sum `score` and stack `record` over `steps` samples of each episode.

    `held` is the input before the start, and `extra` is anything else that `score` needs for each
    episode. With `bound`, an episode stops where it is, and stops scoring, once `bound(x)` is
    false or a signal is not finite. `backward` rewrites the cotangent of the loop's state.
    """
    dtype = episodes.x0.dtype
    policy = cast(policy, dtype)
    tells = external.exploration is not None

    def begin(episode: Episode, held: Array, sensor: Array | Seeds | None) -> closed.LoopState:
        return closed.begin(
            plant.replace(params=episode.params), policy, episode.x0, held, _sensing(plant, sensor)
        )

    def step(
        fixed: tuple[Episode, PyTree], carry: _Carry, now: ExternalInputs
    ) -> tuple[_Carry, PyTree]:
        (episode, extra), (before, last, total, alive) = fixed, carry
        reference = episode.reference if now.reference is None else now.reference
        taps = closed.Taps(
            _sensing(plant, now.sensor),
            lambda u: _adding(now.exploration)(at_command(u)),
            _adding(now.disturbance),
            _adding(now.process),
        )
        after, sample = closed.step(
            plant.replace(params=episode.params),
            policy,
            before,
            taps,
            reference=reference,
            applied=last,
        )
        moment = Transition(episode, extra, before, sample, after, reference, alive)
        points = jnp.zeros((), dtype) if score is None else score(moment)
        if bound is not None:
            alive = alive & bound(after.plant.x) & jnp.isfinite(points + sample.u.sum())
            after = jax.tree.map(lambda new, old: jnp.where(alive, new, old), after, before)
            points = jnp.where(alive, points, 0)
        sent = sample.u if bound is None or last is None else jnp.where(alive, sample.u, last)
        return (after, sent if tells else None, total + points, alive), record(moment)

    batch = len(episodes.x0)
    held = jnp.broadcast_to(jnp.asarray(held, dtype), (batch, len(plant.inputs)))
    first = jax.vmap(begin)(episodes, held, jax.tree.map(lambda a: a[:, 0], external.sensor))
    (last, _, total, ok), records = batch_scan(
        step,
        (episodes._replace(x0=None), extra),
        (first, held if tells else None, jnp.zeros(batch, dtype), jnp.ones(batch, bool)),
        external,
        length=steps,
        backward=backward,
    )
    return Rollout(last, total, ok, records)


def finite_and_bounded(x0: Array) -> Callable[[Array], Array]:
    """The `bound` that defines divergence."""
    limit = _DIVERGED * (1 + jnp.nan_to_num(jnp.abs(jax.lax.stop_gradient(x0)), posinf=0).max())
    return lambda x: jnp.all(jnp.abs(x) < limit)
