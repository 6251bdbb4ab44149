"""Train a policy through rollouts, and check it."""

import os
import warnings
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import numpy as np

from .. import checks
from ..analysis.case import derivative_gain
from ..analysis.margins import margins
from ..analysis.result import Margins, checked
from ..eager import cast, default_float, is_eager
from ..errors import InputError, TrainingError
from ..model.episodes import require_goal
from ..model.policy import as_given, as_policy
from ..model.task import Task
from ..policies.latent_lqr import LatentLQR
from ..policies.local_design import local_design
from ..simulation import cores
from ..simulation.evaluate import judge
from ..simulation.program import compile
from . import progress as display
from .candidate import Context, Snapshot
from .coordinates import Trainable
from .inspection import Inspector
from .problem import fits_float32, problem_for
from .run import Run, unused_folder
from .search import Search

_FAST_MODE_RADIUS = 0.95


def train(
    task: Task,
    policy: Any = None,
    *,
    seed: int = 0,
    require: Mapping[str, float | None] | None = None,
    out: str | os.PathLike | None = None,
    stabilize: bool = True,
    fast_mode_penalty: bool = True,
    effort: float = 1.0,
    progress: bool = True,
) -> Run:
    """Minimise the task's cost over the policy's parameters. By default it is a new `LatentLQR`.

    Raises `TrainingError`, whose `run` holds the result, if that is unstable at the goal or short
    of `require`.

    Args:
        require: margins to train for, as keywords of `Margins.require`.
        out: a folder for the policy, its metrics and a plot.
        stabilize: False drops the stability losses and the final check, for ablations and for
            tasks that have no equilibrium.
        fast_mode_penalty: keep the radius of `C B K_D` below 1, if there is a derivative term.
        effort: scales the number of gradient steps.
        progress: show progress on standard error.
    """
    if not is_eager():
        raise InputError("`train` cannot run under jit, vmap or grad. Use dc.compile there.")
    seed, effort = checks.count(seed, "seed", least=0), checks.number(effort, "effort")
    required = checked(require or {})
    if required and not stabilize:
        raise InputError("`require` needs the stability losses that stabilize=False drops.")
    if out is not None:
        unused_folder(out)
    design = local_design(task, integral=False)
    if stabilize:
        require_goal(task)
        if design.obstacle:
            raise InputError(design.obstacle)
    start = as_policy(LatentLQR(task, seed=seed) if policy is None else policy, task.plant)
    if not any(map(eqx.is_inexact_array, jax.tree.leaves(start))):
        raise InputError(
            "`policy` has no arrays to train. Make it an Equinox module that holds them."
        )
    gain = derivative_gain(start)
    if stabilize and fast_mode_penalty and gain is not None:
        required.setdefault("fast_mode_radius", _FAST_MODE_RADIUS)
    aims = {k: v for k, v in required.items() if k != "fast_mode_radius" or gain is not None}
    scale = design.model.x_scale[: len(task.goal.x)]
    inspector = Inspector(task, aims, scale) if stabilize else None

    with display.showing(progress) as report:
        problem = problem_for(compile(task, start).task, design, seed, stabilize)
        wide = default_float() == np.float64 or not fits_float32(problem, design.pace)
        with jax.enable_x64(wide):
            context = Context(cast(problem, default_float()), design, inspector)
            search = Search(context, seed, effort, report)
            run = _searched(task, search, Trainable.of(start, design), inspector, required, seed)
    if out is not None:
        run.save(out)
    if inspector is not None and run.margins is not None:
        _check(run, run.margins, required, inspector)
    return run


def _searched(
    task: Task,
    search: Search,
    start: Trainable,
    inspector: Inspector | None,
    required: Any,
    seed: int,
) -> Run:
    best = search.run(start)
    run = _concluded(task, best, search, seed)
    for _ in range(2):
        # The search over `vary` can find a case between those that training has watched.
        missed = run.margins.shortfalls(**required) if run.margins and best.acceptable else []
        if inspector is None or not (missed and missed[0].params):
            break
        inspector.watch(missed[0].params)
        best = search.again()
        run = _concluded(task, best, search, seed)
    return run


def _concluded(task: Task, best: Snapshot, search: Search, seed: int) -> Run:
    policy = as_given(best.trainable.finished())
    jobs = [
        lambda: judge(task, policy, 1000, 2**31 + seed),
        lambda: margins(task, policy) if task.goal.ok else None,
    ]
    (evaluation, response, goals), found = cores.each(lambda job: job(), jobs)
    history = {name: np.array([row[name] for row in best.history]) for name in best.history[0]}
    return Run(policy, history, evaluation, found, response, goals, search.diverged, seed)


def _check(run: Run, found: Margins, required: dict[str, float], inspector: Inspector) -> None:
    problems = [shortfall.message for shortfall in found.shortfalls(**required)]
    if found.offset is not None and not inspector.is_near(found.offset):
        problems.append(f"The loop is not stable at the goal: it rests {found.offset} away")
    if problems:
        lines = "".join(f"\n- {problem}." for problem in problems)
        raise TrainingError(
            f"Training did not reach an acceptable policy.{lines}\nTry a policy with memory, a "
            "higher `effort`, or less in `require`. This error's `run` holds the result.",
            run,
        )
    if run.evaluation.settled < 0.95:
        warnings.warn(
            f"The policy is stable at the goal, but only {run.evaluation.settled:.1%} of episodes "
            f"settle there ({run.evaluation.diverged:.1%} diverge). The horizon may be too short, "
            "the limits too tight, or the noise larger than `tolerance`.",
            stacklevel=3,
        )
