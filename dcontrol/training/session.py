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
from ..model.requirements import OF_MARGINS, OF_RESPONSE, Verdict, only, tightened
from ..model.task import Task, check_task
from ..model.training_hooks import Parametrization, Pretraining
from ..model.user_policy import PolicyLike, adopted, as_given
from ..policies.default import default_policy
from ..runtime import cores, memory
from ..runtime.arrays import Array, ArrayLike, cast
from ..runtime.precision import default_float
from ..runtime.user_code.function import UserFunction
from ..simulation.evaluate import judge
from ..simulation.program import compile, may_share
from .checkpoints import Checkpoints
from .problem import fits_float32, problem_for
from .requirements import Requirements
from .run import Run
from .search.context import Context
from .search.iterate import History, Iterate
from .search.schedule import Report, Search
from .stability_check import StabilityCheck
from .validation import memory_needed


@dataclass(frozen=True)
class Options:
    """The keywords of `train` that all its runs share."""

    requirements: Requirements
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
        self._required = dict(options.requirements.required)
        if policy.interface().derivative_gain is None:
            self._required.pop("fast_mode_radius", None)
        elif options.stabilize and options.fast_mode_penalty:
            self._required.setdefault("fast_mode_radius", tuning.FAST_MODE_RADIUS)
        self._requirements = options.requirements._replace(required=self._required)
        self._check = (
            StabilityCheck(task, self._requirements, self._design) if options.stabilize else None
        )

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
                run = self._concluded(search.best(), search, history)
                return dataclasses.replace(run, interrupted=True)

    def _pretrained(self, first: Pretraining, report: Report) -> tuple[Parametrization, History]:
        """A start that has found its way to the goal on the surrogate task."""
        seed, options = self._seed, dataclasses.replace(self._options, losses=())
        surrogate = Session(first.task, first.policy, seed, options, self._folder)
        with surrogate._searching(surrogate._start, report, True) as search:
            best = search.run(surrogate._start)
            trained = best.parameters.finished()
        report("Transferring", 0.0, 0.0, best)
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
        problem = problem_for(
            self._task, design, self._seed, options.stabilize, "settled" in self._required
        )
        problem = dataclasses.replace(
            problem,
            task=program.task,
            slack=np.where(
                bool(self._pretraining) and self._pretraining.ignored, np.inf, problem.slack
            ),
            loaded=design.shifts is not None,
            response=self._aims(tuning.RESPONSE_HEADROOM),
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

    def advice(self, run: Run) -> str:
        """What may help a run that is not acceptable."""
        failed = {each.name for each in run.verdicts if not each.holds}
        if self._start.detuner(self._task) is None:
            return (
                "This kind of policy is only trained from where it starts, and may be unable to do "
                "that. Start it elsewhere, or leave `policy` out for one that is designed first."
            )
        if failed <= set(OF_RESPONSE):
            floor = " The floor on margins can cost speed: gain_db=0 and phase_deg=0 lift it."
            return "Ask for less, or try a higher `effort`." + floor * bool(
                self._requirements.floor
            )
        if run.margins is not None and not run.margins.local.shortfalls(
            **only(OF_MARGINS, self._required)
        ):
            return (
                "The linearised loop has these margins, but the nonlinear one does not from all of "
                "the task's starts. Ask for less, narrow `start`, or try a higher `effort`."
            )
        narrower = ", narrow `vary`" * bool(self._task.vary)
        return (
            "No LQG design that was tried did better, so the plant may not allow it. Ask for less"
            f"{narrower}, or change the plant: more sensors, less delay or faster sampling."
        )

    def _aims(self, headroom: float) -> dict[str, Array]:
        """For the response. Fresh episodes can be a little worse than those of validation."""
        wanted = only(OF_RESPONSE, self._requirements.wanted)
        return {name: np.asarray(tightened(name, wanted[name], headroom)) for name in wanted}

    def _searched(self, search: Search, start: Parametrization, earlier: History) -> Run:
        best = search.run(start) if self._pretraining is None else search.adapt(start)
        runs = [self._concluded(best, search, earlier)]
        for retry in range(tuning.RETRIES):
            # The final check can find a case, or an episode, between those that training watched.
            known = {"required": best.acceptable, "floor": best.sound}
            kinds = {"required": runs[-1].verdicts, "floor": runs[-1].floor}
            missed = [v for kind in known if known[kind] for v in kinds[kind] if not v.holds]
            if self._check is None or not missed:
                break
            for params in filter(None, (each.params for each in missed)):
                self._check.watch(params)
            aims = self._aims(tuning.RESPONSE_HEADROOM ** (3 + 2 * retry))
            best = search.again(cast(aims, default_float()))
            runs.append(self._concluded(best, search, earlier))
        return min(runs, key=lambda run: (len(run.problems), len(run.notes)))

    def _concluded(self, best: Iterate, search: Search, earlier: History) -> Run:
        task, policy, wanted = self._task, as_given(best.parameters.finished()), self._requirements
        jobs = [
            lambda: judge(task, policy, tuning.FINAL_EPISODES, 2**31 + self._seed),
            lambda: margins(task, policy) if task.goal.ok else None,
        ]
        (evaluation, response, goals), found = cores.each(lambda job: job(), jobs)
        verdicts, floor = [], []
        if found is not None:
            verdicts = found.verdicts(**only(OF_MARGINS, wanted.required))
            floor = [v for v in found.verdicts(**wanted.floor) if v.name in wanted.floor]
            if self._check and found.offset is not None and not self._check.is_near(found.offset):
                message = f"The loop is not stable at the goal: it rests {found.offset} away"
                verdicts.append(Verdict("at the goal", "yes", "no", False, message))
        verdicts += evaluation.verdicts(**only(OF_RESPONSE, wanted.required))
        done = earlier[-1]["step"] if earlier else 0
        rows = [*earlier[:-1], *(row | {"step": done + row["step"]} for row in best.history)]
        history = {name: np.array([row[name] for row in rows]) for name in rows[0]}
        outcome = (evaluation, found, tuple(verdicts), tuple(floor), response, goals, best.fit)
        return Run(policy, history, *outcome, search.diverged, self._seed)
