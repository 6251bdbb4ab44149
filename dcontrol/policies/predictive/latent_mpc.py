"""Convex model-predictive control on a latent LQR's model."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ...compiler.packed import packed
from ...errors import InputError
from ...linear.dense import product
from ...linear.equations.riccati import RiccatiSolution
from ...linear.factors import times
from ...model.policy import Interface, Policy, Scales, has_user_code
from ...planning.problem import ControlProblem, TerminalLaw
from ...planning.receding import Planner
from ...runtime.arrays import Array, ArrayLike, Scalar, cast
from ...runtime.jit import jit
from ...runtime.precision import precise
from ...runtime.registry import stored
from ...runtime.trees import all_finite, changed, chosen, filled
from ...runtime.user_code.function import UserFunction
from ..latent.encoder import LatentState
from ..latent.lqr import LatentLQR
from .base import PlanningState, last_applied, not_exportable, signal


@stored("LatentMPC")
class LatentMPC(Policy[PlanningState[LatentState]]):
    """Encode as the latent LQR does, then plan on its model within the limits.

    The terminal cost is the Riccati one, so where no limit is active it acts as the LQR.

    Args:
        cost: `cost(z, u)`, convex, in place of `z'Qz + u'Ru`. As for `B` and `R`, u is the
            deviation from the input that holds the goal.
        rate_limits, iterations, tolerance: as for `MPC`.
    """

    lqr: LatentLQR
    cost: UserFunction | None
    planner: Planner = eqx.field(static=True)

    def __init__(
        self,
        latent_lqr: LatentLQR,
        *,
        horizon: int,
        cost: Callable[[jax.Array, jax.Array], Scalar] | None = None,
        rate_limits: ArrayLike | None = None,
        iterations: int = 100,
        tolerance: float = 1e-7,
    ) -> None:
        if not isinstance(latent_lqr, LatentLQR):
            raise InputError(
                f"`latent_lqr` must be a dc.LatentLQR, not {type(latent_lqr).__name__}."
            )
        if latent_lqr.dt != latent_lqr.model_dt:
            raise InputError("`latent_lqr` was retimed, so its model is for another `dt`.")
        z, u = (np.zeros(size) for size in latent_lqr.model.B.shape)
        self.lqr = latent_lqr
        self.cost = None if cost is None else UserFunction.of(cost, "cost", (z, u), ())
        self.planner = Planner.of(
            horizon, iterations, tolerance, rate_limits, len(u), latent_lqr.dt
        )

    @property
    def dt(self) -> float:
        return self.lqr.dt

    def interface(self) -> Interface:
        return self.lqr.interface()

    def export_obstacle(self) -> str:
        return not_exportable(self, "runs a solver")

    def converged(self) -> "LatentMPC":
        return changed(self, planner=self.planner.converged())

    def latent(self, state: PlanningState) -> Array:
        """The z behind the last action."""
        return self.lqr.latent(state.seen)

    def step_sizes(self, scales: Scales) -> "LatentMPC":
        """The cost and the encoder are trained. The model is not: nothing would keep it true."""
        model = changed(filled(self.lqr.model, 0.0), F=np.full(self.lqr.model.F.shape, 0.3))
        lqr = changed(filled(self.lqr, 0.1), model=model)
        return changed(filled(self, 1.0), lqr=lqr)

    @precise
    def init(self, y: ArrayLike) -> PlanningState:
        y, (n, m) = jnp.asarray(signal(y, None, "y")), self.lqr.model.B.shape
        u = self.lqr.scaling.limit(jnp.asarray(self.lqr.goal.u.astype(y.dtype)))
        return PlanningState(self.lqr.init(y), self.planner.blank(n, m, 0, y.dtype), u)

    def step(
        self,
        state: PlanningState,
        y: ArrayLike,
        reference: ArrayLike | None = None,
        applied: ArrayLike | None = None,
    ) -> tuple[PlanningState, Array]:
        reference = signal(reference, None, "reference")
        applied = signal(applied, self.lqr.scaling.inputs, "applied")
        step = _precise_step if has_user_code(self.lqr) else _compiled_step
        return step(
            self, self.lqr.model.solution(), state, signal(y, None, "y"), reference, applied
        )

    def __repr__(self) -> str:
        return f"LatentMPC({self.lqr}, horizon={self.planner.horizon})"


def _step(
    policy: LatentMPC,
    solution: RiccatiSolution,
    state: PlanningState,
    y: Array,
    reference: Array | None,
    applied: Array | None,
) -> tuple[PlanningState, Array]:
    policy, solution, state, applied = cast((policy, solution, state, applied), y.dtype)
    last = last_applied(state.u, applied)
    solved = changed(policy.lqr, model=changed(policy.lqr.model, gain=solution.K))
    seen, _ = solved.step(state.seen, y, reference, last)
    return _planned(policy, solution, state, seen, y, reference, last)


_compiled_step, _precise_step = packed(_step), precise(_step)


@jit
def _planned(
    policy: LatentMPC,
    solution: RiccatiSolution,
    state: PlanningState,
    seen: LatentState,
    y: Array,
    reference: Array | None,
    last: Array,
) -> tuple[PlanningState, Array]:
    """All that follows the encoder, and so runs none of a user's code that may have changed."""
    lqr, model, scaling = policy.lqr, policy.lqr.model, policy.lqr.scaling
    (Q, R), scale = model.weights(), scaling.u_scale.astype(y.dtype)
    wanted = None if reference is None else lqr.sensed(reference, "reference")
    holding = scaling.wanted_input(scaling.deviation_of(lqr.sensed(y), wanted).holding)

    def cost(z: Array, u: Array) -> Array:
        if policy.cost is not None:
            return policy.cost(z, u - holding, dtype=y.dtype) / lqr.cost_scale
        away = (u - holding) / scale
        return jnp.sum(z * times(Q, z)) + jnp.sum(away * times(R, away))

    problem = ControlProblem(
        lambda z, u: (times(model.A, z) + times(model.B, (u - holding) / scale), z[:0]),
        cost,
        lambda z: jnp.sum(z * times(solution.P, z)),
        lqr.latent(seen),
        jnp.asarray(scaling.low.astype(y.dtype)),
        jnp.asarray(scaling.high.astype(y.dtype)),
        jnp.asarray(scale),
        2 * jnp.diagonal(R + product(model.B.T, solution.P, model.B)) / scale**2,
    )
    terminal = TerminalLaw(
        jnp.zeros_like(problem.x0), holding, -solution.K * scale[:, None], jnp.zeros(len(Q), bool)
    )
    outcome, u = policy.planner.replan(problem, state.outcome, terminal, last)
    after = PlanningState(seen, outcome, scaling.limit(u))
    after = chosen(all_finite((y, reference)), after, state)
    return after, after.u
