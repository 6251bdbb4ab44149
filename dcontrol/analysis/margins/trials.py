"""Run a closed loop with another actuator until it has come to rest, or clearly will not."""

import enum
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from ...compiler.rollouts.episodes import Episodes
from ...model.plant import Plant
from ...model.policy import Policy
from ...model.signals import wrap
from ...model.task import Episode
from ...runtime.arrays import Array, to_numpy
from ...runtime.jit import jit
from ...runtime.trees import chosen, take
from ...simulation import loop as closed
from ...simulation.actuator import Actuator, Memory

STRETCH, _BATCH = 128, 64
"""The samples and the runs of one compiled call."""

MOST_STEPS = 2**17

_STILL = 1e-3
"""The share of its usual peak below which a signal, or its speed, counts as gone."""

_NEAR_LIMIT = 0.02
"""An input is on a limit within this share of the way from there to its resting value."""


class Runs(NamedTuple):
    """Closed loops under way, one a row. `rest` is the (x, u) of each one's equilibrium."""

    episode: Episode
    rest: Float[Array, "*k n+m"]
    actuator: Actuator
    loop: closed.LoopState
    memory: Memory


class Peaks(NamedTuple):
    """Over some samples: each signal's largest distance from rest, and its largest change."""

    distance: Float[Array, "*k n+m"]
    speed: Float[Array, "*k n+m"]
    on_limit: Array
    """How many samples had passed when an input last left a limit."""


Carry = tuple[closed.LoopState, Memory, Peaks, Array]


class Fate(enum.IntEnum):
    UNDECIDED = 0
    RESTS = 1
    ELSEWHERE = 2
    """It stops, but not at its equilibrium."""
    RESTLESS = 3


@jit(brief=True)
def _begin(plant: Plant, policy: Policy, episodes: Episode, u: Array) -> closed.LoopState:
    def one(episode: Episode, u: Array) -> closed.LoopState:
        return closed.begin(plant.varied(episode.params), policy, episode.x0, u)

    return jax.vmap(one)(episodes, u)


@jit(brief=True)
def _stretch(
    plant: Plant, policy: Policy, limits: tuple[Array, Array], runs: Runs, steps: Array
) -> tuple[closed.LoopState, Memory, Peaks]:
    """Each run after its own number of `steps`, up to `STRETCH`."""
    n = len(plant.states)
    angles = np.pad(plant.signals.state_angles, (0, len(plant.inputs)))

    def begin(own: tuple[Runs, Array]) -> Carry:
        run, zero = own[0], jnp.zeros((), jnp.int32)
        return run.loop, run.memory, Peaks(0 * run.rest, 0 * run.rest, zero), zero

    def step(own: tuple[Runs, Array], carry: Carry, _: None) -> tuple[Carry, None]:
        (run, steps), (loop, memory, peaks, k) = own, carry
        resting = run.rest[n:]
        taps = closed.Taps(actuator=lambda u: run.actuator.step(memory, u, resting)[1])
        varied = plant.varied(run.episode.params)
        after, sample = closed.step(varied, policy, loop, taps, reference=run.episode.reference)
        now = jnp.concatenate([after.plant.x, sample.u])
        before = jnp.concatenate([loop.plant.x, memory.line[0]])
        room = jnp.stack([(sample.u - resting) / (limit - resting) for limit in limits])
        peaks = Peaks(
            jnp.maximum(peaks.distance, jnp.abs(wrap(now - run.rest, angles))),
            jnp.maximum(peaks.speed, jnp.abs(wrap(now - before, angles))),
            jnp.where((room > 1 - _NEAR_LIMIT).any(), k + 1, peaks.on_limit),
        )
        moved = (after, run.actuator.step(memory, sample.u, resting)[0], peaks, k + 1)
        return chosen(k < steps, moved, carry), None

    return Episodes(begin, step, lambda _, carry: carry[:3], (runs, steps), None, STRETCH).run()[0]


class Rig(NamedTuple):
    """A plant and a policy in float64, with the (low, high) of the input."""

    plant: Plant
    policy: Policy
    limits: tuple[Array, Array]

    def started(self, episodes: Episode, rest: np.ndarray, longest: int) -> Runs:
        """Runs with the model's own actuator, and with room for a delay of `longest` samples."""
        u = rest[:, len(self.plant.states) :]
        loop = to_numpy(_begin(self.plant, self.policy, episodes, u))
        line = np.repeat(u[:, None], 1 << max(4, longest.bit_length()), 1)
        return Runs(episodes, rest, Actuator.of(np.ones_like(u), 0 * u, 1.0), loop, Memory(line, u))

    def advanced(self, runs: Runs, steps: np.ndarray | int) -> tuple[Runs, Peaks]:
        count = len(runs.rest)
        left, done = np.full(count, steps, np.int32), 0
        total = Peaks(0 * runs.rest, 0 * runs.rest, np.zeros(count, np.int32))
        batches = np.resize(np.arange(count), (-(-count // _BATCH), _BATCH))
        while left.max() > done:
            parts = [_stretch(*self, *take((runs, left - done), rows)) for rows in batches]
            loop, memory, peaks = jax.tree.map(lambda *a: np.concatenate(a)[:count], *parts)
            runs = runs._replace(loop=loop, memory=memory)
            on_limit = np.where(peaks.on_limit > 0, done + peaks.on_limit, total.on_limit)
            total, done = Peaks._make((*np.maximum(total[:2], peaks[:2]), on_limit)), done + STRETCH
        return runs, total


class Yardstick(NamedTuple):
    """For each run: the distance within which it rests, the speed that is next to none, and the
    samples after which its course may be judged."""

    near: Float[np.ndarray, "k n+m"]
    slow: Float[np.ndarray, "k n+m"]
    patience: np.ndarray

    @classmethod
    def of(cls, usual: Peaks, rest: Array, patience: int) -> Self:
        def level(given: Array) -> np.ndarray:
            peak = np.nan_to_num(np.asarray(given), posinf=0)
            return (
                _STILL * peak
                + 1e-10 * (peak.max(1, keepdims=True) + np.abs(np.asarray(rest)))
                + 1e-300
            )

        return cls(level(usual.distance), level(usual.speed), np.full(len(rest), patience))


def _course(distance: np.ndarray, speed: np.ndarray, is_last: bool) -> Fate:
    """The fate of a run that is not yet at rest, from its peaks over its last three quarters.

    Near a margin a loop takes very long to rest. It is on its way if it slows at a steady rate, and
    closes in about as fast. One that approaches a cycle slows less and less.
    """
    quarters = np.array(
        [[part.max() for part in np.array_split(a, 4)[1:]] for a in (distance, speed)]
    )
    (_, closing), (earlier, slowing) = -np.diff(np.log(quarters + 1e-300))
    creeps = quarters[1, -1] <= 1
    steady = slowing > 0.2 or (slowing > (0 if creeps else 0.02) and slowing > 0.7 * earlier)
    if steady and closing > 0.5 * min(slowing, 0.4):
        return Fate.RESTS
    if quarters[1, -1] <= 1e-6 and closing < 1e-9:
        return Fate.ELSEWHERE
    if not creeps and (is_last or max(earlier, slowing) < 0.02 or earlier + slowing < 0):
        return Fate.RESTLESS
    return Fate.RESTS if is_last else Fate.UNDECIDED


def fates(
    rig: Rig, runs: Runs, yardstick: Yardstick, groups: np.ndarray
) -> tuple[np.ndarray, Peaks]:
    """Each run's `Fate`; and its peaks in its last stretch, with when it last left a limit.

    A run that does not rest ends the others of its group, which stay undecided.
    """
    count = len(groups)
    found, active = np.full(count, Fate.UNDECIDED), np.arange(count)
    last = Peaks(0 * runs.rest, 0 * runs.rest, np.zeros(count, int))
    due, history = yardstick.patience.copy(), list[np.ndarray]()
    while len(active):
        runs, peaks = rig.advanced(runs, STRETCH)
        done = STRETCH * len(history)
        last.distance[active], last.speed[active] = peaks.distance, peaks.speed
        last.on_limit[active] = np.where(
            peaks.on_limit, done + peaks.on_limit, last.on_limit[active]
        )
        with np.errstate(over="ignore"):
            now = (np.array(last[:2]) / np.array(yardstick[:2])).max(2)
        history.append(now)
        found[active[now[0, active] <= 1]] = Fate.RESTS
        found[active[~(now[0, active] < 1e14)]] = Fate.RESTLESS
        for i in active[(found[active] == Fate.UNDECIDED) & (due[active] <= done + STRETCH)]:
            distance, speed = np.array([row[:, i] for row in history]).T
            found[i], due[i] = _course(distance, speed, bool(2 * due[i] > MOST_STEPS)), 2 * due[i]
        goes_on = (found[active] == Fate.UNDECIDED) & ~np.isin(groups[active], groups[found > 1])
        runs, active = take(runs, goes_on), active[goes_on]
    return found, last
