"""Run the closed loop on a batch of episodes, through the compiler."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import PyTree

from ..compiler.rollouts.episodes import Episodes
from ..model.plant import Plant
from ..model.policy import Policy
from ..model.signals import WIDE
from ..model.task import Episode
from ..runtime.arrays import Array, cast
from ..runtime.trees import chosen
from . import loop as closed
from .actuator import Actuator, Memory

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
    k: Array


class Rollout(NamedTuple):
    """For each episode: its score, whether it stayed alive, its last state, and its records."""

    total: Array
    ok: Array
    x: Array
    records: PyTree = None


class Rules(NamedTuple):
    """What to keep of each sample, and how an episode ends.

    Attributes:
        score, record: the first is summed over the samples, and the second stacked.
        bound: an episode stops where it is, and stops scoring, once `bound(x)` is false or a signal
            is not finite.
        final: maps (`extra`, the last state, the summed score) to the episode's total.
        at_state, at_command: see the loop's state before each step, and the policy's command.
    """

    score: Callable[[Transition], Array] | None = None
    record: Callable[[Transition], PyTree] = lambda _: None
    bound: Callable[[Array], Array] | None = None
    final: Callable[[PyTree, Array, Array], Array] = lambda _, __, total: total
    at_state: Callable[[closed.LoopState], closed.LoopState] = lambda state: state
    at_command: closed.Tap = lambda u: u


class Actuators(NamedTuple):
    """For each episode, an actuator that is not the model's, and the input that it scales about."""

    each: Actuator
    resting: Array
    length: int
    """More than the longest delay, in samples."""


class _Own(NamedTuple):
    episode: Episode
    extra: PyTree
    first_noise: Array | Seeds | None
    actuator: tuple[Actuator, Array] | None


class _Carry(NamedTuple):
    loop: closed.LoopState
    last: Array | None
    """The last input, if the policy is to be told it."""
    memory: Memory | None
    total: Array
    alive: Array
    k: Array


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


def closed_loops(
    plant: Plant,
    policy: Policy,
    episodes: Episode,
    external: ExternalInputs,
    rules: Rules,
    *,
    steps: int,
    held: Array,
    extra: PyTree = None,
    actuators: Actuators | None = None,
) -> Episodes[Rollout]:
    """The episodes, ready to run for `steps` samples.

    `held` is the input before the start, and `extra` is anything else that the rules need for each
    episode.
    """
    dtype = episodes.x0.dtype
    policy, bound = cast(policy, dtype), rules.bound
    tells = external.exploration is not None

    def begin(own: _Own) -> _Carry:
        episode, u = own.episode, jnp.asarray(held, dtype).reshape(len(plant.inputs))
        sensor = _sensing(plant, own.first_noise)
        first = closed.begin(plant.varied(episode.params), policy, episode.x0, u, sensor)
        memory = actuators and Memory.at(u, actuators.length)
        zero, start = jnp.zeros((), dtype), jnp.zeros((), jnp.int32)
        return _Carry(first, u if tells else None, memory, zero, jnp.array(True), start)

    def step(own: _Own, carry: _Carry, now: ExternalInputs) -> tuple[_Carry, PyTree]:
        episode, (before, last, memory, total, alive, k) = own.episode, carry
        before = rules.at_state(before)
        reference = episode.reference if now.reference is None else now.reference

        def actuated(u: Array) -> tuple[Memory | None, Array]:
            if own.actuator is None or memory is None:
                return None, u
            return own.actuator[0].step(memory, u, own.actuator[1])

        taps = closed.Taps(
            _sensing(plant, now.sensor),
            lambda u: _adding(now.exploration)(rules.at_command(u)),
            lambda u: _adding(now.disturbance)(actuated(u)[1]),
            _adding(now.process),
        )
        varied = plant.varied(episode.params)
        after, sample = closed.step(varied, policy, before, taps, reference=reference, applied=last)
        moment = Transition(episode, own.extra, before, sample, after, reference, alive, k)
        points = jnp.zeros((), dtype) if rules.score is None else rules.score(moment)
        kept = (after, sample.u if tells else None, actuated(sample.u)[0])
        if bound is not None:
            alive = alive & bound(after.plant.x) & jnp.isfinite(points + sample.u.sum())
            kept, points = chosen(alive, kept, (before, last, memory)), jnp.where(alive, points, 0)
        return _Carry(*kept, total + points, alive, k + 1), rules.record(moment)

    def finish(own: _Own, carry: _Carry) -> Rollout:
        x = carry.loop.plant.x
        return Rollout(rules.final(own.extra, x, carry.total), carry.alive, x)

    first_noise = jax.tree.map(lambda a: a[:, 0], external.sensor)
    own = _Own(episodes, extra, first_noise, actuators and (actuators.each, actuators.resting))
    return Episodes(begin, step, finish, own, external, steps)


def rollout(
    plant: Plant,
    policy: Policy,
    episodes: Episode,
    external: ExternalInputs,
    rules: Rules,
    *,
    steps: int,
    held: Array,
    extra: PyTree = None,
) -> Rollout:
    """Run `closed_loops`."""
    loops = closed_loops(
        plant, policy, episodes, external, rules, steps=steps, held=held, extra=extra
    )
    outcome, records = loops.run()
    return outcome._replace(records=records)


def finite_and_bounded(x0: Array) -> Callable[[Array], Array]:
    """The `bound` that defines divergence."""
    limit = _DIVERGED * (1 + jnp.nan_to_num(jnp.abs(jax.lax.stop_gradient(x0)), posinf=0).max())
    return lambda x: jnp.all(jnp.abs(x) < limit)
