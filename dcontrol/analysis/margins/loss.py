"""A differentiable loss on the margins of a loop at its own equilibrium."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float

from ...errors import SolveError
from ...linear.spectra import spectral_radius
from ...model.linearize import exact_at_equilibria, local_jacobians
from ...model.plant import Plant
from ...model.requirements import OF_MARGINS, checked
from ...model.user_policy import PolicyLike
from ...runtime.arrays import Array, ArrayLike, cast, is_eager
from ...runtime.jit import jit
from ...runtime.precision import default_float, precise
from ...solvers import roots
from ..equilibrium import ClosedLoop, first_point, residual, search
from ..linearization import LoopPoint
from .case import fast_modes
from .judge import Place, resolved
from .smooth import AtInputs, shortfalls


@jit
def _loss(system: ClosedLoop, x: Array, u: Array, required: dict[str, np.ndarray]) -> Array:
    def find(guess: LoopPoint) -> tuple[LoopPoint, Array, Array]:
        # The guess is not moved to the reference, so an angle may be far from it.
        steady, ok = search(system, guess, np.inf)
        return steady.point, steady.basis, ok

    plant, policy, _ = system
    guess = lax.stop_gradient(first_point(plant, policy, x, u))
    point, inside, ok = roots.frozen(find, guess)(guess)
    vector = roots.implicit(residual(system, point, inside), point.vector)
    local = system.at(point._replace(vector=vector))
    loop = AtInputs.of(plant, local)
    loss = jnp.maximum(0, spectral_radius(loop.A) - 1)
    margins = {name: value for name, value in required.items() if name != "fast_mode_radius"}
    if margins:
        loss += jnp.sum(shortfalls(loop, plant.dt, margins) ** 2)
    if "fast_mode_radius" in required and policy.interface().derivative_gain is not None:
        at = local_jacobians(plant, local.after.vector[: len(x)], local.sample.u)
        radius = spectral_radius(fast_modes(policy, at))
        loss += jnp.maximum(0, radius - required["fast_mode_radius"]) ** 2
    return jnp.where(ok, 1, jnp.nan).astype(loss.dtype) * loss


@precise
def margin_loss(
    plant: Plant,
    policy: PolicyLike,
    *,
    at: Place = None,
    reference: ArrayLike | None = None,
    **requirements: float,
) -> Float[Array, ""]:
    """How far the loop is from `Margins.require(**requirements)`; zero where it meets them.

    It is the sum of the squared relative shortfalls, plus the spectral radius's excess over 1.
    It is differentiable with respect to the policy and the plant's parameters, through the
    equilibrium too. Under a transformation it is NaN where the loop has no equilibrium.
    """
    dtype = default_float()
    required = {
        k: np.asarray(v, dtype)
        for k, v in checked(requirements, OF_MARGINS).items()
        if v or "fast" in k
    }
    system, x, u = resolved(plant, policy, at, reference)
    system = cast(system, dtype)._replace(
        plant=exact_at_equilibria(system.plant, differentiable=True)
    )
    loss = _loss(system, *cast((jnp.asarray(x), jnp.asarray(u)), dtype), required)
    if is_eager() and np.isnan(loss):
        raise SolveError(
            "The loop has no equilibrium near the goal, so it has no margins. Pass `at`."
        )
    return loss
