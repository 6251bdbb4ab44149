"""One training run: prepare the search, see it through, and judge what it found."""

import contextlib
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import numpy as np

from .. import memory
from ..analysis.case import derivative_gain
from ..analysis.margins import margins
from ..design.local_design import local_design
from ..eager import cast, default_float
from ..errors import Error, InputError
from ..model.episodes import require_goal
from ..model.policy import prepared
from ..model.task import Task
from ..model.user_policy import as_given, as_policy
from ..policies.derivative import unwrapped
from ..policies.latent_lqr import LatentLQR, shows_pictures
from ..policies.learned import LinearObserver
from ..policies.sketch import Sketch
from ..simulation import cores
from ..simulation.evaluate import judge
from ..simulation.program import compile
from .candidate import Context, History, Snapshot
from .checkpoints import Checkpoints
from .coordinates import Trainable
from .focus import focused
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
        self.checkpoints, self._folder = Checkpoints(folder), folder
        policy = LatentLQR(task, seed=seed) if policy is None and shows_pictures(task) else policy
        if isinstance(getattr(unwrapped(policy), "encoder", None), LinearObserver):
            raise InputError(
                "`policy` comes from fit_latent, so its latent state is not this plant's. `train` "
                "cannot go on with it. Leave `policy` out, or fit again on more logs."
            )
        self._sketch = _sketch_for(task, policy)
        plain = task if self._sketch is None else self._sketch.task
        self._design = local_design(plain, integral=False)
        if options.stabilize:
            require_goal(task)
            if obstacle := (self._sketch and self._sketch.obstacle) or self._design.obstacle:
                raise InputError(obstacle)
        self._start: Any = as_policy(
            LatentLQR(task, seed=seed) if policy is None else policy, task.plant
        )
        if not any(map(eqx.is_inexact_array, jax.tree.leaves(self._start))):
            raise InputError("`policy` has no arrays to train. Hold them in an Equinox module.")
        most = min(_MOST_BYTES, memory.limit())
        if (needed := memory_needed(task, self._start)) > most:
            raise InputError(
                f"A `horizon` of {task.horizon} steps would take about {needed / 1e9:,.1f} GB to "
                f"train on, and {most / 1e9:.2g} GB is the limit. Shorten it or raise `dt`."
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
        start, history = self._start, ()
        if self._sketch is not None:
            start, history = self._prepared(self._sketch, report)
        with self._searching(start, report, self._sketch is not None) as search:
            try:
                return self._searched(search, start, history)
            except KeyboardInterrupt:
                if not search.has_begun:
                    raise
                run = self._concluded(search.best, search, history)
                return dataclasses.replace(run, interrupted=True)

    def _prepared(self, sketch: Sketch, report: Report) -> tuple[Any, History]:
        """A policy on pictures that knows its way: it is found on readings, which cost little."""
        seed, options, blind = self._seed, self._options, self._start.with_lens(None)
        rehearsal = Session(sketch.task, blind, seed, options, self._folder)
        with rehearsal._searching(blind, report, True) as search:
            best = search.run(Trainable.of(blind, self._design))
            blind = prepared(best.trainable.finished())
        report("Focusing", 0.0, best)
        lens = focused(sketch, blind, self._start.lens, seed, options.effort, self.checkpoints)
        return blind.with_lens(lens), best.history

    @contextlib.contextmanager
    def _searching(self, start: Any, report: Report, on_readings: bool) -> Iterator[Search]:
        """A new search, with JAX in the precision that it needs."""
        design, options = self._design, self._options
        program = compile(self._task, start)
        problem = problem_for(program.task, design, self._seed, options.stabilize)
        if self._sketch is not None:
            slack = np.where(self._sketch.scenery, np.inf, problem.slack)
            problem = dataclasses.replace(problem, slack=slack)
        wide = default_float() == np.float64 or not fits_float32(problem, design.pace)
        with jax.enable_x64(wide):
            problem = cast(problem, default_float())
            context = Context(
                problem,
                design,
                self._inspector,
                self.checkpoints,
                program.side_by_side,
                on_readings,
            )
            try:
                yield Search(context, self._seed, options.effort, report)
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                if jax.process_count() == 1 or isinstance(error, Error):
                    raise
                raise Error(
                    "Training stopped, most likely because another process has died. Start all "
                    f"again with the same `out` to resume. The cause: {error}"
                ) from error

    def _searched(self, search: Search, start: Any, earlier: History) -> Run:
        trainable = Trainable.of(start, self._design)
        best = search.run(trainable) if self._sketch is None else search.adapt(trainable)
        run = self._concluded(best, search, earlier)
        for _ in range(2):
            # The search over `vary` can find a case between those that training has watched.
            found = run.margins if best.acceptable else None
            missed = [] if found is None else found.shortfalls(**self._required)
            if self._inspector is None or not (missed and missed[0].params):
                break
            self._inspector.watch(missed[0].params)
            best = search.again()
            run = self._concluded(best, search, earlier)
        return run

    def _concluded(self, best: Snapshot, search: Search, earlier: History) -> Run:
        task, policy = self._task, as_given(best.trainable.finished())
        jobs = [
            lambda: judge(task, policy, 1000, 2**31 + self._seed),
            lambda: margins(task, policy) if task.goal.ok else None,
        ]
        (evaluation, response, goals), found = cores.each(lambda job: job(), jobs)
        shortfalls = [] if found is None else found.shortfalls(**self._required)
        problems, inspector = [short.message for short in shortfalls], self._inspector
        offset = None if found is None else found.offset
        if inspector and offset is not None and not inspector.is_near(offset):
            problems.append(f"The loop is not stable at the goal: it rests {offset} away")
        done = earlier[-1]["step"] if earlier else 0
        rows = [*earlier[:-1], *(row | {"step": done + row["step"]} for row in best.history)]
        history = {name: np.array([row[name] for row in rows]) for name in rows[0]}
        outcome = (evaluation, found, tuple(problems), response, goals, best.fit)
        return Run(policy, history, *outcome, search.diverged, self._seed)


def _sketch_for(task: Task, policy: Any) -> Sketch | None:
    """The task as the policy's lens reads it, if it has one."""
    core = unwrapped(policy)
    if not isinstance(core, LatentLQR) or core.lens is None:
        return None
    if core is not policy:
        raise InputError("A derivative of pixels cannot be trained. Train the latent LQR alone.")
    sketch = Sketch.of(task)
    if sketch.task.plant.outputs != core.frame.outputs:
        raise InputError(
            f"`policy` reads {core.frame.outputs} from its pictures, but this task's show "
            f"{sketch.task.plant.outputs}. Make a new policy for it."
        )
    return sketch
