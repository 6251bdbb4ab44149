"""A plain neural policy, the baseline for the latent LQR."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from ..design.local_design import local_design
from ..errors import InputError
from ..model.policy import Scales
from ..model.task import Task
from ..runtime import checks
from ..runtime.arrays import Array, ArrayLike, cast
from ..runtime.jit import jit
from ..runtime.precision import default_float
from ..runtime.registry import stored
from ..runtime.trees import changed, filled
from .network import Trunk
from .scaling import ScaledPolicy, Scaling


@stored("MLP", scaling="frame", leak=None)
class MLP(ScaledPolicy[Array]):
    """`u = u_goal + net(y) - net(y_goal)`, limited: a tanh network with no memory.

    A new one has the slope of the local LQR at the goal.
    """

    trunk: Trunk
    top: Array

    def __init__(self, task: Task, *, hidden: Sequence[int] = (48, 48), seed: int = 0) -> None:
        design = local_design(task, integral=False)
        scaling = self.scaling = Scaling.of(task, design)
        self.leak = None
        if not hidden:
            raise InputError("`hidden` must give the width of at least one layer.")
        rng = np.random.default_rng(checks.count(seed, "seed", least=0))
        widths = [checks.count(width, "hidden") for width in hidden]
        self.trunk = Trunk(scaling.smooth_size + len(scaling.set_points), widths, rng)
        with jax.enable_x64(True):
            slope = np.asarray(_slope(self.trunk, scaling)) * scaling.y_scale
        gain = design.K @ np.linalg.pinv(design.model.C, 1e-6)
        self.top = jnp.asarray(-gain @ np.linalg.pinv(slope, 1e-6), default_float())

    def init(self, y: ArrayLike) -> Array:
        """The state is the last input, which only a fault makes use of."""
        return self.scaling.resting_input(self.scaling.measurement(y).dtype)

    def control_law(
        self, state: Array, y: Array, reference: Array | None, applied: Array | None
    ) -> tuple[Array, Array]:
        u = _act(self, self.scaling.measurement(y), reference)
        return u, u

    def last_input(self, state: Array) -> Array:
        return state

    def replace(self, *, dt: float) -> "MLP":
        """The same law, for another sample time."""
        return changed(self, scaling=self.scaling.retimed(checks.number(dt, "dt")))

    def step_sizes(self, scales: Scales) -> "MLP":
        return filled(self, 1.0)

    def __repr__(self) -> str:
        widths = tuple(bias.shape[-1] for bias in self.trunk.biases)
        return f"MLP(hidden={widths}, dt={self.dt:g}, outputs={self.scaling.outputs})"


def _hidden(
    trunk: Trunk, scaling: Scaling, y: Array, reference: Array | None
) -> tuple[Array, Array]:
    seen = scaling.deviation_of(y, reference)
    here = trunk(jnp.concatenate([seen.smooth, seen.set_point]))
    at_goal = trunk(jnp.concatenate([jnp.zeros_like(seen.smooth), seen.set_point]))
    return here - at_goal, seen.holding


@jit(brief=True)
def _slope(trunk: Trunk, scaling: Scaling) -> Array:
    return jax.jacfwd(lambda y: _hidden(trunk, scaling, y, None)[0])(scaling.goal.y)


@jit
def _act(policy: MLP, y: Array, reference: Array | None) -> Array:
    policy = cast(policy, y.dtype)
    hidden, holding = _hidden(policy.trunk, policy.scaling, y, reference)
    return policy.limited(policy.scaling.wanted_input(holding + policy.top @ hidden))
