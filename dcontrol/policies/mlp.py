"""A plain neural policy, the baseline for the latent LQR."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .. import checks
from ..design.local_design import local_design
from ..eager import Array, brief_jit, cast, default_float, jit
from ..errors import InputError
from ..io.archive import stored
from ..model.policy import changed
from ..model.task import Task
from .frame import Frame, Framed
from .network import Trunk


@stored
class MLP(Framed):
    """`u = u_goal + net(y) - net(y_goal)`, limited: a tanh network with no memory.

    A new one has the slope of the local LQR at the goal.
    """

    trunk: Trunk
    top: Array
    frame: Frame = eqx.field(static=True)

    def __init__(self, task: Task, *, hidden: Sequence[int] = (48, 48), seed: int = 0) -> None:
        design = local_design(task, integral=False)
        frame = self.frame = Frame.of(task, design)
        if not hidden:
            raise InputError("`hidden` must give the width of at least one layer.")
        rng = np.random.default_rng(checks.count(seed, "seed", least=0))
        widths = [checks.count(width, "hidden") for width in hidden]
        self.trunk = Trunk(frame.smooth_size + len(frame.set_points), widths, rng)
        with jax.enable_x64(True):
            slope = np.asarray(_slope(self.trunk, frame)) * frame.y_scale
        gain = design.K @ np.linalg.pinv(design.model.C, 1e-6)
        self.top = jnp.asarray(-gain @ np.linalg.pinv(slope, 1e-6), default_float())

    def init(self, y: Any) -> Array:
        """The state is the last input, which only a fault makes use of."""
        return self.frame.resting_input(self.frame.measurement(y).dtype)

    def control_law(
        self, state: Array, y: Array, reference: Array | None, applied: Array | None
    ) -> tuple[Array, Array]:
        u = _act(self, self.frame.measurement(y), reference)
        return u, u

    def last_input(self, state: Array) -> Array:
        return state

    def replace(self, *, dt: float) -> "MLP":
        """The same law, for another sample time."""
        return changed(self, frame=self.frame.retimed(checks.number(dt, "dt")))

    def __repr__(self) -> str:
        widths = tuple(bias.shape[-1] for bias in self.trunk.biases)
        return f"MLP(hidden={widths}, dt={self.dt:g}, outputs={self.frame.outputs})"


def _hidden(trunk: Trunk, frame: Frame, y: Array, reference: Any) -> tuple[Array, Array]:
    seen = frame.see(y, reference)
    here = trunk(jnp.concatenate([seen.smooth, seen.set_point]))
    at_rest = trunk(jnp.concatenate([jnp.zeros_like(seen.smooth), seen.set_point]))
    return here - at_rest, seen.holding


@brief_jit
def _slope(trunk: Trunk, frame: Frame) -> Array:
    return jax.jacfwd(lambda y: _hidden(trunk, frame, y, None)[0])(frame.goal.y)


@jit
def _act(policy: MLP, y: Array, reference: Any) -> Array:
    policy = cast(policy, y.dtype)
    hidden, holding = _hidden(policy.trunk, policy.frame, y, reference)
    return policy.frame.limit(policy.frame.wanted_input(holding + policy.top @ hidden))
