"""Train a policy through rollouts, and check it."""

import contextlib
import itertools
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from ..errors import InputError, Interrupted, TrainingError
from ..model.task import Task
from ..model.user_policy import PolicyLike
from ..runtime import checks, devices
from ..runtime.arrays import ArrayLike, is_eager
from ..runtime.progress import progress_bar
from .folder import RunFolder, claimed
from .requirements import Requirements
from .run import Run
from .search.iterate import Iterate
from .search.schedule import Report
from .session import Options, Session


def train(
    task: Task | Sequence[Task],
    policy: PolicyLike | None = None,
    *,
    seed: int | Sequence[int] = 0,
    require: Mapping[str, float | None] | None = None,
    losses: Sequence[Callable[..., ArrayLike]] = (),
    out: str | os.PathLike | None = None,
    stabilize: bool = True,
    fast_mode_penalty: bool = True,
    effort: float = 1.0,
    progress: bool = True,
    source: list[str] | None = None,
) -> Any:
    """Minimise the task's cost over the policy's parameters. By default it is a new `LatentLQR`.

    Raises `TrainingError`, whose `run` holds the result, if that is unstable at the goal or short
    of `require`. Ctrl-C raises `Interrupted`, whose `run` holds the best so far. The result is a
    `Run`; for a list of tasks or of seeds, a list with one for each task and seed.

    Args:
        require: what to train for, as keywords of `Margins.require` and `Evaluation.require`.
            Training also aims for 6 dB and 35 degrees, unless it names those or is `{}`.
        losses: each `f(policy)` is a number that is added to the loss, in which a typical
            episode's cost counts 1.
        out: a folder for checkpoints and the result. A run that was cut short resumes from it.
        stabilize: False drops the stability losses and the final check, for ablations and for
            tasks that have no equilibrium.
        fast_mode_penalty: keep the radius of `C B K_D` below 1, if there is a derivative term.
        effort: scales the number of gradient steps.
        progress: show progress on standard error.
        source: where `dcontrol check` should look for the task, such as `["cartpole"]`.
    """
    if not is_eager():
        raise InputError("`train` cannot run under jit, vmap or grad. Use dc.compile there.")
    required = Requirements.of(require, stabilize)
    if not isinstance(losses, Sequence):
        raise InputError(f"`losses` must be a list of functions of the policy, not {losses!r}.")
    options = Options(
        required, losses, stabilize, fast_mode_penalty, checks.number(effort, "effort")
    )
    tasks = task if isinstance(task, Sequence) else [task]
    seeds = seed if isinstance(seed, Sequence) else [seed]
    pairs = list(itertools.product(tasks, [checks.count(s, "seed", least=0) for s in seeds]))
    several = isinstance(task, Sequence) or isinstance(seed, Sequence)
    names = [str(i) if several else "" for i in range(len(pairs))]
    paths = [None if out is None else Path(out, name) for name in names]

    runs: list[Run] = []
    with _holding(out, names) as folders:
        jobs = zip(pairs, paths, strict=True)
        sessions = [Session(one, policy, s, options, path) for (one, s), path in jobs]
        for name, session in zip(names, sessions, strict=True):
            with _showing(progress and jax.process_index() == 0) as report:
                runs.append(session.run(report))
            if folders:
                runs[-1].write(folders[name], source)
            if runs[-1].interrupted:
                raise Interrupted(runs if several else runs[0])
        # Only now, so that a sweep that is cut short can walk through its finished runs again.
        for session in sessions if folders else ():
            session.checkpoints.clear()
        for folder in folders.values():
            folder.finished = True
    if stabilize:
        _check(sessions, runs, several)
    return runs if several else runs[0]


@contextlib.contextmanager
def _showing(enabled: bool) -> Iterator[Report]:
    with progress_bar(enabled) as show:

        def report(phase: str, done: float, whole: float, best: Iterate | None) -> None:
            row = best and best.history[-1]
            how = f": cost {row['cost']:.5g}, {row['settled']:.0%} settled" if row else ""
            show(phase + how, done, whole)

        yield report


@contextlib.contextmanager
def _holding(out: str | os.PathLike | None, names: list[str]) -> Iterator[dict[str, RunFolder]]:
    """`out` and its subfolders, by name. Of several processes, only the first holds any."""
    folders: dict[str, RunFolder] = {}
    with contextlib.ExitStack() as stack:
        try:
            if out is not None and jax.process_index() == 0:
                top = folders[""] = stack.enter_context(claimed(Path(out)))
                for name in filter(None, names):
                    folders[name] = stack.enter_context(claimed(Path(out, name), top))
        except InputError:
            devices.all_agree(False)
            raise
        if out is not None and not devices.all_agree(True):
            raise InputError(f"The first process cannot write a run to {out}. Its error says why.")
        yield folders


def _check(sessions: list[Session], runs: list[Run], several: bool) -> None:
    labels = [f"Run {i}: " * several for i in range(len(runs))]
    labelled = list(zip(labels, runs, strict=True))
    if lines := "".join(f"\n- {label}{p}." for label, run in labelled for p in run.problems):
        advice = next(
            each.advice(run) for each, run in zip(sessions, runs, strict=True) if run.problems
        )
        raise TrainingError(
            f"Training did not reach an acceptable policy.{lines}\n{advice} This error's `run` "
            "holds the result.",
            runs if several else runs[0],
        )
    for label, run in labelled:
        if run.notes:
            warnings.warn(
                f"{label}Training found no more margin than this: {'; '.join(run.notes)}.",
                stacklevel=3,
            )
        if run.evaluation.settled < 0.95:
            warnings.warn(
                f"{label}The policy is stable at the goal, but only {run.evaluation.settled:.1%} "
                f"of episodes settle there ({run.evaluation.diverged:.1%} diverge). The horizon "
                "may be too short, the limits too tight, or the noise larger than `tolerance`. "
                f"{run.evaluation.final_errors()}.",
                stacklevel=3,
            )
