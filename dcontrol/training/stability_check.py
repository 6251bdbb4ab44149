"""The exact stability check that training runs on its candidates, at a few equilibria."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np

from .. import tuning
from ..analysis.equilibrium import warmed_up
from ..analysis.margins.case import fast_mode_radius, linear_loop
from ..analysis.margins.result import MEASURES, Case
from ..analysis.margins.worst_case import equilibrium_of
from ..errors import InputError
from ..model import episodes as drawing
from ..model.policy import Policy
from ..model.policy_snapshot import snapshot_of
from ..model.task import Episode, Task
from ..model.trim import Equilibrium, why_not_held
from ..runtime.arrays import Array, cast
from ..runtime.trees import take
from ..runtime.user_code.snapshot import Mode
from .stability_loss import OperatingPoints


class Stability(NamedTuple):
    points: OperatingPoints
    stable: bool
    shortfall: float
    """The largest share of a requirement that is missing."""


class StabilityCheck:
    """Checks a policy at the nominal plant, and at some ends of `vary` and `references`."""

    def __init__(self, task: Task, required: dict[str, float], scale: np.ndarray) -> None:
        self._task, self.required, self._scale = task, required, scale
        reference = None if task.references is None else task.goal.y
        nominal = {
            name: np.clip(task.plant.params[name], *jax.tree.leaves(ends))
            for name, ends in task.vary.items()
        }
        self._cases = [self._with_goal(Episode(task.goal.x, nominal, reference))]
        if drawing.goal_moves(task):
            corners = drawing.corners(task)
            cases = [self._with_goal(take(corners, i)) for i in range(len(corners.x0))]
            picks = np.linspace(0, len(cases) - 1, tuning.MOST_CORNERS).round().astype(int)
            self._cases += [cases[i] for i in np.unique(picks)]

    def _with_goal(self, episode: Episode) -> tuple[Episode, Equilibrium]:
        episode = jax.tree.map(np.asarray, episode)
        with jax.enable_x64(True):
            goal = take(jax.tree.map(np.asarray, drawing.goals(self._task, take(episode, None))), 0)
        if reason := why_not_held(self._task.plant, goal):
            wanted = {} if episode.reference is None else {"reference": episode.reference}
            place = ", ".join(f"{k} = {v}" for k, v in (episode.params | wanted).items())
            raise InputError(
                f"`vary` or `references` moves the goal out of reach at {place}: {reason}."
            )
        return episode, goal

    def watch(self, worst: Mapping[str, Array]) -> None:
        """From now on, also check this `Margins.worst_case`."""
        params: dict[str, Array] = {name: worst[name] for name in self._task.vary}
        episode = Episode(self._task.goal.x, params, worst.get("reference"))
        self._cases.append(self._with_goal(episode))

    def __call__(self, policy: Policy) -> Stability:
        sizes = len(self._task.plant.outputs), len(self._task.plant.inputs)
        with jax.enable_x64(True):
            policy = snapshot_of(cast(policy, float), *sizes, Mode(only=np.dtype(float)))
            found = [self._checked(policy, *case) for case in self._cases]
        # The count of rows stays fixed, so that watching one more case compiles nothing.
        count = 1 if len(found) == 1 else tuning.MOST_CASES
        rows = [found[-1 - i % len(found)].points for i in range(count)]
        points = jax.tree.map(lambda *parts: np.stack(parts), *rows)
        stable, shortfall = all(c.stable for c in found), max(c.shortfall for c in found)
        return Stability(points, stable, shortfall if stable or not self.required else math.inf)

    def _checked(self, policy: Policy, episode: Episode, goal: Equilibrium) -> Stability:
        system, found = equilibrium_of(self._task, policy, episode, goal)
        if not (
            found is not None
            and np.isfinite(found.local.jacobian).all()
            and self.is_near(found.point.vector[: len(goal.x)] - goal.x)
        ):
            return Stability(OperatingPoints(episode, warmed_up(system, goal.x, goal.u)), False, 0)
        case, missing = Case((linear_loop(system.plant, found.local, found.basis),)), [0.0]
        for name, wanted in self.required.items():
            if name not in MEASURES:
                missing.append(min(1, fast_mode_radius(system.plant, policy, found) - wanted))
            elif wanted:
                missing.append(1 - MEASURES[name](case) / wanted)
        return Stability(OperatingPoints(episode, found.point), case.stable, max(missing))

    def is_near(self, offset: Array) -> bool:
        """Whether an equilibrium that is this far off still counts as the goal's."""
        return bool(np.all(np.abs(offset) < tuning.SAME_EQUILIBRIUM * self._scale))
