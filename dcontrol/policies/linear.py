"""A linear controller, placed at an equilibrium of a nonlinear plant."""

from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import scipy.linalg

from .. import checks
from ..eager import Array, cast, is_concrete, jit
from ..errors import InputError
from ..io.archive import stored
from ..linear.statespace import StateSpace
from ..model.policy import Goal, Scales, changed
from ..model.signals import check_same_names
from ..model.trim import Equilibrium
from .frame import Frame, Framed


class LinearState(NamedTuple):
    partial: Array
    """The next state, but for the term in the input that will really have been applied."""
    u: Array


@stored
class LinearPolicy(Framed):
    """`u = C s + D y`, limited, and `s' = A s + B y + E u`, as deviations from the goal."""

    A: Array
    B: Array
    C: Array
    D: Array
    E: Array
    frame: Frame = eqx.field(static=True)

    def init(self, y: Any) -> LinearState:
        dtype = self.frame.measurement(y).dtype
        return LinearState(jnp.zeros(len(self.A), dtype), self.frame.resting_input(dtype))

    def control_law(
        self, state: LinearState, y: Array, reference: Array | None, applied: Array | None
    ) -> tuple[LinearState, Array]:
        return _step(self, state, self.frame.measurement(y), reference, applied)

    def last_input(self, state: LinearState) -> Array:
        return state.u

    def replace(self, *, dt: float) -> Any:
        """The same law at another sample time, if it has no state."""
        if len(self.A):
            return super().replace(dt=dt)
        return changed(self, frame=self.frame.retimed(checks.number(dt, "dt")))

    def step_sizes(self, scales: Scales) -> "LinearPolicy":
        moving = {"A": self.A - np.eye(len(self.A)), "B": self.B, "C": self.C, "D": self.D}
        return changed(self, E=0 * self.E, **{name: np.abs(M) for name, M in moving.items()})

    def __repr__(self) -> str:
        return f"LinearPolicy(order={len(self.A)}, dt={self.dt:g}, outputs={self.frame.outputs})"


@jit
def _step(
    policy: LinearPolicy, state: LinearState, y: Array, reference: Any, applied: Any
) -> tuple[LinearState, Array]:
    frame, (policy, state) = policy.frame, cast((policy, state), y.dtype)
    seen = frame.see(y, reference)
    last = frame.deviation(state.u if applied is None else applied.astype(y.dtype).reshape(-1))
    now = state.partial + policy.E @ (last - seen.holding)
    u = frame.limit(frame.wanted_input(seen.holding + policy.C @ now + policy.D @ seen.error))
    return LinearState(policy.A @ now + policy.B @ seen.error, u), u


def placed(
    law: StateSpace, system: StateSpace, held: Any, measured: Any, trim: Any, dt: float | None
) -> LinearPolicy:
    """The policy for `law`, which maps (y, the applied u) to u.

    `system` is the design model, in which `measured` gives the plant's output from (x, u), and
    `held` the signals that follow a reference.
    """
    if not (isinstance(trim, Equilibrium) and trim.signals is not None and is_concrete(trim)):
        raise InputError(
            "`trim` must be the result of dc.trim or a task's goal, and not be traced."
        )
    signals, (m, both) = trim.signals, law.D.shape
    p = both - m
    if (m, p) != (len(signals.inputs), len(signals.outputs)):
        raise InputError(
            f"The design has {m} inputs and {p} outputs, but the plant of `trim` has "
            f"{len(signals.inputs)} and {len(signals.outputs)}."
        )
    for kind in ("inputs", "outputs"):
        if kind == "inputs" or len(measured) == len(system.C):
            check_same_names(
                getattr(system, kind), getattr(signals, kind), kind, "The design has", "`trim`"
            )
    if law.dt is None:
        law = law.sample(signals.dt if dt is None else dt)
    elif dt is not None and not np.isclose(dt, law.dt):
        raise InputError(f"The design is for dt = {law.dt:g} s. Design again for another `dt`.")
    moves = np.full((m + p, p), np.nan)  # A traced design cannot follow a reference.
    if is_concrete((system, held, measured)):
        n = len(system.A)
        still = np.hstack([system.A - np.eye(n) * (system.dt is not None), system.B])
        along = scipy.linalg.null_space(
            still / np.maximum(np.abs(still).max(1, keepdims=True), 1e-300)
        )
        follow = np.linalg.pinv(held @ along) @ held @ np.linalg.pinv(measured)
        moves = np.vstack([along[n:], measured @ along]) @ follow
    assert law.dt is not None
    goal = Goal(*(np.asarray(a, float) for a in (trim.x, trim.u, trim.y)), states=signals.states)
    frame = Frame.unscaled(signals, law.dt, goal, moves)
    return LinearPolicy(law.A, law.B[:, :p], law.C, law.D[:, :p], law.B[:, p:], frame)
