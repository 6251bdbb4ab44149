"""A task near its goal: linear dynamics and a quadratic cost, in units of each signal's size."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

from ..model import episodes as drawing
from ..model.curvature import curvature, slope
from ..model.linearize import linearize
from ..model.signals import wrap
from ..model.task import Task
from ..model.trim import within_limits
from ..runtime.arrays import Array
from ..runtime.jit import jit


@dataclass(frozen=True)
class LocalModel:
    """`x' = A x + B u`, `y = C x`, with the stage cost `v'H v + slope'v + level` of v = (x, u).

    The state includes the inputs that the plant still holds. Deviations from the goal are divided
    by the scales, and the cost by `cost_scale`. `start` and `process` are second moments, and
    `sensor` holds each output's variance.
    """

    A: np.ndarray
    B: np.ndarray
    C: np.ndarray
    H: np.ndarray
    slope: np.ndarray
    level: float
    start: np.ndarray
    process: np.ndarray
    sensor: np.ndarray
    x_scale: np.ndarray
    u_scale: np.ndarray
    y_scale: np.ndarray
    cost_scale: float
    holding: np.ndarray
    """How far the input that holds the goal moves between episodes."""

    def rescaled(self, x: np.ndarray, u: np.ndarray) -> "LocalModel":
        """The same model, in units that are `x` and `u` times the present ones."""
        y = np.sqrt((self.C**2) @ x**2)
        y = np.where(y > 1e-100, y, 1)
        both = np.concatenate([x, u])
        H = self.H * np.outer(both, both)
        cost = float(np.trace(H[: len(x), : len(x)])) or float(np.trace(H)) or 1.0
        return LocalModel(
            self.A * x / x[:, None],
            self.B * u / x[:, None],
            self.C * x / y[:, None],
            H / cost,
            self.slope * both / cost,
            self.level / cost,
            self.start / np.outer(x, x),
            self.process / np.outer(x, x),
            self.sensor / y**2,
            self.x_scale * x,
            self.u_scale * u,
            self.y_scale * y,
            self.cost_scale * cost,
            self.holding / u,
        )


@jit(brief=True)
def _cost_terms(task: Task, steps: Array) -> tuple[Array, Array, Array]:
    n = len(task.goal.x)

    def cost(point: Array) -> Array:
        x, u = point[:n], point[n:]
        return task.stage_cost(x, u, task.plant.measure(x, u), None)

    point = jnp.concatenate([task.goal.x, task.goal.u])
    return curvature(cost, point, steps), slope(cost, point, 1e-3 * steps), cost(point)


def with_cost(model: LocalModel, task: Task) -> LocalModel:
    """The model with the cost's curvature over a twentieth of each scale, made convex."""
    n, size = len(task.goal.x), len(model.A)
    where = np.r_[:n, size : len(model.H)]
    scale = np.concatenate([model.x_scale, model.u_scale])[where]
    terms = _cost_terms(task, 0.05 * scale)
    H, tilt, level = (np.nan_to_num(np.asarray(term), posinf=0, neginf=0) for term in terms)
    values, vectors = scipy.linalg.eigh(H * np.outer(scale, scale))
    full, linear = np.zeros_like(model.H), np.zeros_like(model.slope)
    linear[where] = tilt * scale
    full[np.ix_(where, where)] = (vectors * np.maximum(values, 0)) @ vectors.T
    model = replace(model, H=full, slope=linear, level=float(level), cost_scale=1.0)
    return model.rescaled(np.ones(size), np.ones(len(model.u_scale)))


def sample_episodes(task: Task, count: int, seed: int = 0) -> tuple[Any, Any]:
    """Episodes and their goals, as NumPy arrays."""
    episodes = drawing.draw(task, jax.random.key(seed), count, float)
    return jax.tree.map(np.asarray, (episodes, drawing.goals(task, episodes)))


def first_model(task: Task) -> LocalModel:
    """The model, with scales from the starts, the limits and how the plant spreads those."""
    plant, goal = task.plant, task.goal
    system = linearize(plant, goal.x, goal.u)
    A, B, C = np.asarray(system.A), np.asarray(system.B), np.asarray(system.C)
    (size, m), n = B.shape, len(goal.x)
    episodes, goals = sample_episodes(task, 256)
    away = wrap(episodes.x0 - goals.x, plant.signals.state_angles)
    start, process = np.zeros((2, size, size))
    start[:n, :n] = away.T @ away / len(away)
    process[:n, :n] = np.diag(plant.signals.process_noise**2)
    held = goals.ok & within_limits(plant, goals.u)
    holding = np.sqrt(np.mean(np.where(held[:, None], goals.u - goal.u, 0) ** 2, 0))
    holding[holding < 1e-9 * (np.abs(goal.u) + 1e-3)] = 0

    low, high = plant.input_limits
    room = np.where(np.isfinite(high - low), (high - low) / 2, 0)
    spread, pushed = start + process, B * np.maximum(room / 4, holding)
    if not (spread.any() or pushed.any()):
        pushed = B * np.maximum(np.abs(goal.u) / 10, 1e-2)
    damped = A / max(1, np.abs(scipy.linalg.eigvals(A)).max())
    reached, effect, response = np.diag(spread), np.zeros((size, m)), B
    for _ in range(min(max(size, task.horizon // 10), 200)):
        spread = damped @ spread @ damped.T + pushed @ pushed.T
        reached, effect = np.maximum(reached, np.diag(spread)), effect + np.abs(response)
        response = damped @ response
    x = np.sqrt(reached)
    # An input without limits is as large as it takes to move the states by their own size.
    leverage = (effect[:n] / np.where(x > 0, x, np.inf)[:n, None]).max(0)
    u = np.where(room > 0, room, 1 / np.where(leverage > 0, leverage, 1))
    x = np.where(x > 0, x, effect @ u)
    x[n:] = np.tile(u, plant.signals.held)
    ones = (np.ones(size), np.ones(m), np.ones(len(C)))
    sensor = plant.signals.sensor_noise**2
    no_cost = (np.zeros((size + m,) * 2), np.zeros(size + m), 0.0)
    raw = LocalModel(A, B, C, *no_cost, start, process, sensor, *ones, 1.0, holding)
    return with_cost(raw.rescaled(np.where(x > 0, x, 1), u), task)
