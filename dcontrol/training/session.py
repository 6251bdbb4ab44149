"""One training run: prepare the search, see it through, and judge what it found."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import equinox as eqx
import jax
import numpy as np

from .. import tuning
from ..analysis.margins.judge import margins
from ..design.local_design import local_design
from ..errors import Error, InputError
from ..model.episodes import require_goal
from ..model.policy import Policy, core_of, has_user_code
from ..model.policy_snapshot import as_policy
from ..model.task import Task, check_task
from ..model.training_hooks import Parametrization, Pretraining
from ..model.user_policy import PolicyLike, adopted, as_given
from ..policies.default import default_policy
from ..runtime import cores, memory
from ..runtime.arrays import ArrayLike, cast
from ..runtime.precision import default_float
from ..runtime.user_code.function import UserFunction
from ..simulation.evaluate import judge
from ..simulation.program import compile, may_share
from .checkpoints import Checkpoints
from .problem import fits_float32, problem_for
from .run import Run
from .search.candidate import Context, History, Iterate
from .search.schedule import Report, Search
from .stability_check import StabilityCheck
from .validation import memory_needed


@dataclass(frozen=True)
class Options:
    """The keywords of `train` that all its runs share."""

    required: dict[str, float]
    losses: Sequence[Callable[..., ArrayLike]]
    stabilize: bool
    fast_mode_penalty: bool
    effort: float


class Session:
    """Making one checks all that can be checked before the long work."""

    def __init__(
        self,
        task: Task,
        policy: PolicyLike | None,
        seed: int,
        options: Options,
        folder: Path | None,
    ) -> None:
        check_task(task)
        if options.stabilize:
            require_goal(task)
        self._task, self._seed, self._options = task, seed, options
        self.checkpoints, self._folder = Checkpoints(folder), folder
        policy = default_policy(task, seed) if policy is None else adopted(policy)
        self._pretraining = pretraining = core_of(policy).pretraining(policy, task)
        self._design = local_design(pretraining.task if pretraining else task, integral=False)
        obstacle = (pretraining and pretraining.obstacle) or self._design.obstacle
        if options.stabilize and obstacle:
            raise InputError(obstacle)
        self._start, self._snapshot = self._parametrized(policy), as_policy(policy, task.plant)
        if not any(map(eqx.is_inexact_array, jax.tree.leaves(policy))):
            raise InputError("`policy` has no arrays to train. Hold them in an Equinox module.")
        self._losses = tuple(
            UserFunction.of(loss, f"losses[{i}]", [as_given(self._start.policy)], ())
            for i, loss in enumerate(options.losses)
        )
        most = min(tuning.MOST_BYTES, memory.limit())
        if (needed := memory_needed(task, self._snapshot, self._start)) > most:
            raise InputError(
                f"A `horizon` of {task.horizon} steps would take about {needed / 1e9:,.1f} GB to "
                f"train on, and {most / 1e9:.2g} GB is the limit. Shorten it or raise `dt`."
            )
        self._required = dict(options.required)
        if policy.interface().derivative_gain is None:
            self._required.pop("fast_mode_radius", None)
        elif options.stabilize and options.fast_mode_penalty:
            self._required.setdefault("fast_mode_radius", tuning.FAST_MODE_RADIUS)
        scale = self._design.model.x_scale[: len(task.goal.x)]
        self._check = StabilityCheck(task, self._required, scale) if options.stabilize else None

    def _parametrized(self, policy: Policy) -> Parametrization:
        return core_of(policy).parametrization(policy, self._design) or Parametrization(policy)

    def run(self, report: Report) -> Run:
        """The result. After Ctrl-C it is the best so far, and is marked as interrupted."""
        start, history = self._start, ()
        if self._pretraining is not None:
            start, history = self._pretrained(self._pretraining, report)
        with self._searching(start, report, self._pretraining is not None) as search:
            try:
                return self._searched(search, start, history)
            except KeyboardInterrupt:
                if not search.has_begun:
                    raise
                run = self._concluded(search.best, search, history)
                return dataclasses.replace(run, interrupted=True)

    def _pretrained(self, first: Pretraining, report: Report) -> tuple[Parametrization, History]:
        """A start that has found its way to the goal on the surrogate task."""
        seed, options = self._seed, dataclasses.replace(self._options, losses=())
        surrogate = Session(first.task, first.policy, seed, options, self._folder)
        with surrogate._searching(surrogate._start, report, True) as search:
            best = search.run(surrogate._start)
            trained = best.parameters.finished()
        report("Transferring", 0.0, best)
        policy = first.transfer(trained, seed, options.effort, self.checkpoints.through)
        return self._parametrized(policy), best.history

    @contextlib.contextmanager
    def _searching(
        self, start: Parametrization, report: Report, estimated: bool
    ) -> Iterator[Search]:
        """A new search, with JAX in the precision that it needs."""
        design, options = self._design, self._options
        program = compile(self._task, start.policy)
        side_by_side = may_share(program.task, as_policy(start.policy, program.task.plant))
        problem = problem_for(self._task, design, self._seed, options.stabilize)
        problem = dataclasses.replace(
            problem,
            task=program.task,
            slack=np.where(
                bool(self._pretraining) and self._pretraining.ignored, np.inf, problem.slack
            ),
            losses=self._losses,
            code=self._snapshot if has_user_code(start.policy) else None,
        )
        wide = default_float() == np.float64 or not fits_float32(problem, design.pace)
        with jax.enable_x64(wide), cores.serial_blas():
            shared = (design, self._check, self.checkpoints, side_by_side, estimated)
            context = Context(cast(problem, default_float()), *shared)
            try:
                yield Search(context, self._seed, options.effort, report)
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                if jax.process_count() == 1 or isinstance(error, Error):
                    raise
                raise Error(
                    "Training stopped, most likely because another process has died. Start all "
                    f"again with the same `out` to resume. The cause: {error}"
                ) from error

    def _searched(self, search: Search, start: Parametrization, earlier: History) -> Run:
        best = search.run(start) if self._pretraining is None else search.adapt(start)
        run = self._concluded(best, search, earlier)
        for _ in range(tuning.RETRIES):
            # The search over `vary` can find a case between those that training has watched.
            found = run.margins if best.acceptable else None
            missed = [] if found is None else found.shortfalls(**self._required)
            if self._check is None or not (missed and missed[0].params):
                break
            self._check.watch(missed[0].params)
            best = search.again()
            run = self._concluded(best, search, earlier)
        return run

    def _concluded(self, best: Iterate, search: Search, earlier: History) -> Run:
        task, policy = self._task, as_given(best.parameters.finished())
        jobs = [
            lambda: judge(task, policy, tuning.FINAL_EPISODES, 2**31 + self._seed),
            lambda: margins(task, policy) if task.goal.ok else None,
        ]
        (evaluation, response, goals), found = cores.each(lambda job: job(), jobs)
        shortfalls = [] if found is None else found.shortfalls(**self._required)
        problems, offset = (
            [short.message for short in shortfalls],
            None if found is None else found.offset,
        )
        if self._check and offset is not None and not self._check.is_near(offset):
            problems.append(f"The loop is not stable at the goal: it rests {offset} away")
        done = earlier[-1]["step"] if earlier else 0
        rows = [*earlier[:-1], *(row | {"step": done + row["step"]} for row in best.history)]
        history = {name: np.array([row[name] for row in rows]) for name in rows[0]}
        outcome = (evaluation, found, tuple(problems), response, goals, best.fit)
        return Run(policy, history, *outcome, search.diverged, self._seed)
