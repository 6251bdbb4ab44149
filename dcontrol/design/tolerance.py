"""What "settled" means on a task. It never depends on the policy that is being judged."""

import contextlib
import dataclasses
from typing import NamedTuple

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jaxtyping import Float

from ..errors import Error
from ..model import episodes as drawing
from ..model.signals import wrap
from ..model.task import Task
from ..runtime.arrays import Array, is_concrete
from ..runtime.jit import jit
from ..runtime.precision import default_float
from ..runtime.trees import changed
from .local_design import LocalDesign, filter_gain, local_design, lqg_loop
from .scales import scaled_model

_SHARE = 0.02
_DEVIATIONS = 5.0
_MOST_STATES = 64
_MOST_DELAY = 16
"""Beyond these the local design would take longer than the evaluation."""


class Settling(NamedTuple):
    """How large each state gets, and how near its goal it must stay."""

    size: Float[Array, " n"]
    tolerance: Float[Array, " n"]
    nudges: bool
    """Whether some starts may lie on their goals."""


def is_on_goal(away: Float[Array, "k n"], size: Float[Array, " n"]) -> Array:
    return (abs(away) <= 1e-6 * size[None]).all(1)


@jit(brief=True)
def _distances(task: Task) -> Array:
    """How far some starts are from their goals, in each state."""
    episodes = drawing.draw(task, jax.random.key(0), 256, default_float())
    away = episodes.x0 - drawing.goals(task, episodes).x
    return jnp.abs(wrap(away, task.plant.signals.state_angles[None]))


@jit(brief=True)
def _open_loop_size(task: Task) -> Array:
    starts = drawing.draw(task, jax.random.key(0), 256, default_float()).x0
    return scaled_model(task, starts).x[: len(task.goal.x)]


def _forced_by_noise(design: LocalDesign, horizon: int) -> np.ndarray:
    """Each scaled state's standard deviation under the local LQG controller."""
    model = design.model
    if not (model.process.any() or model.sensor.any()):
        return np.zeros(len(model.A))
    L = filter_gain(design, horizon)[1]
    kept, sensed = np.eye(len(L)) - L @ model.C, L * model.sensor @ L.T
    closed, noise = lqg_loop(design, kept, sensed, model.process)
    if np.abs(np.linalg.eigvals(closed)).max() >= 1:
        return np.zeros(len(model.A))
    return np.sqrt(np.abs(np.diag(scipy.linalg.solve_discrete_lyapunov(closed, noise))))


def _local(task: Task) -> tuple[np.ndarray, np.ndarray] | None:
    """Each state's peak under the local LQR and its deviation under noise, if those exist."""
    n = len(task.goal.x)
    if n > _MOST_STATES or not is_concrete(task):
        return None
    try:
        design = local_design(task, integral=False)
        scale = design.model.x_scale[:n]
        return scale, scale * _forced_by_noise(design, task.horizon)[:n]
    except Error:
        return None


def settling(task: Task) -> Settling:
    """By default 2% of each state's size, and the 5 standard deviations that noise forces on it."""
    signals = task.plant.signals
    short = dataclasses.replace(signals, delay_steps=min(signals.delay_steps, _MOST_DELAY))
    task = changed(task, plant=dataclasses.replace(task.plant, signals=short))
    with jax.core.eval_context() if is_concrete(task) else contextlib.nullcontext():
        return _settling(task)


def _settling(task: Task) -> Settling:
    away, signals = _distances(task), task.plant.signals
    xp = np if is_concrete(away) else jnp
    away = xp.asarray(away)
    farthest = away.max(0)
    if (
        task.tolerance is not None
        and xp is np
        and (away > 1e-9 * (1 + np.abs(task.goal.x))).any(1).all()
    ):
        return Settling(farthest, task.tolerance, False)
    peak, deviation = _local(task) or (_open_loop_size(task), signals.process_noise)
    size = xp.maximum(farthest, xp.asarray(peak))
    size = xp.where(signals.state_angles, xp.minimum(size, np.pi), size)
    tolerance = _SHARE * size + _DEVIATIONS * deviation
    on_goal = xp is jnp or bool(is_on_goal(away, size).any())
    return Settling(size, tolerance if task.tolerance is None else task.tolerance, on_goal)
