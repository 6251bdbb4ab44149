"""What "settled" means on a task. It never depends on the policy that is being judged."""

import dataclasses
from typing import NamedTuple

import jax
import jax.core
import numpy as np
from jaxtyping import Float

from ..errors import SolveError
from ..linear.dense import module
from ..linear.equations.lyapunov import stable_solution
from ..model.signals import wrap
from ..model.task import Task
from ..runtime.arrays import Array, cast, is_concrete
from ..runtime.jit import jit
from ..runtime.precision import default_float
from ..runtime.trees import changed
from .local_design import filter_gain, lqg_loop, regulator, scaled_model
from .local_model import EPISODES, LocalModel, jacobians, open_loop_model, sample_episodes
from .sizes import current_module, sqrt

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
    return module(away, size).all(abs(away) <= 1e-6 * size[None], 1)


def _forced_by_noise(model: LocalModel, horizon: int) -> Float[Array, " n"]:
    """Each scaled state's standard deviation under the local LQG controller, if there is one."""
    xp, design = module(model.A), regulator(model, horizon)
    try:
        L = filter_gain(design, horizon)[1]
    except SolveError:
        return sqrt(np.diag(model.process))
    kept, sensed = xp.eye(len(L)) - L @ model.C, L * model.sensor[None] @ L.T
    spread = stable_solution(*lqg_loop(design, kept, sensed, model.process), True)
    return sqrt(xp.nan_to_num(abs(xp.diag(spread))))[: len(L)]


def _peaks(task: Task) -> tuple[Float[Array, " n"], Float[Array, " n"]]:
    """Each state's peak under the local LQR, and its standard deviation under noise."""
    n, signals = len(task.goal.x), task.plant.signals
    if n > _MOST_STATES:
        return open_loop_model(task, *jacobians(task)).x_scale[:n], signals.process_noise
    model, _ = scaled_model(task, *jacobians(task))
    if not (signals.process_noise.any() or signals.sensor_noise.any()):
        return model.x_scale[:n], np.zeros(n)
    return model.x_scale[:n], (model.x_scale * _forced_by_noise(model, task.horizon))[:n]


_traced_peaks = jit(_peaks)


def settling(task: Task) -> Settling:
    """By default 2% of each state's size, and the 5 standard deviations that noise forces on it."""
    signals = task.plant.signals
    short = dataclasses.replace(signals, delay_steps=min(signals.delay_steps, _MOST_DELAY))
    task = changed(task, plant=dataclasses.replace(task.plant, signals=short))
    if not is_concrete(task):
        return _settling(cast(task, default_float()))
    with jax.core.eval_context(), jax.enable_x64(True):
        return _settling(task)


def _settling(task: Task) -> Settling:
    xp, angles = current_module(), task.plant.signals.state_angles
    episodes, goals = sample_episodes(task, EPISODES)
    away = abs(wrap(episodes.x0 - goals.x, angles[None]))
    farthest = away.max(0)
    off_goal = xp is np and (away > 1e-9 * (1 + abs(task.goal.x))).any(1).all()
    if task.tolerance is not None and off_goal:
        return Settling(farthest, task.tolerance, False)
    peak, deviation = _peaks(task) if xp is np else _traced_peaks(task)
    size = xp.maximum(farthest, peak)
    size = xp.where(angles, xp.minimum(size, np.pi), size)
    tolerance = _SHARE * size + _DEVIATIONS * deviation
    on_goal = xp is not np or bool(is_on_goal(away, size).any())
    return Settling(size, tolerance if task.tolerance is None else task.tolerance, on_goal)
