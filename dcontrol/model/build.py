"""Make a plant from a user's function, and check it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeAlias, TypedDict, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from ..compiler.dependence import reaches
from ..errors import InputError
from ..runtime import checks
from ..runtime.arrays import Array, ArrayLike, is_eager
from ..runtime.jit import jit
from ..runtime.precision import precise
from ..runtime.registry import stored
from ..runtime.user_code.function import UserFunction, trace
from . import signals as sig
from .integrator import Integrator
from .plant import Plant, as_parameters
from .schemes import from_diffrax
from .signals import Names

if TYPE_CHECKING:
    from diffrax import AbstractSolver

Function: TypeAlias = Callable[..., ArrayLike]


class Options(TypedDict, total=False):
    """The keywords that `continuous` and `discrete` share."""

    params: PyTree
    output: Function | None
    outputs: Names | None
    input_limits: sig.Limits | None
    angles: Sequence[str]
    process_noise: ArrayLike | None
    sensor_noise: ArrayLike | None
    delay: float


def continuous(
    f: Function,
    *,
    dt: float,
    states: Names,
    inputs: Names,
    solver: "AbstractSolver | None" = None,
    substeps: int | None = None,
    **options: Unpack[Options],
) -> Plant:
    """A plant with `dx/dt = f(x, u, p)`, whose input is held for `dt` seconds at a time.

    Args:
        states, inputs, outputs: names, or a count.
        params: the `p` that `f` and `output` receive, usually a dict.
        output: `output(x, u, p)` gives `y`. By default the state is measured.
        input_limits: `{name: (low, high)}`; or `(low, high)`, each a number or one for each input.
        angles: the states and outputs that wrap.
        process_noise, sensor_noise: standard deviations for each sample.
        delay: seconds at the input, a multiple of `dt`.
        solver: any diffrax solver. By default RK4, or a Rosenbrock method for a stiff plant.
        substeps: solver steps for each sample. By default an error check chooses.
    """
    scheme = None if solver is None else from_diffrax(solver)
    substeps = None if substeps is None else checks.count(substeps, "substeps")
    plant = _build(f, Integrator(scheme, substeps), dt, states, inputs, options)
    if solver is not None:
        once = plant.with_integrator(Integrator(scheme, 1))
        zeros = [np.zeros(len(plant.states)), np.zeros(len(plant.inputs))]
        trace(lambda x, u: once.advance(jnp.asarray(x), u), "solver", zeros)
    return plant


def discrete(
    f: Function, *, dt: float, states: Names, inputs: Names, **options: Unpack[Options]
) -> Plant:
    """A plant whose next state is `f(x, u, p)`. The other arguments are those of `continuous`."""
    return _build(f, None, dt, states, inputs, options)


def _build(
    f: Function,
    integrator: Integrator | None,
    dt: float,
    states: Names,
    inputs: Names,
    options: Options,
) -> Plant:
    for unknown in options.keys() - Options.__annotations__.keys():
        raise TypeError(f"A plant got an unexpected keyword argument {unknown!r}.")
    output, outputs, angles = (
        options.get("output"),
        options.get("outputs"),
        options.get("angles", ()),
    )
    dt = checks.number(dt, "dt")
    states, inputs = sig.names(states, "states", "x"), sig.names(inputs, "inputs", "u")
    low, high = sig.limits(options.get("input_limits"), inputs, "input_limits")
    params = as_parameters(options.get("params"))
    examples = (np.zeros(len(states)), np.zeros(len(inputs)), params)
    dynamics = UserFunction.of(f, "f", examples, (len(states),))
    if outputs is not None:
        counted, outputs = not isinstance(outputs, Sequence), sig.names(outputs, "outputs", "y")
        if output is None and not (counted and len(outputs) == len(states)):
            checks.known(outputs, states, "outputs")
    if output is not None:
        output = UserFunction.of(output, "output", examples, (len(outputs),) if outputs else None)
        outputs = outputs or sig.names(output.shape[0], "outputs", "y")
    elif outputs is not None and set(outputs) <= set(states) and outputs != states:
        selection = Selection(tuple(map(states.index, outputs)))
        output = UserFunction.of(selection, "outputs", examples, None)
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
        _deviations(options, "process_noise", len(states)),
        _deviations(options, "sensor_noise", len(outputs)),
        checks.samples(checks.number(options.get("delay", 0), "delay", zero=True), dt),
        output is not None and _uses_input(output, examples),
    )
    return Plant(dynamics, output, params, signals, integrator)


@stored("Selection")
@dataclasses.dataclass(frozen=True)
class Selection:
    """The output that is some of the states."""

    indices: tuple[int, ...]

    def __call__(self, x: Array, u: Array, p: PyTree) -> Array:
        return jnp.stack([x[i] for i in self.indices])


def _deviations(options: Options, name: str, size: int) -> np.ndarray:
    given = options.get(name)
    values = np.asarray(checks.for_each(0 if given is None else given, size, name))
    if np.any(values < 0):
        raise InputError(f"`{name}` is a standard deviation and cannot be negative: {given!r}.")
    return values


def _uses_input(output: UserFunction, examples: tuple[Array, Array, PyTree]) -> bool:
    x, u, params = examples
    closed = jax.make_jaxpr(lambda x, u: output(x, u, params, dtype=x.dtype))(x, u)
    return bool(reaches(closed)[0, 1])


@precise
def _turn_with(
    output: UserFunction, angles: np.ndarray, examples: tuple[Array, Array, PyTree]
) -> np.ndarray:
    """The outputs that gain a whole turn when an angle does: they wrap too, named or not."""
    x, u, params = examples
    if not (angles.any() and is_eager()):
        return np.zeros(output.shape, bool)
    x = x + 0.3 + 2 * np.pi * np.eye(len(x))[angles]
    points = np.vstack([np.full(len(angles), 0.3), x])
    y = np.asarray(jit(jax.vmap(lambda x: output(x, u, params, dtype=x.dtype)), brief=True)(points))
    return np.isclose(np.abs(y[1:] - y[0]), 2 * np.pi, rtol=1e-6).any(0)
