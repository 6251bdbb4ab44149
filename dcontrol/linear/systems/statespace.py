"""Linear time-invariant systems in either time domain."""

import math
from typing import Any, cast

import equinox as eqx
import numpy as np
from jaxtyping import Complex, Float

from ...errors import InputError
from ...runtime import checks
from ...runtime.arrays import Array, ArrayLike, is_concrete
from ...runtime.precision import full_precision, precise
from .. import matrices
from ..dense import blocks, hold_integral, module
from ..response import norms
from ..response.frequency import transfer
from . import connections, foreign
from .companion import companion
from .connections import Realization
from .delays import all_pass, shift_register
from .foreign import ForeignSystem, Names


class LinearSystem(eqx.Module):
    """The connections, which proper and improper systems share."""

    __array_ufunc__ = None  # So that `matrix * system` comes to __rmul__.

    def series(self, other: "Partner") -> "StateSpace":
        """This system, followed by `other`."""
        return _fitting(self, other, _shape(self)[0]) * self

    @full_precision()
    def __mul__(self, other: "Partner") -> "StateSpace":
        inputs = _shape(self)[1]
        first = _fitting(self, other, inputs)
        if (outputs := _shape(first)[0]) != inputs:
            raise InputError(
                f"A system with {outputs} outputs cannot feed one with {inputs} inputs."
            )
        dt, delay = _common_dt(self, first), _base(self).delay + _base(first).delay
        return _system(connections.series(_form(self), _form(first)), dt, delay)

    def __rmul__(self, other: "Partner") -> "StateSpace":
        return self.series(other)

    def __neg__(self) -> "StateSpace":
        return -1 * self

    def __add__(self, other: "Partner") -> "StateSpace":
        second = _fitting(self, other, _shape(self)[1])
        if _shape(second) != _shape(self):
            raise InputError(
                f"Systems of shapes {_shape(self)} and {_shape(second)} cannot be added."
            )
        dt, delay = _common_dt(self, second), _base(self).delay
        if _base(second).delay == delay:
            return _system(connections.parallel(_form(self), _form(second)), dt, delay)
        return _system(connections.parallel(_undelayed(self), _undelayed(second)), dt)

    __radd__ = __add__

    def __sub__(self, other: "Partner") -> "StateSpace":
        return self + -_fitting(self, other, _shape(self)[1])

    def __rsub__(self, other: "Partner") -> "StateSpace":
        return -self + other


SystemLike = LinearSystem | ForeignSystem
Partner = SystemLike | ArrayLike
"""What a system can be connected to. A number or matrix is a static gain."""


class StateSpace(LinearSystem):
    """`x' = A x + B u(t - delay)`, `y = C x + D u(t - delay)`.

    With `dt=None`, `x'` is dx/dt; otherwise it is the state `dt` seconds later. `a * b` is the
    series connection in which `b` acts first, and `a + b` the parallel one. A static gain
    with no `dt` and no delay belongs to either time domain.
    """

    A: Float[Array, "n n"]
    B: Float[Array, "n m"]
    C: Float[Array, "p n"]
    D: Float[Array, "p m"]
    dt: float | None = eqx.field(static=True)
    delay: float = eqx.field(static=True)
    states: Names = eqx.field(static=True)
    inputs: Names = eqx.field(static=True)
    outputs: Names = eqx.field(static=True)

    def __init__(
        self,
        A: ArrayLike,
        B: ArrayLike,
        C: ArrayLike,
        D: ArrayLike = 0,
        *,
        dt: float | None = None,
        delay: float = 0,
        states: Names = None,
        inputs: Names = None,
        outputs: Names = None,
    ) -> None:
        A = matrices.square(A, "A", empty=True)
        B = matrices.matrix(B, "B", rows=len(A))
        C = matrices.matrix(C, "C", columns=len(A))
        d, shape = checks.real(D, "D"), (C.shape[0], B.shape[1])
        D = matrices.matrix(d if d.ndim else d + np.zeros(shape, d.dtype), "D", *shape)
        self.A, self.B, self.C, self.D = matrices.common_precision(A, B, C, D)
        self.dt = None if dt is None else checks.number(dt, "dt")
        self.delay = checks.number(delay, "delay", zero=True)
        if self.dt is not None:
            checks.samples(self.delay, self.dt)
        self.states, self.inputs, self.outputs = states, inputs, outputs

    @property
    def poles(self) -> Complex[Array, " n"]:
        return module(self.A).linalg.eigvals(self.A) + 0j

    def frequency_response(self, frequencies: ArrayLike) -> Complex[Array, "*k p m"]:
        """The complex gain at each frequency in rad/s, the delay included."""
        w = checks.real(frequencies, "frequencies")
        try:
            values = transfer(self.A, self.B, self.C, w, self.dt) + self.D[(None,) * w.ndim]
        except np.linalg.LinAlgError:
            raise InputError("`frequencies` includes a pole, where the gain is infinite.") from None
        return values * module(w).exp(-1j * w[..., None, None] * self.delay)

    def h2_norm(self) -> Float[Array, ""]:
        """The root mean square of the output for white input of unit intensity; inf if unstable."""
        return norms.h2(self.A, self.B, self.C, self.D, self.dt)

    def hinf_norm(self) -> Float[Array, ""]:
        """The largest gain over frequency; inf if unstable."""
        return norms.hinf(self.A, self.B, self.C, self.D, self.dt)

    @precise
    def sample(self, dt: float) -> "StateSpace":
        """The system behind a zero-order hold. Part of a sample of delay adds a state."""
        if self.dt is not None:
            raise InputError("`sample` needs a continuous-time system; this one has a `dt`.")
        dt, xp = checks.number(dt, "dt"), module(self.A)
        whole = math.floor(self.delay / dt + 1e-9)
        late, (n, m) = self.delay - whole * dt, self.B.shape
        integral = hold_integral(self.A, dt)
        A, B = np.eye(n, dtype=self.A.dtype) + self.A @ integral, integral @ self.B
        names = {"inputs": self.inputs, "outputs": self.outputs}
        if late < 1e-9 * dt:
            names["states"] = self.states
            return StateSpace(A, B, self.C, self.D, dt=dt, delay=whole * dt, **names)
        fresh = hold_integral(self.A, dt - late) @ self.B
        A = blocks([A, B - fresh], [xp.zeros((m, n + m), A.dtype)])
        B, C = xp.vstack([fresh, xp.eye(m, dtype=A.dtype)]), xp.hstack([self.C, self.D])
        return StateSpace(A, B, C, 0, dt=dt, delay=whole * dt, **names)

    @full_precision()
    def absorb_delay(self, *, sections: int | None = None) -> "StateSpace":
        """The system with its delay as states, which come after its own.

        In continuous time that takes `sections` all-pass filters of order 8, which together match
        the delay to 1e-8 rad each for frequencies up to `4 * sections / delay`.
        """
        if not self.delay:
            return self
        A, B, C, D, _ = _undelayed(self, sections)
        return StateSpace(A, B, C, D, dt=self.dt, inputs=self.inputs, outputs=self.outputs)

    @full_precision()
    def feedback(self, other: Partner = 1, sign: int = -1) -> "StateSpace":
        """The closed loop `y = self(u + sign * other(y))`."""
        if sign not in (1, -1):
            raise InputError(f"`sign` must be 1 or -1, not {sign!r}.")
        (p, m), forward = self.D.shape, self.absorb_delay()
        partner = _fitting(self, other, p)
        back, dt = sign * _system(_undelayed(partner), partner.dt), _common_dt(self, partner)
        if _shape(back) != (m, p):
            raise InputError(f"`other` must have {p} inputs and {m} outputs to close this loop.")
        A, B, C, D = parts(as_statespace(back * forward, "other * self"))
        xp = module(A, D)
        around = np.eye(m, dtype=D.dtype) - D
        if xp is np and np.linalg.matrix_rank(around) < m:
            raise InputError("The loop has no solution: its feedthrough around the loop is 1.")
        through = xp.linalg.inv(around)
        out = xp.pad(forward.C, ((0, 0), (len(A) - len(forward.A), 0))) + forward.D @ through @ C
        return StateSpace(A + B @ through @ C, B @ through, out, forward.D @ through, dt=dt)

    def __repr__(self) -> str:
        blocks = "".join(f"\n{name} =\n{M}" for name, M in zip("ABCD", parts(self), strict=True))
        return f"StateSpace(dt={self.dt}, delay={self.delay:g}){blocks}"


class Improper(LinearSystem):
    """`base + improper[0] s + improper[1] s^2 + ...`, such as an ideal PID. If sampled, s is z.

    It has the `dt` and the delay of `base`. Connections give a `StateSpace` once they are proper.
    """

    base: StateSpace
    improper: tuple[Float[Array, "p m"], ...]

    def proper(self, name: str = "This system") -> StateSpace:
        """Raises. With traced coefficients, it gives NaN instead if any of `improper` is not 0."""
        if is_concrete(self.improper):
            remedy = "add a fast pole" if self.base.dt is None else "delay it"
            raise InputError(
                f"{name} is improper: a numerator's degree is above its denominator's by "
                f"{len(self.improper)}. Put it in series with the plant first, or {remedy}."
            )
        xp = module(*self.improper)
        spoilt = xp.where(xp.stack(self.improper).any(), xp.nan, 0)
        A, B, C, D = (M + spoilt.astype(M.dtype) for M in parts(self.base))
        return StateSpace(A, B, C, D, dt=self.base.dt, delay=self.base.delay)

    def frequency_response(self, frequencies: ArrayLike) -> Complex[Array, "*k p m"]:
        """The complex gain at each frequency in rad/s, the delay included."""
        w, dt = checks.real(frequencies, "frequencies"), self.base.dt
        xp, s, batch = module(w, *self.improper), 1j * w[..., None, None], (None,) * w.ndim
        point = s if dt is None else xp.exp(s * dt)
        lead = sum(P[batch] * point ** (k + 1) for k, P in enumerate(self.improper))
        return self.base.frequency_response(w) + lead * xp.exp(-s * self.base.delay)

    def __getattr__(self, name: str) -> Any:
        if name in ("dt", "delay", "poles", "states", "inputs", "outputs"):
            return getattr(self.base, name)
        if name in (*"ABCD", "sample", "feedback", "absorb_delay", "h2_norm", "hinf_norm"):
            return getattr(self.proper(), name)
        raise AttributeError(name)

    def __repr__(self) -> str:
        variable = "s" if self.base.dt is None else "z"
        terms = "".join(f"{variable}^{k + 1} *\n{P} +\n" for k, P in enumerate(self.improper))
        return f"Improper:\n{terms}{self.base!r}"


def _base(system: LinearSystem) -> StateSpace:
    return system.base if isinstance(system, Improper) else cast(StateSpace, system)


def _shape(system: LinearSystem) -> tuple[int, ...]:
    return _base(system).D.shape


def _form(system: LinearSystem) -> Realization:
    """The system's matrices, without its delay."""
    return Realization(*parts(_base(system)), getattr(system, "improper", ()))


def _undelayed(system: LinearSystem, sections: int | None = None) -> Realization:
    """The system's matrices, with its delay as states."""
    base, inputs = _base(system), _shape(system)[1]
    if not base.delay:
        return _form(system)
    if base.dt is not None:
        line = shift_register(checks.samples(base.delay, base.dt), inputs)
    elif sections is None:
        raise InputError("A delay in continuous time has no finite model. Use `sample(dt)` first.")
    else:
        line = all_pass(base.delay, sections, inputs)
    return connections.series(_form(system), line)


def _fitting(system: LinearSystem, other: Partner, size: int) -> StateSpace:
    """`other` as a partner for `system`. A number is that times the identity."""
    if isinstance(other, LinearSystem):
        return cast(StateSpace, other)
    if foreign.is_system(other):
        form, dt, _ = foreign.read(other, "other", unspecified=_base(system).dt)
        return _system(form, dt)
    gain = checks.real(cast(ArrayLike, other), "other")
    gain = matrices.matrix(gain if gain.ndim else gain * np.eye(size, dtype=gain.dtype), "other")
    p, m = gain.shape
    return StateSpace(np.zeros((0, 0)), np.zeros((0, m)), np.zeros((p, 0)), gain)


def is_timeless(system: LinearSystem) -> bool:
    """Whether it is a static gain that belongs to either time domain."""
    return isinstance(system, StateSpace) and not (len(system.A) or system.dt or system.delay)


def _common_dt(one: LinearSystem, other: LinearSystem) -> float | None:
    first, second = _base(one).dt, _base(other).dt
    if is_timeless(one) or is_timeless(other):
        return first or second
    if not math.isclose(first or 0, second or 0):
        raise InputError(
            f"Systems with dt = {first} and dt = {second} cannot be connected. "
            "Use `sample(dt)` on the continuous one."
        )
    return first


def parts(system: StateSpace) -> tuple[Array, Array, Array, Array]:
    return system.A, system.B, system.C, system.D


def tf(num: ArrayLike, den: ArrayLike, *, dt: float | None = None, delay: float = 0) -> StateSpace:
    """The system `num / den`, with coefficients from the highest power of s, or of z, down.

    Common factors are kept. If `num` has the higher degree, the result is an `Improper` system,
    which can be connected to others until the whole is proper.
    """
    above, below = checks.real(num, "num").ravel(), checks.real(den, "den").ravel()
    return _system(companion(above, below, dt is not None), dt, delay)


def _system(form: Realization, dt: float | None, delay: float = 0, **names: Names) -> StateSpace:
    """A `StateSpace`, or an `Improper` that stands in for one until its matrices are needed."""
    A, B, C, D, improper = form
    while improper and is_concrete(improper) and not improper[-1].any():
        improper = improper[:-1]
    proper = StateSpace(A, B, C, D, dt=dt, delay=delay, **names)
    if not improper:
        return proper
    if dt is not None and (spare := checks.samples(delay, dt) - len(improper)) >= 0:
        line = shift_register(len(improper), D.shape[1])  # The delay makes up for the lead.
        return _system(connections.series(form._replace(improper=improper), line), dt, spare * dt)
    return cast(StateSpace, Improper(proper, improper))


def as_system(system: object, name: str) -> StateSpace:
    """`system` itself, or a python-control system as one of ours. It may be `Improper`."""
    if isinstance(system, LinearSystem):
        return cast(StateSpace, system)
    form, dt, names = foreign.read(system, name)
    return _system(form, dt, 0, **names)


def as_statespace(system: object, name: str) -> StateSpace:
    """`as_system`, for a caller that needs it to be proper."""
    found = as_system(system, name)
    return found.proper(f"`{name}`") if isinstance(found, Improper) else found
