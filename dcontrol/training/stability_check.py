"""The exact stability check that training runs on its candidates, at a few equilibria."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from .. import tuning
from ..analysis.equilibrium import warmed_up
from ..analysis.linearization import Linearized
from ..analysis.margins.case import fast_mode_radius, judged, linear_loop
from ..analysis.margins.case_result import FIGURES, Case
from ..analysis.margins.judge import tester
from ..analysis.margins.result import Margins
from ..analysis.margins.worst_case import equilibrium_of, loop_of
from ..design.local_design import LocalDesign
from ..errors import InputError
from ..model import episodes as drawing
from ..model.policy import Policy
from ..model.policy_snapshot import as_policy, snapshot_of
from ..model.requirements import AT_LEAST, OF_MARGINS, missing, only, tightened
from ..model.task import Episode, Task
from ..model.trim import Equilibrium, why_not_held
from ..model.user_policy import PolicyLike
from ..runtime.arrays import Array, cast
from ..runtime.trees import take
from ..runtime.user_code.snapshot import Mode
from .requirements import Requirements, Shortfall
from .stability_loss import OperatingPoints


class Stability(NamedTuple):
    """Of the linearised loops. `points` has a row for each step of an epoch."""

    points: OperatingPoints
    stable: bool
    shortfall: Shortfall
    wanting: float
    """The largest share that is lacking of any margin with its headroom; above 1 if unstable."""
    crossover: float
    """The highest frequency at which a loop's gain is 1, in radians a sample; 0 if none."""
    decay: float
    """The rate of the slowest mode, per sample; 0 if unstable."""


class StabilityCheck:
    """Checks a policy at the nominal plant, and at some ends of `vary` and `references`."""

    def __init__(self, task: Task, requirements: Requirements, design: LocalDesign) -> None:
        self.task, self.requirements, self._design = task, requirements, design
        self._scale = design.model.x_scale[: len(task.goal.x)]
        self._wanted = only(OF_MARGINS, requirements.wanted)
        reference = None if task.references is None else task.goal.y
        nominal: dict[str, Array] = {
            k: np.clip(v, task.vary[k].low, task.vary[k].high) for k, v in task.nominal().items()
        }
        self._cases = [self._with_goal(Episode(task.goal.x, nominal, reference))]
        if drawing.goal_moves(task):
            corners = drawing.corners(task)
            cases = [self._with_goal(take(corners, i)) for i in range(len(corners.x0))]
            picks = np.linspace(0, len(cases) - 1, tuning.MOST_CORNERS).round().astype(int)
            self._cases += [cases[i] for i in np.unique(picks)]
        self._hardest = 0

    def _with_goal(self, episode: Episode) -> tuple[Episode, Equilibrium]:
        episode = jax.tree.map(np.asarray, episode)
        with jax.enable_x64(True):
            goal = take(jax.tree.map(np.asarray, drawing.goals(self.task, take(episode, None))), 0)
        if reason := why_not_held(self.task.plant, goal):
            wanted = {} if episode.reference is None else {"reference": episode.reference}
            place = ", ".join(f"{k} = {v}" for k, v in (episode.params | wanted).items())
            raise InputError(
                f"`vary` or `references` moves the goal out of reach at {place}: {reason}."
            )
        return episode, goal

    def watch(self, worst: Mapping[str, Array]) -> None:
        """From now on, also check this `Margins.worst_case`."""
        params: dict[str, Array] = {name: worst[name] for name in self.task.vary}
        episode = Episode(self.task.goal.x, params, worst.get("reference"))
        self._cases.append(self._with_goal(episode))

    def _runnable(self, policy: Policy) -> Policy:
        sizes = len(self.task.plant.outputs), len(self.task.plant.inputs)
        return snapshot_of(cast(policy, float), *sizes, Mode(only=np.dtype(float)))

    def __call__(self, policy: Policy, rng: np.random.Generator) -> Stability:
        with jax.enable_x64(True):
            policy = self._runnable(policy)
            found, loops = zip(*(self._checked(policy, *case) for case in self._cases), strict=True)
        # Every other step goes to a case that lacks margin, and the others to points beside any.
        pressing = [each for each in found if each.wanting > 0] or found
        turns = [(pressing, found)[i % 2] for i in range(tuning.EPOCH)]
        rows = [each[-1 - i // 2 % len(each)].points for i, each in enumerate(turns)]
        points = jax.tree.map(lambda *parts: np.stack(parts), *rows)
        if self._wanted and loops[0] is not None:
            points.point.vector[1::2] += self._beside(loops[0], tuning.EPOCH // 2, rng)
        return Stability(
            points,
            all(each.stable for each in found),
            Shortfall(*np.max([each.shortfall for each in found], 0).tolist()),
            max(each.wanting for each in found),
            max(each.crossover for each in found),
            min(each.decay for each in found),
        )

    def _beside(self, local: Linearized, count: int, rng: np.random.Generator) -> np.ndarray:
        """Changes of the loop's state from which it stays off its limits, and the plant linear.

        The policy's slope must keep the margins there too, or it would learn another law for all
        but a thin zone round the goal.
        """
        (low, high), u, n = self.task.plant.input_limits, local.sample.u, len(self._scale)
        size, steps = len(local.before), min(self.task.horizon, 400)
        first = np.pad(rng.normal(size=(count, n)) * self._scale, ((0, 0), (0, size - n)))
        path = np.array(
            list(itertools.accumulate(range(steps), lambda z, _: z @ local.A.T, initial=first))
        )
        inputs = path @ local.jacobian[size : size + len(u), :size].T
        reach = min(self._design.linear_range, tuning.FARTHEST_BESIDE) * self._scale
        used = np.abs(
            np.concatenate([inputs / np.minimum(high - u, u - low), path[..., :n] / reach], 2)
        )
        later = np.maximum.accumulate(used.max(2)[::-1])[::-1]
        at = (rng.random(count) ** 2 * steps / 2).astype(int), np.arange(count)
        return np.nan_to_num(path[at] * (rng.random(count) / (later[at] + 1e-300))[:, None])

    def wanting(self, policy: Policy, enough: float) -> tuple[float, float]:
        """`Stability.wanting` and `.decay`, or of as many cases as show more than `enough` wanting.

        It is for one thread only.
        """
        most, decay, count = -math.inf, math.inf, len(self._cases)
        with jax.enable_x64(True):
            policy = self._runnable(policy)
            for i in (self._hardest + np.arange(count)) % count:
                found = self._checked(policy, *self._cases[i])[0]
                decay = min(decay, found.decay)
                if found.wanting > most:
                    most, self._hardest = found.wanting, i
                if most > enough:
                    break
        return most, decay

    def _checked(
        self, policy: Policy, episode: Episode, goal: Equilibrium
    ) -> tuple[Stability, Linearized | None]:
        system, found = equilibrium_of(self.task, policy, episode, goal)
        lost = self.requirements.shortfall(
            {k: 0 if k in AT_LEAST else math.inf for k in self._wanted}
        )
        if not (
            found is not None
            and np.isfinite(found.local.jacobian).all()
            and self.is_near(found.point.vector[: len(goal.x)] - goal.x)
        ):
            points = OperatingPoints(episode, warmed_up(system, goal.x, goal.u), self._angles(()))
            return Stability(points, False, lost, 3.0, 0.0, 0.0), None
        loop = linear_loop(system.plant, found.local, found.basis)
        case = Case((loop,), fast_mode_radius=fast_mode_radius(system.plant, policy, found))
        if not case.stable:
            points = OperatingPoints(episode, found.point, self._angles(()))
            return Stability(points, False, lost, 3 - 1 / case.spectral_radius, 0.0, 0.0), None
        figures = {name: FIGURES[name](case) for name in self._wanted}
        aims = {k: tightened(k, v, tuning.MARGIN_HEADROOM) for k, v in self._wanted.items()}
        channels, dt = loop.inputs if self._wanted else (), system.plant.dt
        crossovers = [c.frequency * dt for own in channels for c in own.phase_crossings]
        marks = [
            c.frequency * dt for own in channels for c in own.gain_crossings if 0.1 < c.factor < 10
        ]
        marks = [*crossovers, *(own.disk_frequency * dt for own in channels), *marks]
        return Stability(
            OperatingPoints(episode, found.point, self._angles(marks)),
            True,
            self.requirements.shortfall(figures),
            max((missing(name, figures[name], aims[name]) for name in aims), default=0.0),
            max(crossovers, default=0.0),
            -math.log(case.spectral_radius + 1e-9),
        ), found.local

    def _angles(self, marks: Sequence[float]) -> np.ndarray:
        """Frequencies round these marks, and the others spread over all that an episode shows."""
        near = np.outer(marks[: tuning.FREQUENCIES // 6], [0.93, 1, 1.07]).ravel()
        spread = np.geomspace(0.3 / self.task.horizon, np.pi, tuning.FREQUENCIES - len(near))
        return np.clip(np.r_[near, spread], 1e-3 / self.task.horizon, np.pi)

    def tested(self, policy: PolicyLike) -> Shortfall:
        """What the gain and the delay lack in the nonlinear loop."""
        if not self._wanted.keys() & {"gain_db", "delay"}:
            return Shortfall()
        with jax.enable_x64(True):
            policy = cast(as_policy(policy, self.task.plant), float)
            cases = [
                judged(
                    loop_of(self.task, policy, episode),
                    *map(np.asarray, (goal.x, goal.u)),
                    episode=episode,
                )
                for episode, goal in self._cases
            ]
            found = Margins(cases, functools.partial(tester, self.task, policy, cases))
            # Other starts and cases than these can be a little worse.
            both = {k: (getattr(found, k), getattr(found.local, k)) for k in ("gain_db", "delay")}
            lesser = {k: a / tuning.MARGIN_HEADROOM for k, (a, b) in both.items() if a < b}
            return self.requirements.shortfall({k: b for k, (_, b) in both.items()} | lesser)

    def is_near(self, offset: Array) -> bool:
        """Whether an equilibrium that is this far off still counts as the goal's."""
        return bool(np.all(np.abs(offset) < tuning.SAME_EQUILIBRIUM * self._scale))
