"""What to achieve with a plant: a cost, the starts, the goal, and what varies between episodes."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from ..errors import InputError
from ..runtime import checks
from ..runtime.arrays import Array, ArrayLike, cast, is_eager
from ..runtime.checks import Interval
from ..runtime.jit import jit
from ..runtime.precision import precise
from ..runtime.registry import self_contained
from ..runtime.user_code.function import UserFunction
from . import goals
from .plant import Plant
from .trim import Equilibrium

Start: TypeAlias = Callable[[PRNGKeyArray], ArrayLike] | ArrayLike


@self_contained
class Uniform(eqx.Module):
    """Draws each element between its `low` and `high`."""

    low: Float[Array, "*shape"]
    high: Float[Array, "*shape"]

    def __call__(self, key: PRNGKeyArray) -> Array:
        share = jax.random.uniform(key, jnp.shape(self.low), jnp.float32)
        return self.low + (self.high - self.low) * share


@self_contained
class OneOf(eqx.Module):
    """Draws one of its rows."""

    rows: Float[Array, "k n"]

    def __call__(self, key: PRNGKeyArray) -> Array:
        return jnp.asarray(self.rows)[jax.random.randint(key, (), 0, len(self.rows), jnp.int32)]


def uniform(low: ArrayLike, high: ArrayLike) -> Uniform:
    """A `start` for a task: each state uniformly between its `low` and `high`."""
    size = max(checks.real(low, "low").size, checks.real(high, "high").size)
    return Uniform(*checks.interval((low, high), size, "uniform(low, high)"))


class Episode(NamedTuple):
    """What is drawn once for an episode."""

    x0: Float[Array, " n"]
    params: dict[str, Array]
    reference: Float[Array, " p"] | None


class Task(eqx.Module):
    """A plant, a stage cost and the episodes to minimise it over.

    Args:
        horizon: samples in an episode.
        cost: `cost(x, u)`. Give this or `output_cost(y, u, reference)`.
        start: `start(key)` gives a state, as `uniform` does; or one fixed state. By default the
            goal, or for a learned plant the states in its data.
        goal: a state (default 0), or `{name: value}` for some states or outputs.
        references: `(low, high)` of the wanted output, or `{output name: (low, high)}`.
        vary: `{parameter name: (low, high)}`. "delay" is the dead time, unless it is a parameter.
        tolerance: how near the goal each state must stay through the last tenth of an episode for
            it to have settled. Default: 2% of that state's size, and what noise forces on it.
    """

    plant: Plant
    cost: UserFunction | None
    output_cost: UserFunction | None
    start: UserFunction
    goal: Equilibrium
    references: Uniform | None
    vary: dict[str, Uniform]
    tolerance: Float[Array, " n"] | None
    tracked: Float[Array, "k n+m+p"] | None
    """The combinations of (x, u, y) that keep their wanted values in every episode."""
    named: Float[Array, "j n+m+p"] | None
    """The rows that pick out of (x, u, y) what `goal` or `references` names."""
    horizon: int = eqx.field(static=True)
    longest_delay: int | None = eqx.field(static=True)
    """In samples, where `vary` has the dead time."""

    @precise
    def __init__(
        self,
        plant: Plant,
        *,
        horizon: int,
        cost: Callable[..., ArrayLike] | None = None,
        output_cost: Callable[..., ArrayLike] | None = None,
        start: Start | None = None,
        goal: Mapping[str, ArrayLike] | ArrayLike | None = None,
        references: Mapping[str, Interval] | Interval | None = None,
        vary: Mapping[str, Interval] | None = None,
        tolerance: ArrayLike | None = None,
    ) -> None:
        if not isinstance(plant, Plant):
            raise InputError("`plant` must come from dc.continuous or dc.discrete.")
        if (cost is None) == (output_cost is None):
            raise InputError("A task has one stage cost: give either `cost` or `output_cost`.")
        if references is not None and output_cost is None:
            raise InputError("`references` needs an `output_cost(y, u, reference)`, not `cost`.")
        x, u, y = (np.zeros(len(names)) for names in (plant.states, plant.inputs, plant.outputs))
        self.plant, self.horizon = plant, checks.count(horizon, "horizon")
        self.cost = self.output_cost = self.references = self.tracked = None
        if cost is not None:
            self.cost = UserFunction.of(cost, "cost", (x, u), ())
        if output_cost is not None:
            self.output_cost = UserFunction.of(output_cost, "output_cost", (y, u, y), ())
        self.vary = _ranges(plant, vary or {})
        self.longest_delay = _longest_delay(plant, vary or {})
        self.tolerance = None if tolerance is None else _tolerance(plant, tolerance)
        ranges = _reference_ranges(plant, references)
        if start is None and plant.starts is not None:
            start = OneOf(plant.starts)
        draw = None if start is None else _start(start, len(x))
        starts = None if draw is None or not is_eager() else _sample_starts(draw)
        self.goal, self.named = goals.find(plant, goal, ranges, self.output_cost, starts)
        self.start = draw or _start(self.goal.x, len(x))
        if ranges:
            xp = np if is_eager() else jnp
            ends = [ranges.get(name, (v, v)) for name, v in zip(plant.outputs, self.goal.y)]  # noqa: B905
            self.references = Uniform(*xp.asarray(ends).T)
        if (self.vary or ranges) and is_eager() and self.goal.ok:
            self.tracked = goals.tracked(self, self.named, starts)
        if is_eager():
            _check_start(self, _sample_starts(self.start) if starts is None else starts)

    def draw(self, key: PRNGKeyArray, dtype: np.dtype | type) -> Episode:
        """A random episode."""
        first, second, *others = jax.random.split(key, 2 + len(self.vary))
        params = {name: self.vary[name](k) for name, k in zip(sorted(self.vary), others)}  # noqa: B905
        reference = None if self.references is None else self.references(second)
        return cast(Episode(self.start(first, dtype=dtype), params, reference), dtype)

    def plant_for(self, episode: Episode) -> Plant:
        return self.varying_plant.varied(episode.params)

    @property
    def varying_plant(self) -> Plant:
        """The plant, with room for the longest dead time in `vary`."""
        if self.longest_delay is None:
            return self.plant
        longer = self.plant.with_signals(delay_steps=self.longest_delay)
        return dataclasses.replace(longer, lag=np.float32(self.plant.signals.delay_steps))

    def nominal(self) -> dict[str, Array]:
        """The plant's own value of each thing in `vary`."""
        own = {} if self.longest_delay is None else {"delay": np.asarray(self.plant.delay)}
        return {name: own[name] if name in own else self.plant.params[name] for name in self.vary}

    def stage_cost(self, x: Array, u: Array, y: Array, reference: Array | None) -> Array:
        """The cost of one sample, whichever way it was given."""
        if self.cost is not None:
            return self.cost(x, u, dtype=x.dtype)
        assert self.output_cost is not None
        reference = cast(self.goal.y, x.dtype) if reference is None else reference
        return self.output_cost(y, u, reference, dtype=x.dtype)

    def __repr__(self) -> str:
        return f"Task({self.plant}, horizon={self.horizon}, goal={self.goal.x})"


def check_task(task: Task) -> Task:
    if not isinstance(task, Task):
        raise InputError(f"`task` must be a dc.Task, not a {type(task).__name__}.")
    return task


def _named(plant: Plant) -> dict[str, Array]:
    return dict(plant.params) if isinstance(plant.params, Mapping) else {}


def _longest_delay(plant: Plant, vary: Mapping[str, Interval]) -> int | None:
    if "delay" not in vary or "delay" in _named(plant):
        return None
    _, longest = (checks.number(end, "vary['delay']", zero=True) for end in vary["delay"])
    return math.ceil(longest / plant.dt - 1e-6)


def _ranges(plant: Plant, vary: Mapping[str, Interval]) -> dict[str, Uniform]:
    if not isinstance(vary, Mapping):
        raise InputError("`vary` must be a dict from parameter names to (low, high).")
    params = {"delay": 0.0} | _named(plant)
    checks.known(vary, list(params), "vary")
    ranges = {}
    for name, pair in vary.items():
        shape = np.shape(params[name])
        if hasattr(pair, "__len__"):
            pair = [np.ravel(end) if np.ndim(end) else end for end in pair]  # pyright: ignore
        ends = checks.interval(pair, int(np.prod(shape)), f"vary[{name!r}]")
        ranges[name] = Uniform(*(end.reshape(shape) for end in ends))
    return ranges


def _reference_ranges(
    plant: Plant, references: Mapping[str, Interval] | Interval | None
) -> goals.Ranges:
    if references is None:
        return {}
    if isinstance(references, Mapping):
        checks.known(references, plant.outputs, "references")
        pairs = {k: checks.interval(v, 1, f"references[{k!r}]") for k, v in references.items()}
        return {name: (low[0], high[0]) for name, (low, high) in pairs.items()}
    low, high = checks.interval(references, len(plant.outputs), "references")
    return dict(zip(plant.outputs, zip(low, high, strict=True), strict=True))


def _tolerance(plant: Plant, tolerance: ArrayLike) -> Array:
    values = checks.for_each(tolerance, len(plant.states), "tolerance", finite=False)
    if is_eager() and not np.all(values > 0):
        raise InputError(f"`tolerance` must be positive, not {tolerance!r}.")
    return values


def _start(start: Start, states: int) -> UserFunction:
    if not callable(start):
        state = checks.vector(start, states, "start")
        start = Uniform(state, state)
    return UserFunction.of(start, "start", [jax.random.key(0)], (states,))


@jit(brief=True)
def _draw_starts(start: UserFunction) -> Array:
    return jax.vmap(lambda key: start(key, dtype=float))(jax.random.split(jax.random.key(0), 256))


def _sample_starts(start: UserFunction) -> np.ndarray:
    starts = np.asarray(_draw_starts(start))
    if not np.isfinite(starts).all():
        raise InputError("`start` gives states that contain NaN or infinity.")
    return starts


@jit(brief=True)
def first_values(task: Task, starts: Array, u: Array) -> tuple[Array, ...]:
    """`f`, the output and the stage cost at each start."""

    def one(x: Array) -> tuple[Array, ...]:
        y = task.plant.measure(x, u)
        return task.plant.f(x, u), y, task.stage_cost(x, u, y, None)

    return jax.vmap(one)(starts)


def _check_start(task: Task, starts: np.ndarray) -> None:
    u = np.asarray(task.goal.u)
    names = ("f", "output", "output_cost" if task.cost is None else "cost")
    for name, values in zip(names, first_values(task, starts, u), strict=True):
        bad = ~np.isfinite(np.asarray(values).reshape(len(starts), -1)).all(1)
        if bad.any():
            raise InputError(
                f"`{name}` gives NaN or infinity at the start x = {starts[bad][0]}, u = {u}. "
                f"Narrow `start`, or look in `{name}` for a division by zero, or the root or "
                "logarithm of a negative number."
            )
