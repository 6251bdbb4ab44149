"""The linearisation at a task's goal in units of each signal's size, under any transformation."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..linear.factors import reciprocal, root, times
from ..model.linearize import linearize
from ..model.signals import wrap
from ..model.task import Task
from .sizes import reached


class ScaledModel(NamedTuple):
    A: Array
    B: Array
    C: Array
    x: Array
    u: Array
    y: Array


def scaled_model(task: Task, starts: Array) -> ScaledModel:
    plant, goal, n = task.plant, task.goal, len(task.plant.states)
    system = linearize(plant, goal.x, goal.u)
    A, B, C = (jnp.nan_to_num(M) for M in (system.A, system.B, system.C))
    away = wrap(starts - goal.x[None], plant.signals.state_angles[None])
    spread = jnp.pad(away.T @ away / len(away), (0, len(A) - n))
    x, effect = reached(A, B, spread, min(max(len(A), task.horizon // 10), 200))
    low, high = plant.input_limits
    limited = np.isfinite(high - low)
    # An input without limits is as large as it takes to move the states by their own size.
    leverage = jnp.max(effect * reciprocal(x)[:, None], 0)
    free = jnp.where(leverage > 0, reciprocal(leverage), 1 + jnp.abs(goal.u) / 10)
    u = jnp.where(limited, np.where(limited, high - low, 0).astype(x.dtype) / 2, free)
    x = jnp.maximum(x, times(effect, u) / 10)
    x = jnp.where(np.pad(plant.signals.state_angles, (0, len(A) - n)), jnp.minimum(x, 2), x)
    x = jnp.concatenate([jnp.where(x > 0, x, 1)[:n], jnp.tile(u, plant.signals.held)])
    seen = jax.vmap(lambda x: plant.measure(x, goal.u))(starts) - goal.y[None]
    flat = root(jnp.mean(jnp.nan_to_num(seen) ** 2, 0))
    y = root(times(C**2, x**2))
    y = jnp.where(y > 1e-6 * flat, y, jnp.where(flat > 0, flat, 1))
    return ScaledModel(
        A * x[None] / x[:, None], B * u[None] / x[:, None], C * x[None] / y[:, None], x, u, y
    )
