"""Linear time-invariant systems in either time domain."""

import math
from fractions import Fraction
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Complex, Float

from .. import checks
from ..eager import Array, is_concrete, precise
from ..errors import InputError
from . import matrices, norms
from .dense import hold_integral, module

Names = tuple[str, ...] | None


class StateSpace(eqx.Module):
    """`x' = A x + B u(t - delay)`, `y = C x + D u(t - delay)`.

    With `dt=None`, `x'` is dx/dt; otherwise it is the state `dt` seconds later. `a * b` is the
    series connection in which `b` acts first, and `a + b` the parallel one.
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

    __array_ufunc__ = None  # So that `matrix * system` comes to __rmul__.

    def __init__(
        self,
        A: Any,
        B: Any,
        C: Any,
        D: Any = 0,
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
        D = checks.real(D, "D")
        shape = (C.shape[0], B.shape[1])
        D = matrices.matrix(module(D).broadcast_to(D, shape) if D.ndim == 0 else D, "D", *shape)
        self.A, self.B, self.C, self.D = matrices.common_precision(A, B, C, D)
        self.dt = None if dt is None else checks.number(dt, "dt")
        self.delay = checks.number(delay, "delay", zero=True)
        if self.dt is not None:
            checks.samples(self.delay, self.dt)
        self.states, self.inputs, self.outputs = states, inputs, outputs

    @property
    def poles(self) -> Complex[Array, " n"]:
        return (
            module(self.A).linalg.eigvals(self.A).astype(np.result_type(self.A.dtype, np.complex64))
        )

    def frequency_response(self, frequencies: Any) -> Complex[Array, "*k p m"]:
        """The complex gain at each frequency in rad/s, the delay included."""
        w = checks.real(frequencies, "frequencies")
        xp = module(self.A, w)
        s = 1j * w[..., None, None]
        batch = (None,) * w.ndim
        eye = np.eye(len(self.A), dtype=self.A.dtype)
        if self.dt is None:
            shifted = s * eye[batch] - self.A[batch]
        else:
            shifted = xp.expm1(s * self.dt) * eye[batch] - (self.A - eye)[batch]
        into = xp.broadcast_to(self.B, (*w.shape, *self.B.shape)).astype(shifted.dtype)
        try:
            inner = xp.linalg.solve(shifted, into)
        except np.linalg.LinAlgError:
            raise InputError("`frequencies` includes a pole, where the gain is infinite.") from None
        return (self.C[batch] @ inner + self.D[batch]) * xp.exp(-s * self.delay)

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
        if late < 1e-9 * dt:
            names = {"states": self.states, "inputs": self.inputs, "outputs": self.outputs}
            return StateSpace(A, B, self.C, self.D, dt=dt, delay=whole * dt, **names)
        fresh = hold_integral(self.A, dt - late) @ self.B
        A = xp.vstack([xp.hstack([A, B - fresh]), xp.zeros((m, n + m), A.dtype)])
        B, C = xp.vstack([fresh, xp.eye(m, dtype=A.dtype)]), xp.hstack([self.C, self.D])
        return StateSpace(
            A, B, C, dt=dt, delay=whole * dt, inputs=self.inputs, outputs=self.outputs
        )

    def absorb_delay(self, *, sections: int | None = None) -> "StateSpace":
        """The system with its delay as states, which come after its own.

        In continuous time that takes `sections` all-pass filters of order 8, which together match
        the delay to 1e-8 rad each for frequencies up to `4 * sections / delay`.
        """
        if not self.delay:
            return self
        if self.dt is not None:
            count = checks.samples(self.delay, self.dt)
            line = StateSpace(np.eye(count, k=-1), np.eye(count, 1), np.eye(count)[-1], dt=self.dt)
        elif sections is None:
            raise InputError(
                "A delay in continuous time has no finite model. Use `sample(dt)` first."
            )
        else:
            line = math.prod([_all_pass(self.delay / sections)] * sections)
        eye = np.eye(self.B.shape[1])
        line = StateSpace(*(np.kron(M, eye) for M in _parts(line)), dt=self.dt)
        return StateSpace(*_parts(self), dt=self.dt) * line

    def series(self, other: Any) -> "StateSpace":
        """This system, followed by `other`."""
        return self._fitting(other, self.C.shape[0]) * self

    def feedback(self, other: Any = 1, sign: int = -1) -> "StateSpace":
        """The closed loop `y = self(u + sign * other(y))`."""
        if sign not in (1, -1):
            raise InputError(f"`sign` must be 1 or -1, not {sign!r}.")
        (p, m), forward = self.D.shape, self.absorb_delay()
        back = sign * self._fitting(other, p).absorb_delay()
        if back.D.shape != (m, p):
            raise InputError(f"`other` must have {p} inputs and {m} outputs to close this loop.")
        A, B, C, D = _parts(back * forward)
        xp = module(A, D)
        around = np.eye(m, dtype=D.dtype) - D
        if xp is np and np.linalg.matrix_rank(around) < m:
            raise InputError("The loop has no solution: its feedthrough around the loop is 1.")
        through = xp.linalg.inv(around)
        out = xp.pad(forward.C, ((0, 0), (len(back.A), 0))) + forward.D @ through @ C
        return StateSpace(A + B @ through @ C, B @ through, out, forward.D @ through, dt=self.dt)

    def _fitting(self, other: Any, size: int) -> "StateSpace":
        """`other` as a system in this time domain. A number is that times the identity."""
        if not (isinstance(other, StateSpace) or hasattr(other, "isctime")):
            gain = checks.real(other, "other")
            gain = (
                gain * np.eye(size, dtype=gain.dtype)
                if gain.ndim == 0
                else matrices.matrix(gain, "other")
            )
            p, m = gain.shape
            return StateSpace(
                np.zeros((0, 0)), np.zeros((0, m)), np.zeros((p, 0)), gain, dt=self.dt
            )
        other = as_statespace(other, "other")
        if (self.dt is None) != (other.dt is None) or not math.isclose(self.dt or 0, other.dt or 0):
            raise InputError(
                f"Systems with dt = {self.dt} and dt = {other.dt} cannot be connected. "
                "Use `sample(dt)` on the continuous one."
            )
        return other

    def __mul__(self, other: Any) -> "StateSpace":
        other = self._fitting(other, self.B.shape[1])
        if other.C.shape[0] != self.B.shape[1]:
            raise InputError(
                f"A system with {len(other.C)} outputs cannot feed one with {len(self.B.T)} inputs."
            )
        A, B, C, D, a, b, c, d = matrices.common_precision(*_parts(self), *_parts(other))
        xp = module(A)
        whole = xp.vstack([xp.hstack([A, B @ c]), xp.pad(a, ((0, 0), (len(A), 0)))])
        into, out = xp.vstack([B @ d, b]), xp.hstack([C, D @ c])
        return StateSpace(whole, into, out, D @ d, dt=self.dt, delay=self.delay + other.delay)

    def __rmul__(self, other: Any) -> "StateSpace":
        return self.series(other)

    def __neg__(self) -> "StateSpace":
        return -1 * self

    def __add__(self, other: Any) -> "StateSpace":
        first, other = self, self._fitting(other, self.B.shape[1])
        if other.D.shape != self.D.shape:
            raise InputError(
                f"Systems of shapes {self.D.shape} and {other.D.shape} cannot be added."
            )
        if other.delay != self.delay:
            first, other = self.absorb_delay(), other.absorb_delay()
        A, B, C, D, a, b, c, d = matrices.common_precision(*_parts(first), *_parts(other))
        xp = module(A)
        whole = xp.vstack([xp.pad(A, ((0, 0), (0, len(a)))), xp.pad(a, ((0, 0), (len(A), 0)))])
        into, out = xp.vstack([B, b]), xp.hstack([C, c])
        return StateSpace(whole, into, out, D + d, dt=self.dt, delay=first.delay)

    __radd__ = __add__

    def __sub__(self, other: Any) -> "StateSpace":
        return self + -self._fitting(other, self.B.shape[1])

    def __rsub__(self, other: Any) -> "StateSpace":
        return -self + other

    def __repr__(self) -> str:
        blocks = "".join(f"\n{name} =\n{M}" for name, M in zip("ABCD", _parts(self), strict=True))
        return f"StateSpace(dt={self.dt}, delay={self.delay:g}){blocks}"


def _parts(system: Any) -> tuple[Any, Any, Any, Any]:
    return system.A, system.B, system.C, system.D


def _all_pass(delay: float) -> StateSpace:
    """The Pade approximant of order 8, as a lossless ladder, which is well conditioned."""
    odd = 2.0 * np.arange(8) + 1
    coupling = 1 / np.sqrt(odd[1:] * odd[:-1])
    # The continued fraction of tanh(s * delay / 2) gives the system in the variable 1/s.
    A = (np.diag(coupling, 1) - np.diag(coupling, -1) - np.diag(np.eye(8)[0])) * delay / 2
    inverse, b = np.linalg.inv(A), np.eye(8)[0] * math.sqrt(delay)
    return StateSpace(inverse, inverse @ b, b @ inverse, 1 + b @ inverse @ b)


def tf(num: Any, den: Any, *, dt: float | None = None, delay: float = 0) -> StateSpace:
    """The system `num / den`, with coefficients from the highest power of s, or of z, down."""
    num, den = (checks.real(c, name).reshape(-1) for c, name in ((num, "num"), (den, "den")))
    if known := is_concrete((num, den)):
        num, den = np.trim_zeros(np.asarray(num), "f"), np.trim_zeros(np.asarray(den), "f")
    if not len(den):
        raise InputError("`den` must have a coefficient that is not zero.")
    if len(num) > len(den):
        raise InputError(
            "`num` has a higher degree than `den`, so the system is improper. Add a fast pole."
        )
    xp, n = module(num, den), len(den) - 1
    num = xp.pad(num, (n + 1 - len(num), 0))
    # Fast sampling puts poles near z = 1, where powers of z - 1 keep digits that those of z lose.
    about_one = known and dt is not None and n > 0 and -den[1] / den[0] > n / 2
    if about_one:
        num, den = _about_one(num), _about_one(den)
    num, den = num / den[0], den / den[0]
    A = np.eye(n, k=-1) + np.eye(n) * about_one - np.eye(n, 1) * den[None, 1:]
    C = (num[1:] - num[0] * den[1:])[None]
    return StateSpace(A.astype(C.dtype), np.eye(n, 1), C, num[0], dt=dt, delay=delay)


def _about_one(coefficients: np.ndarray) -> np.ndarray:
    """The same polynomial in powers of z - 1, computed exactly."""
    exact, n = [Fraction(float(c)) for c in coefficients], len(coefficients) - 1
    shifted = [sum(c * math.comb(n - i, k) for i, c in enumerate(exact)) for k in range(n, -1, -1)]
    return np.array(shifted, float)


def as_statespace(system: Any, name: str) -> StateSpace:
    """`system` itself, or a python-control system as a `StateSpace`."""
    if isinstance(system, StateSpace):
        return system
    if not hasattr(system, "isctime"):
        raise InputError(
            f"`{name}` must be a dc.StateSpace, a dc.tf or a python-control system, "
            f"not a {type(system).__name__}."
        )
    if system.dt is True:
        raise InputError(f"`{name}` is sampled but has no sample time. Give it a `dt` in seconds.")
    dt = system.dt or None
    if hasattr(system, "den") and system.issiso():
        return tf(system.num[0][0], system.den[0][0], dt=dt)
    if not hasattr(system, "A"):
        if not hasattr(system, "to_ss"):
            raise InputError(f"`{name}` must be linear, with a state-space form.")
        system = system.to_ss()
    names: Any = {
        k: tuple(getattr(system, f"{k[:-1]}_labels")) for k in ("states", "inputs", "outputs")
    }
    return StateSpace(*_parts(system), dt=dt, **names)
