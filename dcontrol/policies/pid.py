"""A PID controller with scalar or matrix gains."""

from dataclasses import dataclass
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from ..errors import InputError
from ..model import signals
from ..model.faults import FaultTolerant
from ..model.policy import Interface, Scales, State
from ..runtime import checks
from ..runtime.arrays import Array, ArrayLike, cast, is_concrete
from ..runtime.registry import stored
from ..runtime.trees import changed
from .integral import winds_up


@stored("Settings")
@dataclass(frozen=True, eq=False)
class PIDSettings(signals.Constants):
    """The numbers of a PID, or of a derivative branch, that are not gains."""

    low: np.ndarray
    high: np.ndarray
    angles: np.ndarray
    reference: np.ndarray
    bias: np.ndarray
    filter: float

    @staticmethod
    def of(
        shape: tuple[int, ...],
        limits: signals.Limits | None,
        angles: ArrayLike,
        reference: ArrayLike = 0,
        bias: ArrayLike = 0,
        filter: float = 0,
    ) -> "PIDSettings":
        """With scalar gains, `shape` is (): then a vector among the others tells the size."""
        given = (*(() if limits is None else limits), reference, bias)
        m, p = shape or (max(np.asarray(part).size for part in given),) * 2
        angles = np.asarray(angles)
        if angles.dtype != bool:
            if angles.size and not np.issubdtype(angles.dtype, np.integer):
                raise InputError(f"`angles` must be the indices of outputs, not {angles.tolist()}.")
            angles = np.isin(np.arange(max(p, angles.max(initial=0) + 1)), angles)
        return PIDSettings(
            *signals.limits(limits, m, "limits"),
            angles,
            np.asarray(checks.for_each(reference, p, "reference")),
            np.asarray(checks.for_each(bias, m, "bias")),
            checks.number(filter, "filter", zero=True),
        )

    def difference(self, y: Array, other: Array) -> Array:
        angles = np.pad(self.angles, (0, max(0, len(y) - len(self.angles))))
        return signals.wrap(y - other.astype(y.dtype), angles)


class Unscaled(FaultTolerant[State]):
    """A policy whose gains act on the plant's own units."""

    settings: eqx.AbstractVar[PIDSettings]

    @property
    def limits(self) -> tuple[np.ndarray, np.ndarray]:
        return self.settings.low.copy(), self.settings.high.copy()

    @property
    def angles(self) -> np.ndarray:
        return self.settings.angles

    def last_input(self, state: PyTree) -> Array:
        return signals.clip(state.u, *self.limits)


def gain_matrix(value: ArrayLike, name: str) -> Array:
    gain = checks.real(value, name)
    if gain.ndim > 2 or (gain.ndim == 1 and gain.size > 1):
        raise InputError(
            f"`{name}` must be a number or a matrix of shape (inputs, outputs), not of shape "
            f"{gain.shape}. Write [[a, b]] for one input, or use np.diag for separate loops."
        )
    return gain.reshape(()) if gain.ndim == 1 else gain


def times(gain: Array, signal: Array) -> Array:
    return gain @ signal if gain.ndim else gain * signal


def as_signal(value: ArrayLike) -> Array:
    array = jnp.atleast_1d(jnp.asarray(value))
    return array.astype(jnp.result_type(array, 1.0))


class PIDState(NamedTuple):
    integral: Array
    """In units of the input."""
    y: Array
    rate: Array
    u: Array


@stored("PID")
class PID(Unscaled[PIDState]):
    """`u = bias + kp e + ki sum(e dt) - kd (y_k - y_{k-1}) / dt`, limited, for `e = reference - y`.

    The sum includes the present error. It pauses where it would push an input further into a
    limit, or further from an `applied` input that overrides it.

    Args:
        kp, ki, kd: numbers, or matrices of shape (inputs, outputs).
        limits: `(low, high)` of the input.
        reference: the wanted output, where `step` is given none.
        filter: the time constant in seconds of a low-pass filter on the derivative.
        angles: the indices of the outputs that wrap.
    """

    kp: Array
    ki: Array
    kd: Array
    dt: float = eqx.field(static=True)
    settings: PIDSettings = eqx.field(static=True)

    def __init__(
        self,
        kp: ArrayLike,
        ki: ArrayLike = 0.0,
        kd: ArrayLike = 0.0,
        *,
        dt: float,
        limits: signals.Limits | None = None,
        reference: ArrayLike = 0.0,
        bias: ArrayLike = 0.0,
        filter: float = 0.0,
        angles: ArrayLike = (),
    ) -> None:
        gains = {name: gain_matrix(k, name) for name, k in (("kp", kp), ("ki", ki), ("kd", kd))}
        shape = max((gain.shape for gain in gains.values()), key=len)
        for name, gain in gains.items():
            if gain.shape == shape:
                continue
            if gain.ndim or (shape[0] != shape[1] and is_concrete(gain) and gain != 0):
                raise InputError(f"`{name}` must have the other gains' shape {shape}, or be 0.")
            gains[name] = gain * np.eye(shape[0], shape[1])
        self.kp, self.ki, self.kd = gains.values()
        self.dt = checks.number(dt, "dt")
        self.settings = PIDSettings.of(shape, limits, angles, reference, bias, filter)

    @property
    def derivative_gain(self) -> Array:
        return self.kd

    def interface(self) -> Interface:
        followed = True
        if is_concrete((self.kp, self.ki)):
            gains = np.abs(self.kp) + np.abs(self.ki)
            followed = gains.any(0) if gains.ndim else gains
        set_point = np.where(followed, self.settings.reference, np.nan)
        return super().interface()._replace(set_point=set_point)

    def init(self, y: ArrayLike) -> PIDState:
        y = as_signal(y)
        zero = jnp.zeros(len(self.kp) if self.kp.ndim else len(y), y.dtype)
        return PIDState(zero, y, jnp.zeros_like(y), zero + self.settings.bias.astype(y.dtype))

    def control_law(
        self, state: PIDState, y: Array, reference: Array | None, applied: Array | None
    ) -> tuple[PIDState, Array]:
        y, settings = as_signal(y), self.settings
        kp, ki, kd = cast((self.kp, self.ki, self.kd), y.dtype)
        error = -settings.difference(
            y, settings.reference if reference is None else as_signal(reference)
        )
        rate = settings.difference(y, state.y) / (self.dt + settings.filter)
        if settings.filter:
            rate += settings.filter / (self.dt + settings.filter) * state.rate
        held = settings.bias.astype(y.dtype) + times(kp, error) + state.integral - times(kd, rate)
        push = times(ki, error) * self.dt
        u = signals.clip(held + push, *self.limits)
        # Just so much of the push as brings the input to its limit.
        cut = signals.excess(held + push, *self.limits)
        push = jnp.where(
            winds_up(push, cut), jnp.where(jnp.abs(cut) < jnp.abs(push), push - cut, 0), push
        )
        if applied is not None:
            # A small difference, such as a derivative branch makes, is no override.
            lost, span = (
                state.u - as_signal(applied),
                (settings.high - settings.low).astype(y.dtype),
            )
            push = jnp.where(winds_up(push, lost) & (jnp.abs(lost) > 0.05 * span), 0, push)
        return PIDState(state.integral + push, y, rate, u), u

    def replace(self, *, dt: float) -> "PID":
        """The same gains, for another sample time."""
        return changed(self, dt=checks.number(dt, "dt"))

    def step_sizes(self, scales: Scales) -> "PID":
        """Each gain moves in proportion to itself, so one that is zero stays zero."""
        return changed(self, **{k: 2 * np.abs(getattr(self, k)) for k in ("kp", "ki", "kd")})

    def __repr__(self) -> str:
        return f"PID(kp={self.kp}, ki={self.ki}, kd={self.kd}, dt={self.dt:g})"
