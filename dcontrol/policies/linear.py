"""A linear controller, placed at an equilibrium of a nonlinear plant."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy.linalg

from ..errors import InputError
from ..linear.systems.statespace import StateSpace
from ..model.policy import Goal, Interface, Policy, Scales
from ..model.signals import check_same_names
from ..model.trim import Equilibrium
from ..runtime import checks
from ..runtime.arrays import Array, ArrayLike, cast, is_concrete
from ..runtime.jit import jit
from ..runtime.registry import stored
from ..runtime.trees import changed
from .scaling import ScaledPolicy, Scaling


class LinearState(NamedTuple):
    partial: Array
    """The next state, but for the term in the input that will really have been applied."""
    u: Array


@stored("LinearPolicy", scaling="frame", leak=None)
class LinearPolicy(ScaledPolicy[LinearState]):
    """`u = C s + D y`, limited, and `s' = A s + B y + E u`, as deviations from the goal."""

    A: Array
    B: Array
    C: Array
    D: Array
    E: Array

    def init(self, y: ArrayLike) -> LinearState:
        dtype = self.scaling.measurement(y).dtype
        return LinearState(jnp.zeros(len(self.A), dtype), self.scaling.resting_input(dtype))

    def control_law(
        self, state: LinearState, y: Array, reference: Array | None, applied: Array | None
    ) -> tuple[LinearState, Array]:
        return _step(self, state, self.scaling.measurement(y), reference, applied)

    def last_input(self, state: LinearState) -> Array:
        return state.u

    def interface(self) -> Interface:
        """It was designed without a task, so it does not know how far its outputs move."""
        return super().interface()._replace(output_scale=None)

    def replace(self, *, dt: float) -> Policy:
        """The same law at another sample time, if it has no state."""
        if len(self.A):
            return super().replace(dt=dt)
        return changed(self, scaling=self.scaling.retimed(checks.number(dt, "dt")))

    def step_sizes(self, scales: Scales) -> "LinearPolicy":
        moving = {"A": self.A - np.eye(len(self.A)), "B": self.B, "C": self.C, "D": self.D}
        return changed(self, E=0 * self.E, **{name: np.abs(M) for name, M in moving.items()})

    def __repr__(self) -> str:
        return f"LinearPolicy(order={len(self.A)}, dt={self.dt:g}, outputs={self.scaling.outputs})"


@jit
def _step(
    policy: LinearPolicy,
    state: LinearState,
    y: Array,
    reference: Array | None,
    applied: Array | None,
) -> tuple[LinearState, Array]:
    scaling, (policy, state) = policy.scaling, cast((policy, state), y.dtype)
    seen = scaling.deviation_of(y, reference)
    last = scaling.scaled_input(state.u if applied is None else applied.astype(y.dtype).reshape(-1))
    now = state.partial + policy.E @ (last - seen.holding)
    u = policy.limited(scaling.wanted_input(seen.holding + policy.C @ now + policy.D @ seen.error))
    return LinearState(policy.A @ now + policy.B @ seen.error, u), u


def placed(
    law: StateSpace,
    system: StateSpace,
    held: Array,
    measured: Array,
    trim: Equilibrium,
    dt: float | None,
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
    scaling = Scaling.unscaled(signals, law.dt, goal, moves)
    return LinearPolicy(law.A, law.B[:, :p], law.C, law.D[:, :p], law.B[:, p:], scaling=scaling)
