"""A derivative branch beside any policy."""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from ..errors import InputError
from ..model.faults import FaultTolerant, control_law
from ..model.policy import Policy, Scales
from ..model.policy_snapshot import snapshot_of
from ..model.signals import Limits, clip
from ..model.user_policy import PolicyLike, adopted, as_given, is_stateful
from ..runtime import checks
from ..runtime.arrays import Array, ArrayLike, cast
from ..runtime.registry import stored
from ..runtime.trees import changed
from .pid import PIDSettings, Unscaled, as_signal, gain_matrix, times


class DerivativeState(NamedTuple):
    inner: PyTree
    y: Array
    u: Array


@stored("WithDerivative")
class WithDerivative(Unscaled[DerivativeState]):
    """`u = policy(y) - gain (y_k - y_{k-1}) / dt`, limited.

    The stored sample adds poles that tend to `-eig(C B gain)` as `dt` shrinks, so the loop is
    unstable at every fast sample rate unless their radius is below 1. `train` keeps it so.

    `limits` and `angles` are as for `PID`. By default they are those of `policy`.
    """

    wraps = "policy"

    policy: Policy
    gain: Array
    dt: float = eqx.field(static=True)
    settings: PIDSettings = eqx.field(static=True)

    def __init__(
        self,
        policy: PolicyLike,
        gain: ArrayLike,
        *,
        dt: float,
        limits: Limits | None = None,
        angles: ArrayLike | None = None,
    ) -> None:
        self.dt, gain = checks.number(dt, "dt"), gain_matrix(gain, "gain")
        policy = adopted(policy)
        inner = policy.interface()
        if gain.ndim and not is_stateful(as_given(policy)):
            snapshot_of(policy, gain.shape[1], gain.shape[0])  # Only to check it.
        inner.check_sample_time(self.dt, "the derivative branch")
        if (goal := inner.goal) is not None:
            shape = (len(goal.u), len(goal.y))
            if gain.shape != shape and (gain.ndim or (shape[0] != shape[1] and np.any(gain))):
                raise InputError(f"`gain` must have shape {shape}, but has shape {gain.shape}.")
            gain = gain if gain.ndim else gain * np.eye(*shape)
        self.policy, self.gain = policy, gain
        limits = inner.limits if limits is None else limits
        angles = next((given for given in (angles, inner.angles) if given is not None), ())
        self.settings = PIDSettings.of(gain.shape, limits, angles)

    @property
    def derivative_gain(self) -> Array:
        inner = self.policy.interface().derivative_gain
        if inner is None:
            return self.gain
        shape = max(inner.shape, self.gain.shape, key=len)
        first, second = (
            g if g.shape == shape else g * np.eye(shape[0], shape[1]) for g in (inner, self.gain)
        )
        return first + second

    def init(self, y: ArrayLike) -> DerivativeState:
        y, goal = as_signal(y), self.interface().goal
        inner, u = self.policy.init(y), jnp.zeros(len(self.gain if self.gain.ndim else y), y.dtype)
        if isinstance(self.policy, FaultTolerant):
            u += self.policy.last_input(inner)
        elif goal is not None:
            u += cast(goal.u, y.dtype)
        return DerivativeState(inner, y, u)

    def control_law(
        self, state: DerivativeState, y: Array, reference: Array | None, applied: Array | None
    ) -> tuple[DerivativeState, Array]:
        y = as_signal(y)
        applied = state.u if applied is None else applied
        inner, u = control_law(self.policy)(state.inner, y, reference, applied)
        branch = times(cast(self.gain, y.dtype), self.settings.difference(y, state.y)) / self.dt
        u = clip(as_signal(u) - branch, *self.limits)
        return DerivativeState(inner, y, u), u

    def latent(self, state: DerivativeState) -> Array:
        return self.policy.latent(state.inner)  # pyright: ignore[reportAttributeAccessIssue]

    def replace(self, *, dt: float) -> "WithDerivative":
        """The same gain and policy, for another sample time."""
        return changed(self, dt=checks.number(dt, "dt"), policy=self.policy.replace(dt=dt))

    def step_sizes(self, scales: Scales) -> "WithDerivative":
        typical = 0.3 * scales.seconds * scales.u[:, None] / scales.y[None]
        gain = np.abs(self.gain) + (typical if self.gain.ndim else np.median(typical))
        return changed(self, policy=self.policy.step_sizes(scales), gain=gain)

    def __repr__(self) -> str:
        return f"WithDerivative({self.policy}, gain={self.gain}, dt={self.dt:g})"
