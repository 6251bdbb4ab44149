"""One training run: prepare the search, see it through, and judge what it found."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import numpy as np

from ..analysis.case import derivative_gain
from ..analysis.margins import margins
from ..eager import cast, default_float
from ..errors import Error, InputError
from ..model.episodes import require_goal
from ..model.policy import as_given, as_policy
from ..model.task import Task
from ..policies.latent_lqr import LatentLQR
from ..policies.local_design import local_design
from ..simulation import cores
from ..simulation.evaluate import judge
from ..simulation.program import compile
from .candidate import Context, Snapshot
from .checkpoints import Checkpoints
from .coordinates import Trainable
from .inspection import Inspector
from .look import memory_needed
from .problem import fits_float32, problem_for
from .run import Run
from .search import Report, Search

_FAST_MODE_RADIUS = 0.95
_MOST_BYTES = 4e9


@dataclass(frozen=True)
class Options:
    """The keywords of `train` that all its runs share."""

    required: dict[str, float]
    stabilize: bool
    fast_mode_penalty: bool
    effort: float


class Session:
    """Making one checks all that can be checked before the long work."""

    def __init__(
        self, task: Task, policy: Any, seed: int, options: Options, folder: Path | None
    ) -> None:
        self._task, self._seed, self._options = task, seed, options
        self.checkpoints, self._design = Checkpoints(folder), local_design(task, integral=False)
        if options.stabilize:
            require_goal(task)
            if self._design.obstacle:
                raise InputError(self._design.obstacle)
        self._start = as_policy(
            LatentLQR(task, seed=seed) if policy is None else policy, task.plant
        )
        if not any(map(eqx.is_inexact_array, jax.tree.leaves(self._start))):
            raise InputError("`policy` has no arrays to train. Hold them in an Equinox module.")
        if (needed := memory_needed(task, self._start)) > _MOST_BYTES:
            raise InputError(
                f"A `horizon` of {task.horizon} steps would take about {needed / 1e9:.0f} GB to "
                f"train on, and {_MOST_BYTES / 1e9:.0f} GB is the limit. Shorten it or raise `dt`."
            )
        self._required = dict(options.required)
        if derivative_gain(self._start) is None:
            self._required.pop("fast_mode_radius", None)
        elif options.stabilize and options.fast_mode_penalty:
            self._required.setdefault("fast_mode_radius", _FAST_MODE_RADIUS)
        scale = self._design.model.x_scale[: len(task.goal.x)]
        self._inspector = Inspector(task, self._required, scale) if options.stabilize else None

    def run(self, report: Report) -> Run:
        """The result. After Ctrl-C it is the best so far, and is marked as interrupted."""
        design, options = self._design, self._options
        program = compile(self._task, self._start)
        problem = problem_for(program.task, design, self._seed, options.stabilize)
        wide = default_float() == np.float64 or not fits_float32(problem, design.pace)
        with jax.enable_x64(wide):
            problem = cast(problem, default_float())
            context = Context(
                problem, design, self._inspector, self.checkpoints, program.side_by_side
            )
            search = Search(context, self._seed, options.effort, report)
            try:
                return self._searched(search)
            except KeyboardInterrupt:
                if not search.has_begun:
                    raise
                return dataclasses.replace(self._concluded(search.best, search), interrupted=True)
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                if jax.process_count() == 1 or isinstance(error, Error):
                    raise
                raise Error(
                    "Training stopped, most likely because another process has died. Start all "
                    f"again with the same `out` to resume. The cause: {error}"
                ) from error

    def _searched(self, search: Search) -> Run:
        best = search.run(Trainable.of(self._start, self._design))
        run = self._concluded(best, search)
        for _ in range(2):
            # The search over `vary` can find a case between those that training has watched.
            found = run.margins if best.acceptable else None
            missed = found.shortfalls(**self._required) if found else []
            if self._inspector is None or not (missed and missed[0].params):
                break
            self._inspector.watch(missed[0].params)
            best = search.again()
            run = self._concluded(best, search)
        return run

    def _concluded(self, best: Snapshot, search: Search) -> Run:
        task, policy = self._task, as_given(best.trainable.finished())
        jobs = [
            lambda: judge(task, policy, 1000, 2**31 + self._seed),
            lambda: margins(task, policy) if task.goal.ok else None,
        ]
        (evaluation, response, goals), found = cores.each(lambda job: job(), jobs)
        problems = [short.message for short in found.shortfalls(**self._required)] if found else []
        inspector = self._inspector
        if inspector and found and found.offset is not None and not inspector.is_near(found.offset):
            problems.append(f"The loop is not stable at the goal: it rests {found.offset} away")
        history = {name: np.array([row[name] for row in best.history]) for name in best.history[0]}
        outcome = (evaluation, found, tuple(problems), response, goals, best.fit)
        return Run(policy, history, *outcome, search.diverged, self._seed)
