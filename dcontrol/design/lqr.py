"""The linear-quadratic regulator, with optional integral action."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import equinox as eqx
import numpy as np
from jaxtyping import Bool, Float

from ..errors import InputError
from ..linear import matrices
from ..linear.dense import blocks, module, product
from ..linear.equations.riccati import riccati
from ..linear.systems.statespace import StateSpace, SystemLike, as_statespace
from ..model.trim import Equilibrium
from ..runtime import checks
from ..runtime.arrays import Array, ArrayLike, is_concrete
from ..runtime.precision import precise

if TYPE_CHECKING:
    from ..policies.linear import LinearPolicy


OutputChoice = int | str | Sequence[int | str] | None


class Regulator(eqx.Module):
    """`u = -K x`, with the cost-to-go `x'Px`.

    After the system's own states, x has the inputs that a delay holds, newest first, and then the
    integrals over time of the outputs in `integrated`.
    """

    K: Float[Array, "m n"]
    P: Float[Array, "n n"]
    ok: Bool[Array, ""]
    system: StateSpace
    integrated: tuple[int, ...] = eqx.field(static=True)

    @precise
    def policy(self, trim: Equilibrium, *, dt: float | None = None) -> "LinearPolicy":
        """The regulator at an equilibrium from `dc.trim`, for a plant whose output gives its state.

        A design in continuous time is sampled at `dt`, by default the plant's.
        """
        from ..policies.linear import placed

        system, xp = self.system, module(self.K)
        (size, m), count = system.B.shape, len(self.integrated)
        n, p = len(trim.x), len(trim.y)
        remembered = size - n
        if remembered < 0 or remembered % m:
            raise InputError(f"The design has {size} states, but the plant of `trim` has {n}.")
        measured = outputs = blocks([system.C, system.D])
        if len(measured) != p and np.array_equal(trim.x, trim.y):
            measured = np.eye(n, size + m)  # The design's outputs only say what to integrate.
        of_state = measured[:, :n]
        if is_concrete(measured) and (
            np.linalg.matrix_rank(of_state) < n or measured[:, size:].any()
        ):
            raise InputError("The plant's output does not give its state. Use dc.lqg instead.")
        if len(measured) != p:
            raise InputError(f"The design has {len(measured)} outputs, but the plant has {p}.")
        # x as a map of v = (the remembered inputs, the integrals, y, the applied input).
        order = remembered + count
        memory, integrals, y, applied = np.split(np.eye(order + p + m), [remembered, order, -m])
        x = xp.vstack([xp.linalg.pinv(of_state) @ (y - measured[:, n:size] @ memory), memory])
        u = -self.K @ xp.vstack([x, integrals])
        held = outputs[np.array(self.integrated, int)]
        # Any step will do for a `trim` with no signals, which `placed` refuses.
        step = system.dt or dt or (trim.signals.dt if trim.signals else 1.0)
        # Against windup (back-calculation), the integrals take up half of what the limits cut off.
        unwinding = -xp.linalg.pinv(self.K[:, size:]) @ (applied - u) / 2 if count else 0
        sums = integrals + step * held @ xp.vstack([x, applied]) + unwinding
        rows = xp.vstack([np.vstack([applied, memory])[:remembered], sums])
        law = StateSpace(rows[:, :order], rows[:, order:], u[:, :order], u[:, order:], dt=step)
        return placed(law, system, held if count else measured, measured, trim, dt)

    def __repr__(self) -> str:
        return f"Regulator(ok={self.ok}, K=\n{self.K})"


def stage_weights(
    system: StateSpace, Q: ArrayLike, R: ArrayLike, S: ArrayLike | None, on_outputs: bool | None
) -> Float[Array, "k k"]:
    """The stage cost as one symmetric matrix over (x, u)."""
    (n, m), p = system.B.shape, len(system.C)
    if on_outputs is None:
        on_outputs = p != n and checks.real(Q, "Q").shape in ((p, p), () if p == 1 else None)
    size = p if on_outputs else n
    Q, R = matrices.weight(Q, "Q", size), matrices.weight(R, "R", m)
    S = np.zeros((size, m)) if S is None else matrices.matrix(S, "S", size, m)
    Q, R, S, C, D = matrices.common_precision(Q, R, S, system.C, system.D)
    H = blocks([Q, S], [S.T, R])
    if not on_outputs:
        return H
    signals = blocks([C, D], [np.eye(m, n + m, n, dtype=H.dtype)])
    return product(signals.T, H, signals)


def with_delay_states(system: StateSpace, H: Array) -> tuple[StateSpace, Array]:
    """The system with its delay as states, and the weights with none on those."""
    whole, n = system.absorb_delay(), len(system.A)
    keep = np.delete(np.eye(sum(whole.B.shape), dtype=H.dtype), np.s_[n : len(whole.A)], axis=0)
    return whole, product(keep.T, H, keep)


@precise
def lqr(
    system: SystemLike,
    Q: ArrayLike,
    R: ArrayLike,
    S: ArrayLike | None = None,
    *,
    integral: ArrayLike | None = None,
    integrate: OutputChoice = None,
    on_outputs: bool | None = None,
) -> Regulator:
    """The state feedback that minimises the sum, or the integral, of `x'Qx + u'Ru + 2x'Su`.

    Args:
        integral: the weight on the outputs' integrals: a number, or a matrix. True is 1.
        integrate: which outputs to integrate, by name or index. By default all.
        on_outputs: Q and S weigh y in place of x. By default, where Q's size says so.
    """
    system = as_statespace(system, "system")
    system, H = with_delay_states(system, stage_weights(system, Q, R, S, on_outputs))
    n, xp = len(system.A), module(system.A, H)
    rows = () if integral is None or integral is False else _integrated(system, integrate)
    if integrate is not None and not rows:
        raise InputError("`integrate` needs a weight in `integral`.")
    A, B, Q, S, count = system.A, system.B, H[:n, :n], H[:n, n:], len(rows)
    if count and integral is not None:
        weight = checks.real(integral, "integral")
        weight = weight if weight.ndim else weight * np.eye(count)
        weight = matrices.weight(weight, "integral", count)
        step, chosen = system.dt or 1.0, np.array(rows)
        keeps = np.eye(count, dtype=A.dtype) * (system.dt is not None)
        A = blocks([xp.pad(A, ((0, 0), (0, count)))], [step * system.C[chosen], keeps])
        B, S = xp.vstack([B, step * system.D[chosen]]), xp.pad(S, ((0, count), (0, 0)))
        Q = xp.pad(Q, (0, count)) + module(weight).pad(weight, (n, 0))
    solution = riccati(A, B, Q, H[n:, n:], S, system.dt is not None)
    return Regulator(solution.K, solution.P, solution.ok, system, rows)


def _integrated(system: StateSpace, integrate: OutputChoice) -> tuple[int, ...]:
    p, m = system.D.shape
    chosen = range(p) if integrate is None else np.atleast_1d(np.asarray(integrate, object))
    names = system.outputs or ()
    rows = tuple(names.index(item) if item in names else item for item in chosen)
    if not set(rows) <= set(range(p)):
        raise InputError(f"`integrate` must hold indices below {p} or names among {names}.")
    if len(rows) > m:
        raise InputError(
            f"{m} input(s) cannot hold {len(rows)} outputs at their set points. "
            f"Choose at most {m} with `integrate`."
        )
    return rows
