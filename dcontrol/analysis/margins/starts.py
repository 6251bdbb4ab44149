"""Where the runs that test a loop's margins start: states of every size, in several cases."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from ...design.tolerance import settling
from ...model import episodes as drawing
from ...model.linearize import local_jacobians
from ...model.plant import Plant
from ...model.policy import Policy
from ...model.signals import wrap
from ...model.task import Episode, Task
from ...runtime.trees import take
from .case_result import Case

_SIZES = np.array([1, 1, 1, 1, 1, 1, 1, 1, 0.6, 0.6, 0.35, 0.2, 0.1, 0.04, 0.02, 0.01])
"""The shares of the way from the equilibrium to a start, for a case that sets a margin."""

_DRAWN = 256


class Starts(NamedTuple):
    """`rest` is each one's equilibrium (x, u), and `steps` about how long an episode takes."""

    episodes: Episode
    rest: Float[np.ndarray, "k n+m"]
    size: Float[np.ndarray, " k"]
    steps: int
    are_the_tasks: bool


def _rows(cases: Sequence[Case]) -> tuple[list[Case], np.ndarray]:
    """A case and a size for each start: all sizes for the worst cases, and two for the others."""
    if len(cases) == 1:
        return [cases[0]] * 2 * len(_SIZES), np.tile(_SIZES, 2)
    measures = (lambda c: -c.gain[0], lambda c: c.gain[1], lambda c: c.delay)
    worst = [min(cases, key=lambda case, of=of: case.least(of)) for of in measures]
    others = [cases[k // 2 % len(cases)] for k in range(len(_SIZES))]
    sizes = np.concatenate([np.tile(_SIZES, 3), np.resize([1, 0.3], len(others))])
    return [case for case in worst for _ in _SIZES] + others, sizes


def _starts(cases: Sequence[Case], away: np.ndarray, steps: int, are_the_tasks: bool) -> Starts:
    """`away[i, j]` leads from the equilibrium of `_rows`' case i to a possible start j."""
    rows, sizes = _rows(cases)
    spread = np.abs(away).max(1, keepdims=True)
    reach = np.sum((away / np.where(spread > 0, spread, 1)) ** 2, 2)
    # Every other start is one of the farthest.
    turn = np.arange(len(rows))
    picks = np.where(turn % 2, turn, np.argsort(-reach, 1)[turn, turn // 2])
    rest = np.array([np.r_[c.equilibrium.x, c.equilibrium.u] for c in rows if c.equilibrium])
    x0 = rest[:, : away.shape[2]] + sizes[:, None] * away[turn, picks]
    episodes = jax.tree.map(lambda *each: np.stack(each), *(case.episode for case in rows))
    return Starts(episodes._replace(x0=x0), rest, sizes, steps, are_the_tasks)


def _box(size: int) -> np.ndarray:
    return np.random.default_rng(0).uniform(-1, 1, (_DRAWN, size))


def of_task(task: Task, cases: Sequence[Case]) -> Starts:
    x0 = np.asarray(drawing.draw(task, jax.random.key(0), _DRAWN, float).x0)
    rest = np.array([case.equilibrium.x for case in _rows(cases)[0] if case.equilibrium])
    away = wrap(x0[None] - rest[:, None], task.plant.signals.state_angles)
    if np.allclose(x0, task.goal.x, rtol=1e-9, atol=0):
        away = away + _box(x0.shape[1]) * np.asarray(settling(task).size) / 10
    return _starts(cases, away, task.horizon, True)


def of_policy(plant: Plant, policy: Policy, case: Case) -> Starts | None:
    """States whose outputs are as large as the policy expects, if it says how large that is."""
    scale, steady = policy.interface().output_scale, case.equilibrium
    if scale is None or steady is None:
        return None
    C = np.nan_to_num(np.asarray(local_jacobians(plant, steady.x, steady.u).C)) / scale[:, None]
    lengths = np.linalg.norm(C, axis=0)
    lengths = np.where(lengths > 0, lengths, 1)
    away = 3**0.5 * _box(len(scale)) @ np.linalg.pinv(C / lengths, 1e-6).T / lengths
    steps = int(np.clip(-8 / np.log(case.spectral_radius + 1e-9), 100, 2000))
    return _starts([case], take(away[None], np.zeros(2 * len(_SIZES), int)), steps, False)
