"""Linear-quadratic-Gaussian control, of full or reduced order."""

from typing import TYPE_CHECKING

import equinox as eqx
import numpy as np
from jaxtyping import Bool, Float

from ..errors import InputError
from ..linear import matrices
from ..linear.dense import blocks, module, product
from ..linear.equations.riccati import riccati
from ..linear.kalman import kalman, noise_covariance
from ..linear.reduced import LQGProblem, reduced_controller, stationary_cost
from ..linear.systems.connections import Realization
from ..linear.systems.statespace import StateSpace, SystemLike, as_statespace, parts
from ..model.trim import Equilibrium
from ..runtime import checks
from ..runtime.arrays import Array, ArrayLike, is_eager
from ..runtime.precision import precise
from .lqr import stage_weights, with_delay_states

if TYPE_CHECKING:
    from ..policies.linear import LinearPolicy


class LQG(eqx.Module):
    """`controller` maps y to u, sign included. `cost` is the stationary mean stage cost."""

    controller: StateSpace
    cost: Float[Array, ""]
    ok: Bool[Array, ""]
    system: StateSpace
    observer: StateSpace
    """The same law from (y, the applied input), so that its estimate stays right on a limit."""

    @precise
    def policy(self, trim: Equilibrium, *, dt: float | None = None) -> "LinearPolicy":
        """The controller at an equilibrium from `dc.trim`.

        A design in continuous time is sampled at `dt`, by default the plant's.
        """
        from ..policies.linear import placed

        measured = blocks([self.system.C, self.system.D])
        return placed(self.observer, self.system, measured, measured, trim, dt)

    def __repr__(self) -> str:
        return f"LQG(order={self.controller.A.shape[-1]}, cost={self.cost}, ok={self.ok})"


@precise
def lqg(
    system: SystemLike,
    Q: ArrayLike,
    R: ArrayLike,
    W: ArrayLike,
    V: ArrayLike,
    *,
    order: int | None = None,
    direct: bool = False,
    S: ArrayLike | None = None,
    Bw: ArrayLike | None = None,
    Dv: ArrayLike | None = None,
    on_outputs: bool | None = None,
) -> LQG:
    """The output feedback with the least stationary cost: `lqr`'s cost under `kalman`'s noise.

    Args:
        order: the controller's number of states, if fewer than the system's. The result is then a
            solution of the optimal projection equations: the best that several starts find.
        direct: also use the present output, in discrete time. Otherwise it is strictly proper.
    """
    system = as_statespace(system, "system")
    discrete = system.dt is not None
    W = noise_covariance(W, "W", Bw, "Bw", len(system.A))
    V = noise_covariance(V, "V", Dv, "Dv", len(system.C))
    if direct and not discrete:
        raise InputError(
            "`direct` needs a sampled system: unfiltered white noise has endless cost."
        )
    system, H = with_delay_states(system, stage_weights(system, Q, R, S, on_outputs))
    padded = module(W).pad(W, (0, len(system.A) - len(W)))
    A, B, C, D, H, W, V = matrices.common_precision(*parts(system), H, padded, V)
    n, m = B.shape
    regulator = riccati(A, B, H[:n, :n], H[n:, n:], H[:n, n:], discrete)
    estimator = kalman(system, W, V)
    L, through = estimator.predictor_gain, -product(regulator.K, estimator.filter_gain) * direct
    gain, known = -regulator.K - product(through, C), B
    # These act on y - D u, which has no feedthrough.
    law = Realization(A - product(L, C) + product(B, gain), L + product(B, through), gain, through)
    problem = LQGProblem(A, B, C, H, W, V, discrete)
    if order is not None and checks.count(order, "order") > n:
        raise InputError(f"`order` is {order}, but the system has only {n} states.")
    if order is not None and order < n:
        if not is_eager():
            raise InputError(
                "`order` needs an eager call: the search cannot run under jit or grad."
            )
        law = reduced_controller(problem, law, [estimator.P, regulator.P], order)
        known = np.zeros((order, m))
    controller = StateSpace(*law[:4], dt=system.dt).feedback(D)
    # The observer is `F x + G y + known u`, for the input u that the plant reports.
    if direct:
        F = controller.A - product(known, controller.C)
        G = controller.B - product(known, controller.D)
    else:  # Then y - D u can use the input that is really applied, too.
        F, G, known = law.A - product(known, law.C), law.B, known - product(law.B, D)
    feedthrough = blocks([controller.D, np.zeros((m, m), B.dtype)])
    observer = StateSpace(F, blocks([G, known]), controller.C, feedthrough, dt=system.dt)
    ok = regulator.ok & estimator.ok
    return LQG(controller, stationary_cost(problem, law), ok, system, observer)
