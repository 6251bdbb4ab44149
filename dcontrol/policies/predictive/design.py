"""What a predictive controller takes from its task near the goal.

Under `grad` it has the whole derivative with respect to the cost and the model.
"""

from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from ...design.local_design import held_outputs, lqr, scaled_model
from ...design.local_model import LocalModel, jacobians
from ...estimation.estimator import Estimator
from ...linear.dense import module, solve
from ...model.curvature import curvature
from ...model.plant import Plant
from ...model.policy_snapshot import as_policy
from ...model.task import Task
from ...runtime.arrays import Array, cast, is_concrete, is_eager
from ...runtime.jit import jit
from ...runtime.precision import default_float, precise
from ...runtime.registry import stored
from ...runtime.trees import changed
from ...simulation.calibrate import TOLERANCE, calibrated
from .filter_design import estimator_for


@stored("Regulator")
class GoalRegulator(eqx.Module):
    """The LQR at the goal, in the plant's units, for the state with its held inputs."""

    x: Float[Array, " n"]
    u: Float[Array, " m"]
    y: Float[Array, " p"]
    x_scale: Float[Array, " z"]
    u_scale: Float[Array, " m"]
    y_scale: Float[Array, " p"]
    R: Float[Array, "m m"]
    P: Float[Array, "z z"]
    tilt: Float[Array, " z"]
    """The cost-to-go is `e'P e + tilt'e`."""
    K: Float[Array, "m z"]
    curvature: Float[Array, " m"]
    """The cost-to-go's second derivative along each input."""
    held: Float[Array, "m p"]
    """The combinations of outputs that a reference sets."""
    moves: Float[Array, "n+m m"]
    """To first order, how the equilibrium's (x, u) moves with those."""
    ok: Array


def _regulator(task: Task, model: LocalModel) -> GoalRegulator:
    """The LQR of the cost itself, so that a plan that meets no limit is that of the LQR."""
    xp, (size, m), n = module(model.A), model.B.shape, len(task.goal.x)
    x, u, y, unit = model.x_scale, model.u_scale, model.y_scale, model.cost_scale
    # Modes that the cost ignores must settle too, and no input may be quite free.
    least = float(np.finfo(x.dtype).eps) ** 0.75
    R = model.H[size:, size:] + least * xp.eye(m)
    found = lqr(model, R, xp.full(size, least), xp.zeros((0, len(y))))
    K, P = found.K, found.P
    slope = model.slope[:size] - K.T @ model.slope[size:]
    tilt = solve((xp.eye(size) - found.ok * (model.A - model.B @ K)).T, slope[:, None])[:, 0]
    weights = None if task.output_cost is None else xp.asarray(_output_weights(task, y)) / unit
    tracked = task.named if task.tracked is None else task.tracked
    held, moves = held_outputs(model, tracked, n, weights)
    return GoalRegulator(
        *(task.goal.x, task.goal.u, task.goal.y, x, u, y),
        R=unit * R / xp.outer(u, u),
        P=unit * P / xp.outer(x, x),
        tilt=found.ok * unit * tilt / x,
        K=K * u[:, None] / x[None],
        curvature=2 * unit * xp.diagonal(R + model.B.T @ P @ model.B) / u**2,
        held=held / y[None],
        moves=moves[np.r_[:n, size : size + m]] * xp.concatenate([x[:n], u])[:, None],
        ok=found.ok,
    )


@jit(brief=True)
def _output_weights(task: Task, scale: Array) -> jax.Array:
    """How an output cost bends with each scaled output alone."""

    def cost(away: Array) -> Array:
        return task.stage_cost(task.goal.x, task.goal.u, task.goal.y + away * scale, None)

    return jnp.abs(jnp.diagonal(curvature(cost, 0 * scale, jnp.full_like(scale, 0.05))))


def _design(task: Task, offset_free: bool) -> tuple[GoalRegulator, Estimator]:
    A, B, C = jacobians(task)
    xp, (model, _) = module(A), scaled_model(task, A, B, C)
    # The limits and offsets must also cope with more than the task's own starts, which may be
    # tiny. So all scales grow by one factor, until that of some input is half its range.
    used = xp.max(2 * model.u_scale / (task.plant.signals.high - task.plant.signals.low))
    factor = 1 / xp.where(used > 0, used, 1)
    model = model.rescaled(xp.full(len(A), factor), xp.full(B.shape[1], factor))
    # Where an obstacle has shrunk A, the terminal cost must still be that of the plant.
    own = replace(model, A=A * model.x_scale[None] / model.x_scale[:, None])
    return _regulator(task, own), estimator_for(task, model, offset_free)


_traced_design = jit(_design)


@precise
def design(task: Task, offset_free: bool) -> tuple[GoalRegulator, Estimator]:
    return (_design if is_eager() else _traced_design)(cast(task, default_float()), offset_free)


@jit(brief=True)
def _slopes(plant: Plant, points: Array) -> Array:
    n = len(plant.states)
    return jax.vmap(jax.jacfwd(lambda z: plant.f(z[:n], z[n:])))(points)


def planning_plant(task: Task, horizon: int) -> Plant:
    """The plant with a fixed integration that is accurate over a plan; exact, if it is linear."""
    plant, u = task.plant, task.goal.u
    adaptive = plant.integrator is not None and not plant.integrator.substeps
    if not (adaptive and is_eager() and is_concrete(task)):
        return plant
    goal = np.concatenate([task.goal.x, u])
    points = goal + np.random.default_rng(0).normal(size=(4, len(goal))) * (1 + np.abs(goal))
    slopes = np.asarray(_slopes(plant, points))
    tolerance = 1e-8 if np.allclose(slopes, slopes[:1], 1e-12, 0) else 10 * TOLERANCE
    constant = as_policy(jax.tree_util.Partial(_constant, u), plant)
    return calibrated(changed(task, horizon=min(horizon, 500)), constant, tolerance)


def _constant(u: Array, y: Array) -> Array:
    return u
