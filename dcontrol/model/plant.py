"""A sampled plant, and the two ways to make one from a function."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict, Unpack

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from .. import checks
from ..compiler.lower import reaches
from ..eager import Array, cast, is_concrete, is_eager, jit, precise
from ..errors import InputError
from . import signals as sig
from .function import UserFunction, trace
from .integrator import Integrator
from .schemes import from_diffrax


class Plant(eqx.Module):
    """A system that is sampled every `dt` seconds. Make one with `continuous` or `discrete`."""

    dynamics: UserFunction
    output: UserFunction | None
    params: Any
    signals: sig.Signals = eqx.field(static=True)
    integrator: Integrator | None = eqx.field(static=True)
    """None for a plant in discrete time."""

    def __hash__(self) -> int:
        """By identity, since arrays have no hash. This lets `jax.jit` take a bound `step`."""
        return id(self)

    @property
    def dt(self) -> float:
        return self.signals.dt

    @property
    def delay(self) -> float:
        return self.signals.delay_steps * self.dt

    @property
    def states(self) -> tuple[str, ...]:
        return self.signals.states

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.signals.inputs

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.signals.outputs

    @property
    def input_limits(self) -> tuple[np.ndarray, np.ndarray]:
        return self.signals.low.copy(), self.signals.high.copy()

    @precise
    def step(self, x: Any, u: Any) -> Float[Array, " n"]:
        """The state one sample later, without noise, while `u` acts within its limits."""
        return _step(self, *self.point(x, u))

    @precise
    def observe(self, x: Any, u: Any = None) -> Float[Array, " p"]:
        """The output, without noise. `u` is needed only where the output depends on it."""
        if u is None and self.signals.feedthrough:
            raise InputError("This plant's output depends on its input: pass `u` too.")
        return _observe(self, *self.point(x, np.zeros(len(self.inputs)) if u is None else u))

    def replace(self, *, dt: float | None = None, params: Any = None) -> "Plant":
        """A changed copy, with the same delay in seconds and process-noise intensity.

        A dict of `params` need hold only those that change.
        """
        plant = self
        if params is not None:
            if isinstance(self.params, Mapping) and isinstance(params, Mapping):
                checks.known(params, list(self.params), "params")
                params = {**self.params, **params}
            plant = dataclasses.replace(plant, params=_parameters(params))
        if dt is not None and checks.number(dt, "dt") != self.dt:
            if self.integrator is None:
                raise InputError("`dt` of a discrete plant cannot change: its function fixes it.")
            retimed = dataclasses.replace(
                self.signals,
                dt=float(dt),
                delay_steps=checks.samples(self.delay, float(dt)),
                process_noise=self.signals.process_noise * math.sqrt(dt / self.dt),
            )
            plant = dataclasses.replace(plant, signals=retimed)
        return plant

    def point(self, x: Any, u: Any) -> tuple[Any, Any]:
        """A user's state and input, checked, as vectors of one precision."""
        x, u = checks.vector(x, len(self.states), "x"), checks.vector(u, len(self.inputs), "u")
        if is_eager():
            return x, u
        dtype = jnp.result_type(*([a for a in (x, u) if isinstance(a, jax.Array)] or [float]))
        return jnp.asarray(x, dtype), jnp.asarray(u, dtype)

    def with_integrator(self, integrator: Integrator) -> "Plant":
        return self if self.integrator is None else dataclasses.replace(self, integrator=integrator)

    def limit(self, u: Array) -> Array:
        return sig.clip(u, *self.input_limits)

    def f(self, x: Array, u: Array) -> Array:
        """The user's function, with `u` as given: dx/dt, or the next state."""
        return self.dynamics(x, u, cast(self.params, x.dtype), dtype=x.dtype)

    def advance(self, x: Array, u: Array) -> Array:
        """The next state, with `u` as given."""
        if self.integrator is None:
            return self.f(x, u)
        return self.integrator.advance(lambda x: self.f(x, u), x, self.dt)

    def drift(self, x: Array, u: Array) -> Array:
        """dx/dt; for a discrete plant, the change over a sample divided by `dt`."""
        if self.integrator is None:
            return sig.wrap(self.f(x, u) - x, self.signals.state_angles) / self.dt
        return self.f(x, u)

    def measure(self, x: Array, u: Array) -> Array:
        """The output, with `u` as given."""
        if self.output is None:
            return x
        return self.output(x, u, cast(self.params, x.dtype), dtype=x.dtype)

    def __repr__(self) -> str:
        kind = "discrete" if self.integrator is None else "continuous"
        return (
            f"Plant({kind}, dt={self.dt:g}, states={self.states}, inputs={self.inputs}, "
            f"outputs={self.outputs})"
        )


@jit
def _step(plant: Plant, x: Array, u: Array) -> Array:
    return plant.advance(x, plant.limit(u))


@jit
def _observe(plant: Plant, x: Array, u: Array) -> Array:
    return plant.measure(x, plant.limit(u))


class Options(TypedDict, total=False):
    """The keywords that `continuous` and `discrete` share."""

    params: Any
    output: Callable[..., Any] | None
    outputs: Sequence[str] | int | None
    input_limits: Any
    angles: Sequence[str]
    process_noise: Any
    sensor_noise: Any
    delay: float


def continuous(
    f: Callable[..., Any],
    *,
    dt: float,
    states: Sequence[str] | int,
    inputs: Sequence[str] | int,
    solver: Any = None,
    substeps: int | None = None,
    **options: Unpack[Options],
) -> Plant:
    """A plant with `dx/dt = f(x, u, p)`, whose input is held for `dt` seconds at a time.

    Args:
        states, inputs, outputs: names, or a count.
        params: the `p` that `f` and `output` receive, usually a dict.
        output: `output(x, u, p)` gives `y`. By default the state is measured.
        input_limits: `(low, high)`, each a number or one for each input.
        angles: the states and outputs that wrap.
        process_noise, sensor_noise: standard deviations for each sample.
        delay: seconds at the input, a multiple of `dt`.
        solver: any diffrax solver. By default RK4, or a Rosenbrock method for a stiff plant.
        substeps: solver steps for each sample. By default an error check chooses.
    """
    scheme = None if solver is None else from_diffrax(solver)
    substeps = None if substeps is None else checks.count(substeps, "substeps")
    plant = _build(f, Integrator(scheme, substeps), dt, states, inputs, **options)
    if solver is not None:
        once = plant.with_integrator(Integrator(scheme, 1))
        zeros = [np.zeros(len(plant.states)), np.zeros(len(plant.inputs))]
        trace(lambda x, u: once.advance(jnp.asarray(x), u), "solver", zeros)
    return plant


def discrete(
    f: Callable[..., Any],
    *,
    dt: float,
    states: Sequence[str] | int,
    inputs: Sequence[str] | int,
    **options: Unpack[Options],
) -> Plant:
    """A plant whose next state is `f(x, u, p)`. The other arguments are those of `continuous`."""
    return _build(f, None, dt, states, inputs, **options)


def _build(
    f: Any,
    integrator: Integrator | None,
    dt: Any,
    states: Any,
    inputs: Any,
    *,
    params: Any = None,
    output: Any = None,
    outputs: Any = None,
    input_limits: Any = None,
    angles: Sequence[str] = (),
    process_noise: Any = None,
    sensor_noise: Any = None,
    delay: float = 0,
) -> Plant:
    dt = checks.number(dt, "dt")
    states, inputs = sig.names(states, "states", "x"), sig.names(inputs, "inputs", "u")
    low, high = sig.limits(input_limits, len(inputs), "input_limits")
    params = _parameters(params)
    examples = (np.zeros(len(states)), np.zeros(len(inputs)), params)
    dynamics = UserFunction(f, "f", examples, (len(states),))
    if outputs is not None:
        outputs = sig.names(outputs, "outputs", "y")
    if output is not None:
        output = UserFunction(output, "output", examples, outputs and (len(outputs),))
        outputs = outputs or sig.names(output.shape[0], "outputs", "y")
    elif outputs is not None and set(outputs) <= set(states) and outputs != states:
        output = UserFunction(_Select(tuple(map(states.index, outputs))), "outputs", examples, None)
    elif outputs is not None and len(outputs) != len(states):
        raise InputError("`outputs` must name states, unless an `output` function is given.")
    outputs = outputs or states
    angles = (angles,) if isinstance(angles, str) else tuple(angles)
    checks.known(angles, states + outputs, "angles")
    state_angles, output_angles = np.isin(states, angles), np.isin(outputs, angles)
    if output is None:
        state_angles = output_angles = state_angles | output_angles
    else:
        output_angles |= _turn_with(output, state_angles, examples)
    signals = sig.Signals(
        dt,
        states,
        inputs,
        outputs,
        low,
        high,
        state_angles,
        output_angles,
        _deviations(process_noise, len(states), "process_noise"),
        _deviations(sensor_noise, len(outputs), "sensor_noise"),
        checks.samples(checks.number(delay, "delay", zero=True), dt),
        output is not None and _uses_input(output, examples),
    )
    return Plant(dynamics, output, params, signals, integrator)


@dataclasses.dataclass(frozen=True)
class _Select:
    indices: tuple[int, ...]

    def __call__(self, x: Array, u: Array, p: Any) -> Array:
        return jnp.stack([x[i] for i in self.indices])


def _parameters(params: Any) -> Any:
    """Numbers as float64 arrays, so that they can be differentiated and changed without tracing."""

    def is_numbers(leaf: Any) -> bool:
        leaves = jax.tree.leaves(leaf)
        return isinstance(leaf, list) and all(isinstance(a, numbers.Real) for a in leaves)

    def convert(path: Any, leaf: Any) -> Any:
        plain = isinstance(leaf, numbers.Real | list) and not isinstance(leaf, bool)
        if plain or (eqx.is_inexact_array(leaf) and is_concrete(leaf)):
            value = checks.real(leaf, "params" + jax.tree_util.keystr(path), finite=False)
            if is_concrete(value) and np.isnan(np.asarray(value)).any():
                raise InputError(f"`params{jax.tree_util.keystr(path)}` contains NaN.")
            return value
        return leaf

    return jax.tree.map_with_path(convert, params, is_leaf=is_numbers)


def _deviations(given: Any, size: int, name: str) -> np.ndarray:
    values = np.asarray(checks.for_each(0 if given is None else given, size, name))
    if np.any(values < 0):
        raise InputError(f"`{name}` is a standard deviation and cannot be negative: {given!r}.")
    return values


def _uses_input(output: UserFunction, examples: tuple[Any, ...]) -> bool:
    x, u, params = examples
    closed = jax.make_jaxpr(lambda x, u: output(x, u, params, dtype=x.dtype))(x, u)
    return bool(reaches(closed)[0, 1])


@precise
def _turn_with(output: UserFunction, angles: np.ndarray, examples: tuple[Any, ...]) -> Any:
    """The outputs that gain a whole turn when an angle does: they wrap too, named or not."""
    x, u, params = examples
    if not (angles.any() and is_eager()):
        return np.zeros(output.shape, bool)
    x = x + 0.3 + 2 * np.pi * np.eye(len(x))[angles]
    points = np.vstack([np.full(len(angles), 0.3), x])
    y = np.asarray(jax.jit(jax.vmap(lambda x: output(x, u, params, dtype=x.dtype)))(points))
    return np.isclose(np.abs(y[1:] - y[0]), 2 * np.pi, rtol=1e-6).any(0)
