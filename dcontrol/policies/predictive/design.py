"""What a predictive controller takes from its task near the goal.

It is written in JAX throughout, so that a controller that is made under `grad` has the whole
derivative with respect to the cost and the model.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float

from ...design.scales import ScaledModel, scaled_model
from ...estimation.disturbed import offsets_to_estimate
from ...estimation.estimator import Estimator
from ...linear.dense import product, solve
from ...linear.factors import convex, reciprocal, root, times, triangular
from ...linear.riccati import dare
from ...model import episodes as drawing
from ...model import sampled
from ...model.curvature import curvature, slope
from ...model.plant import Plant
from ...model.policy_snapshot import as_policy
from ...model.signals import wrap
from ...model.task import Task
from ...runtime.arrays import Array, cast, is_concrete, is_eager
from ...runtime.jit import jit
from ...runtime.precision import default_float
from ...runtime.registry import stored
from ...runtime.trees import changed
from ...simulation.calibrate import TOLERANCE, calibrated

_EXAMPLES = 32


@stored("Regulator")
class GoalRegulator(eqx.Module):
    """The LQR at the goal, in the plant's units, for the state with its held inputs."""

    x: Float[Array, " n"]
    u: Float[Array, " m"]
    y: Float[Array, " p"]
    x_scale: Array
    u_scale: Array
    y_scale: Array
    R: Array
    P: Array
    tilt: Array
    """The cost-to-go is `e'P e + tilt'e`."""
    K: Array
    curvature: Array
    """The cost-to-go's second derivative along each input."""
    held: Float[Array, "m p"]
    """The combinations of outputs that a reference sets."""
    moves: Float[Array, "n+m m"]
    """To first order, how the equilibrium's (x, u) moves with those."""
    ok: Array


def _regulator(task: Task, model: ScaledModel) -> GoalRegulator:
    (size, m), goal, n = model.B.shape, task.goal, len(task.plant.states)
    eps, scale = float(jnp.finfo(model.A.dtype).eps), jnp.concatenate([model.x, model.u])

    def cost(z: Array) -> Array:
        x, u = goal.x + (z * scale)[:n], goal.u + (z * scale)[size:]
        return task.stage_cost(x, u, task.plant.measure(x, u), None)

    zero = jnp.zeros_like(scale)
    H = convex(jnp.nan_to_num(curvature(cost, zero, zero + 0.7 * eps**0.15)))
    tilt = jnp.nan_to_num(slope(cost, zero, zero + eps**0.33))
    unit = jnp.where(jnp.trace(H) > 0, jnp.trace(H), 1)
    # Modes that the cost ignores must settle too, and no input may be quite free.
    H = H / unit + eps**0.75 * jnp.eye(size + m, dtype=H.dtype)
    Q, R, S = H[:size, :size], H[size:, size:], H[:size, size:]
    found = dare(model.A, model.B, Q, R, S)
    P, K = jnp.where(found.ok, found.P, Q), jnp.where(found.ok, found.K, 0)
    still = jnp.eye(size, dtype=H.dtype) - model.A + product(model.B, K)
    tilt = solve(still.T, (tilt[:size] - times(K.T, tilt[size:]))[:, None])[:, 0]
    held, moves = _held(task, model, jnp.diagonal(Q))
    return GoalRegulator(
        *(goal.x, goal.u, goal.y, model.x, model.u, model.y),
        R=unit * R / jnp.outer(model.u, model.u),
        P=unit * P / jnp.outer(model.x, model.x),
        tilt=jnp.where(found.ok, tilt / model.x, 0),
        K=K * model.u[:, None] / model.x[None],
        curvature=2 * unit * jnp.diagonal(R + product(model.B.T, P, model.B)) / model.u**2,
        held=held / model.y[None],
        moves=(moves * scale[:, None])[np.r_[:n, size : size + m]],
        ok=found.ok,
    )


def _held(task: Task, model: ScaledModel, weights: Array) -> tuple[Array, Array]:
    """The outputs that the task names; past one for each input, their mix that costs least."""
    (size, m), (n, p) = model.B.shape, (len(task.plant.states), len(model.C))
    eye = jnp.eye(size + m, dtype=model.A.dtype)
    still = jnp.concatenate([model.A, model.B], 1) - eye[:size]
    still *= reciprocal(root(jnp.sum(still**2, 1)))[:, None]
    basis = jnp.linalg.svd(lax.stop_gradient(still))[2][size:]
    along = jnp.linalg.pinv(jnp.concatenate([still, basis]))[:, size:]
    if task.output_cost is None:
        weights = times(model.C**2, weights)
    else:

        def cost(away: Array) -> Array:
            return task.stage_cost(along[:n, 0], task.goal.u, task.goal.y + away * model.y, None)

        weights = jnp.abs(jnp.diagonal(curvature(cost, 0 * model.y, jnp.full_like(model.y, 0.01))))
    if task.named is not None:
        named = task.named.sum(0)
        named = named[-p:] + times(model.C[:, :n] ** 2, named[:n])
        weights = jnp.where(named.any(), named * (weights + 1e-3 * weights.max()), weights)
    outputs = product(model.C, along[:size])
    held = outputs.T * (weights * reciprocal(weights.max()))[None]
    return held, product(along, jnp.linalg.pinv(product(held, outputs), rtol=1e-6))


def _estimator(task: Task, model: ScaledModel, starts: Array, offset_free: bool) -> Estimator:
    """The plant's own noise may be none, so some is assumed: 3% of the input, 0.3% of a sensor."""
    plant, n = task.plant, len(task.plant.states)
    A, B, C, x = model.A[:n, :n], _acting(plant, model), model.C[:, :n], model.x[:n]
    own, sensor = (
        a.astype(x.dtype) for a in (plant.signals.process_noise, plant.signals.sensor_noise)
    )
    eye, level = jnp.eye(n, dtype=x.dtype), 1e-4 if own.any() and plant.data is None else 0.03
    pace = root(jnp.sum((A - eye) ** 2, 1) + jnp.sum(B**2, 1)) + 1 / task.horizon
    process = jnp.concatenate(
        [jnp.diag(root((own / x) ** 2 + (level * pace / 10) ** 2)), level * B], 1
    )
    sensor = jnp.where(sensor > 0, sensor / model.y, 0.003)
    angles = plant.signals.state_angles
    away = wrap(starts - starts[:1], angles[None])
    mean = starts[0] + away.mean(0)
    spread = (away - away.mean(0)[None]).T / (x[:, None] * len(away) ** 0.5)
    first = triangular(jnp.concatenate([spread, (0.3 if plant.starts is None else 0.01) * eye], 1))
    units = jnp.concatenate([model.u, x, model.y])
    offsets = jnp.zeros((len(units), 0), x.dtype)
    if offset_free:
        V = jnp.diag(sensor**2)
        steady = dare(A.T, C.T, product(process, process.T), V)
        # Where the state is measured, its estimate should agree with the sensors.
        ranks = [1, 0.1, 0.01] if plant.output is None else [1, 0.01, 0.1]
        priority = np.repeat(ranks, [B.shape[1], n, len(C)]).astype(x.dtype)
        offsets, surprise = offsets_to_estimate(A, B, C, steady.K.T, priority)
        # A random walk that lets the estimate follow a step within a tenth of an episode, unless
        # it would then be larger than is likely. Noisy sensors leave less room for a sensor bias.
        drift = solve(surprise, jnp.linalg.cholesky(product(C, steady.P, C.T) + V))
        drift *= min(0.3, 20 / task.horizon)
        others = 0.01 if plant.signals.sensor_noise.any() else 0.03
        likely = jnp.where(offsets[: B.shape[1]].any(0), 0.03, others)
        drift /= jnp.maximum(1, root(task.horizon * jnp.sum(drift**2, 1)) / likely)[:, None]
        process, first = (jax.scipy.linalg.block_diag(M, drift) for M in (process, first))
        x, mean = jnp.pad(x, (0, len(C)), constant_values=1), jnp.pad(mean, (0, len(C)))
    exact = plant.output is None and not (offset_free or plant.signals.sensor_noise.any())
    return Estimator(
        offsets * units[:, None],
        triangular(process) * x[:, None],
        sensor * model.y,
        mean,
        first * x[:, None],
        jnp.concatenate([task.goal.x[None], starts[: _EXAMPLES - 1]]),
        exact,
    )


def _acting(plant: Plant, model: ScaledModel) -> Array:
    """The effect of the input that acts, whenever it was sent."""
    n, m, delay = len(plant.states), len(plant.inputs), plant.signals.delay_steps
    return model.A[:n, n + (delay - 1) * m : n + delay * m] if delay else model.B[:n]


@jit(brief=True)
def design(task: Task, offset_free: bool) -> tuple[GoalRegulator, Estimator]:
    task = cast(task, default_float())
    starts = drawing.draw(task, jax.random.key(0), 128, default_float()).x0
    model = scaled_model(task, starts)
    return _regulator(task, model), _estimator(task, model, starts, offset_free)


@jit(brief=True)
def _slopes(plant: Plant, points: Array) -> Array:
    n = len(plant.states)
    return jax.vmap(jax.jacfwd(lambda z: plant.f(z[:n], z[n:])))(points)


def planning_plant(task: Task, horizon: int) -> Plant:
    """The plant with a fixed integration that is accurate over a plan; exact, if it is linear."""
    plant, u = task.plant, task.goal.u
    if (
        plant.integrator is None
        or plant.integrator.substeps
        or not (is_eager() and is_concrete(task))
    ):
        return plant
    goal = np.concatenate([task.goal.x, u])
    points = goal + np.random.default_rng(0).normal(size=(4, len(goal))) * (1 + np.abs(goal))
    slopes = np.asarray(_slopes(plant, points))
    tolerance = 1e-8 if np.allclose(slopes, slopes[:1], 1e-12, 0) else 10 * TOLERANCE
    resting: Any = as_policy(jax.tree_util.Partial(_constant, u), plant)
    return calibrated(changed(task, horizon=min(horizon, 500)), resting, tolerance)


def _constant(u: Array, y: Array) -> Array:
    return u


def as_sampled(plant: Plant, z: Array) -> sampled.Sampled:
    """A planner's state as the plant's state and its held inputs."""
    n = len(plant.states)
    return sampled.Sampled(z[:n], z[n:].reshape(plant.signals.held, len(plant.inputs)))


def as_vector(state: sampled.Sampled) -> Array:
    return jnp.concatenate([state.x, state.held.ravel()])
