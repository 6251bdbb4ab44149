"""A sampled plant."""

import dataclasses
import math
import numbers
from collections.abc import Mapping, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PyTree

from ..compiler.packed import packed
from ..errors import InputError
from ..runtime import checks
from ..runtime.arrays import Array, ArrayLike, cast, is_concrete, is_eager
from ..runtime.registry import stored
from ..runtime.user_code.function import UserFunction
from . import signals as sig
from .integrator import Integrator


@stored("Plant", lag=None)
class Plant(eqx.Module):
    """A system that is sampled every `dt` seconds. Make one with `continuous` or `discrete`."""

    dynamics: UserFunction
    output: UserFunction | None
    params: PyTree
    signals: sig.Signals = eqx.field(static=True)
    integrator: Integrator | None = eqx.field(static=True)
    """None for a plant in discrete time."""
    data: Float[Array, "k n+m"] | None = None
    """For a plant that was fitted to logs, some of the (x, u) that those passed through."""
    lag: Float[Array, ""] | None = None
    """In a task that varies the dead time: this episode's, in samples. `signals` has the most."""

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
    def starts(self) -> Float[Array, "k n"] | None:
        """The states in `data`."""
        return None if self.data is None else self.data[:, : len(self.states)]

    @property
    def input_limits(self) -> tuple[np.ndarray, np.ndarray]:
        return self.signals.low.copy(), self.signals.high.copy()

    def step(self, x: ArrayLike, u: ArrayLike) -> Float[Array, " n"]:
        """The state one sample later, without noise, while `u` acts within its limits."""
        return _step(self, *self.point(x, u))

    def observe(self, x: ArrayLike, u: ArrayLike | None = None) -> Float[Array, " p"]:
        """The output, without noise. `u` is needed only where the output depends on it."""
        if u is None and self.signals.feedthrough:
            raise InputError("This plant's output depends on its input: pass `u` too.")
        return _observe(self, *self.point(x, np.zeros(len(self.inputs)) if u is None else u))

    def replace(
        self,
        *,
        dt: float | None = None,
        params: PyTree = None,
        inputs: Sequence[str] | None = None,
        outputs: Sequence[str] | None = None,
    ) -> "Plant":
        """A changed copy, with the same delay in seconds and process-noise intensity.

        A dict of `params` need hold only those that change. `inputs` and `outputs` are new names.
        """
        plant, changes = self, {}
        if jax.tree.leaves(params):
            if isinstance(self.params, Mapping) and isinstance(params, Mapping):
                checks.known(params, list(self.params), "params")
                params = {**self.params, **params}
            plant = plant._with_params(as_parameters(params))
        for kind, prefix, given in (("inputs", "u", inputs), ("outputs", "y", outputs)):
            if given is not None:
                changes[kind], count = sig.names(given, kind, prefix), len(getattr(self, kind))
                if len(changes[kind]) != count:
                    raise InputError(f"`{kind}` must be {count} names, not {given!r}.")
        if dt is not None and (dt := checks.number(dt, "dt")) != self.dt:
            if self.integrator is None:
                raise InputError("`dt` of a discrete plant cannot change: its function fixes it.")
            noise = self.signals.process_noise * math.sqrt(dt / self.dt)
            changes.update(dt=dt, delay_steps=checks.samples(self.delay, dt), process_noise=noise)
        return plant.with_signals(**changes) if changes else plant

    def varied(self, params: dict[str, Array]) -> "Plant":
        """The plant of an episode with these values of a task's `vary`."""
        if self.lag is None:
            return self.replace(params=params)
        others = {name: value for name, value in params.items() if name != "delay"}
        return dataclasses.replace(self.replace(params=others), lag=params["delay"] / self.dt)

    def with_signals(self, **changes: object) -> "Plant":
        return dataclasses.replace(self, signals=dataclasses.replace(self.signals, **changes))

    def _with_params(self, params: PyTree) -> "Plant":
        examples = (np.zeros(len(self.states)), np.zeros(len(self.inputs)), params)
        dynamics = self.dynamics.for_arguments("f", examples)
        output = self.output and self.output.for_arguments("output", examples)
        return dataclasses.replace(self, dynamics=dynamics, output=output, params=params)

    def point(self, x: ArrayLike, u: ArrayLike) -> tuple[Array, Array]:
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

    def f_and_y(self, point: Array) -> Array:
        """`f` and the output as one vector, at the point (x, u)."""
        x, u = jnp.split(point, [len(self.states)])
        return jnp.concatenate([self.f(x, u), self.measure(x, u)])

    def __repr__(self) -> str:
        kind = "discrete" if self.integrator is None else "continuous"
        return (
            f"Plant({kind}, dt={self.dt:g}, states={self.states}, inputs={self.inputs}, "
            f"outputs={self.outputs})"
        )


@packed
def _step(plant: Plant, x: Array, u: Array) -> Array:
    return plant.advance(x, plant.limit(u))


@packed
def _observe(plant: Plant, x: Array, u: Array) -> Array:
    return plant.measure(x, plant.limit(u))


def as_parameters(params: PyTree) -> PyTree:
    """Numbers as float64 arrays, so that they can be differentiated and changed without tracing."""

    def is_numbers(leaf: object) -> bool:
        leaves = jax.tree.leaves(leaf)
        return isinstance(leaf, list) and all(isinstance(a, numbers.Real) for a in leaves)

    def convert(path: jax.tree_util.KeyPath, leaf: PyTree) -> PyTree:
        plain = isinstance(leaf, numbers.Real | list) and not isinstance(leaf, bool)
        if plain or (eqx.is_inexact_array(leaf) and is_concrete(leaf)):
            name = "params" + jax.tree_util.keystr(path)
            value = checks.real(leaf, name, finite=False)  # pyright: ignore[reportArgumentType]
            if is_concrete(value) and np.isnan(np.asarray(value)).any():
                raise InputError(f"`{name}` contains NaN.")
            return value
        return leaf

    return jax.tree.map_with_path(convert, params, is_leaf=is_numbers)
