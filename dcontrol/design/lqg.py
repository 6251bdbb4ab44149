"""Linear-quadratic-Gaussian control, of full or reduced order."""

from typing import TYPE_CHECKING, Any

import equinox as eqx
import numpy as np
from jaxtyping import Bool, Float

from ..errors import InputError
from ..linear import matrices
from ..linear.dense import module, product
from ..linear.frequency import Matrices
from ..linear.kalman import kalman, noise_covariances
from ..linear.reduced import LQGProblem, reduced_controller, stationary_cost
from ..linear.riccati import riccati
from ..linear.statespace import StateSpace, as_statespace
from ..runtime import checks
from ..runtime.arrays import Array, is_eager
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
    def policy(self, trim: Any, *, dt: float | None = None) -> "LinearPolicy":
        """The controller at an equilibrium from `dc.trim`.

        A design in continuous time is sampled at `dt`, by default the plant's.
        """
        from ..policies.linear import placed

        measured = module(self.system.C).hstack([self.system.C, self.system.D])
        return placed(self.observer, self.system, measured, measured, trim, dt)

    def __repr__(self) -> str:
        return f"LQG(order={self.controller.A.shape[-1]}, cost={self.cost}, ok={self.ok})"


@precise
def lqg(
    system: Any,
    Q: Any,
    R: Any,
    W: Any,
    V: Any,
    *,
    order: int | None = None,
    direct: bool = False,
    S: Any = None,
    Bw: Any = None,
    Dv: Any = None,
    on_outputs: bool | None = None,
) -> LQG:
    """The output feedback with the least stationary cost: `lqr`'s cost under `kalman`'s noise.

    Args:
        order: the controller's number of states, if fewer than the system's. The result is then a
            solution of the optimal projection equations: the best that several starts find.
        direct: also use the present output, in discrete time. Otherwise it is strictly proper.
    """
    system = as_statespace(system, "system")
    discrete, (W, V) = system.dt is not None, noise_covariances(system, W, V, Bw, Dv)
    if direct and not discrete:
        raise InputError(
            "`direct` needs a sampled system: unfiltered white noise has endless cost."
        )
    system, H = with_delay_states(system, stage_weights(system, Q, R, S, on_outputs))
    W = module(W).pad(W, (0, len(system.A) - len(W)))
    A, B, C, D, H, W, V = matrices.common_precision(system.A, system.B, system.C, system.D, H, W, V)
    n, xp = len(A), module(A)
    regulator = riccati(A, B, H[:n, :n], H[n:, n:], H[:n, n:], discrete)
    estimator = kalman(system, W, V)
    L, through = estimator.predictor_gain, -product(regulator.K, estimator.filter_gain) * direct
    gain, known = -regulator.K - product(through, C), B
    # These act on y - D u, which has no feedthrough.
    law = Matrices(A - product(L, C) + product(B, gain), L + product(B, through), gain, through)
    problem = LQGProblem(A, B, C, H, W, V, discrete)
    if order is not None and checks.count(order, "order") > n:
        raise InputError(f"`order` is {order}, but the system has only {n} states.")
    if order is not None and order < n:
        if not is_eager():
            raise InputError(
                "`order` needs an eager call: the search cannot run under jit or grad."
            )
        law = reduced_controller(problem, law, (estimator.P, regulator.P), order)
        known = np.zeros((order, B.shape[1]))
    controller = StateSpace(*law, dt=system.dt).feedback(D)
    free = (
        controller.A - product(known, controller.C),
        controller.B - product(known, controller.D),
    )
    unused = xp.zeros((B.shape[1],) * 2, B.dtype)
    if not direct:  # Then y - D u can use the input that is really applied, too.
        free, known = (law.A - product(known, law.C), law.B), known - product(law.B, D)
    observer = StateSpace(
        free[0],
        xp.hstack([free[1], known]),
        controller.C,
        xp.hstack([controller.D, unused]),
        dt=system.dt,
    )
    return LQG(
        controller, stationary_cost(problem, law), regulator.ok & estimator.ok, system, observer
    )
