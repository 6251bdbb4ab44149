"""Linear time-invariant systems."""

from typing import Any

import equinox as eqx
import numpy as np
from jax import Array
from jaxtyping import Float

from .. import checks
from . import matrices

Names = tuple[str, ...] | None


class StateSpace(eqx.Module):
    """`x' = A x + B u(t - delay)`, `y = C x + D u(t - delay)`.

    With `dt=None`, `x'` is dx/dt; otherwise it is the state `dt` seconds later.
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
        A = matrices.square(A, "A")
        B = matrices.matrix(B, "B", rows=len(A))
        C = matrices.matrix(C, "C", columns=len(A))
        D = checks.real(D, "D")
        shape = (C.shape[0], B.shape[1])
        D = matrices.matrix(D + np.zeros(shape) if D.ndim == 0 else D, "D", *shape)
        self.A, self.B, self.C, self.D = matrices.common_precision(A, B, C, D)
        self.dt = None if dt is None else checks.number(dt, "dt")
        self.delay = checks.number(delay, "delay", zero=True)
        self.states, self.inputs, self.outputs = states, inputs, outputs
