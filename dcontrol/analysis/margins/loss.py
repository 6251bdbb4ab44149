"""A differentiable loss on the margins of a loop at its own equilibrium."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float

from ...errors import SolveError
from ...linear.spectra import spectral_radius
from ...model.linearize import local_jacobians
from ...model.plant import Plant
from ...runtime.arrays import Array, cast, is_eager
from ...runtime.jit import jit
from ...runtime.precision import default_float, precise
from ...solvers import roots
from ..equilibrium import residual
from ..linearization import Linearized, acting, advance, first_point, linearized
from .case import fast_modes
from .judge import resolved
from .result import checked
from .smooth import AtInputs, shortfalls


@jit
def _loss(plant: Plant, policy: Any, reference: Any, x: Array, u: Array, required: Any) -> Array:
    start = jax.tree.map(lax.stop_gradient, first_point(plant, policy, x, u))

    def slopes(vector: Array) -> Linearized:
        return linearized(plant, policy, reference, start._replace(vector=vector))

    def attempt(state: tuple[Array, ...]) -> tuple[Array, ...]:
        """As `find_equilibrium` does: let the loop run for a while, and try Newton's method from there."""
        count, _, guess, *_ = state
        step = roots.frozen(
            lambda v: advance(plant, policy, reference, start._replace(vector=v)), guess
        )
        guess = lax.fori_loop(0, 10 * count**3, lambda _, vector: step(vector), guess)
        mask = roots.frozen(lambda vector: acting(plant, slopes(vector)), guess)
        inside = jnp.diag(mask(guess)).astype(x.dtype)
        at_rest = residual(plant, policy, reference, start._replace(vector=guess), inside)
        vector, ok, J = roots.newton(roots.frozen(at_rest, guess), guess, noise=jnp.abs)
        return count + 1, ok & jnp.all(mask(vector) <= mask(guess)), guess, vector, inside, J

    blank = jnp.zeros((len(start.vector),) * 2, x.dtype)
    _, ok, _, vector, inside, J = lax.while_loop(
        lambda state: (state[0] < 4) & ~state[1],
        attempt,
        (0, jnp.array(False), start.vector, start.vector, blank, blank),
    )
    at_rest = residual(plant, policy, reference, start._replace(vector=vector), inside)
    local = slopes(roots.implicit(at_rest, vector, J))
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
    plant: Plant, policy: Any, *, at: Any = None, reference: Any = None, **requirements: float
) -> Float[Array, ""]:
    """How far the loop is from `Margins.require(**requirements)`; zero where it meets them.

    It is the sum of the squared relative shortfalls, plus the spectral radius's excess over 1.
    It is differentiable with respect to the policy and the plant's parameters, through the
    equilibrium too. Under a transformation it is NaN where the loop has no equilibrium.
    """
    dtype = default_float()
    required = {
        k: np.asarray(v, dtype) for k, v in checked(requirements).items() if v or "fast" in k
    }
    system, x, u = resolved(plant, policy, at, reference)
    loop = cast((system.policy, system.reference, jnp.asarray(x), jnp.asarray(u)), dtype)
    loss = _loss(system.plant, *loop, required)
    if is_eager() and np.isnan(loss):
        raise SolveError(
            "The loop has no equilibrium near the goal, so it has no margins. Pass `at`."
        )
    return loss
