"""Train a policy through rollouts, and check it."""

import itertools
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from .. import checks
from ..analysis.result import checked
from ..eager import is_eager
from ..errors import InputError, Interrupted, TrainingError
from ..model.task import Task
from . import progress as display
from .run import Run, make_final, unused_folder
from .session import Options, Session


def train(
    task: Task | Sequence[Task],
    policy: Any = None,
    *,
    seed: int | Sequence[int] = 0,
    require: Mapping[str, float | None] | None = None,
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
        require: margins to train for, as keywords of `Margins.require`.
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
    required = checked(require or {})
    if required and not stabilize:
        raise InputError("`require` needs the stability losses that stabilize=False drops.")
    options = Options(required, stabilize, fast_mode_penalty, checks.number(effort, "effort"))
    tasks, seeds = (list(v) if isinstance(v, Sequence) else [v] for v in (task, seed))
    pairs = list(itertools.product(tasks, [checks.count(s, "seed", least=0) for s in seeds]))
    several = isinstance(task, Sequence) or isinstance(seed, Sequence)
    names = [str(i) if several else "" for i in range(len(pairs))]
    folders = [None if out is None else unused_folder(Path(out, name)) for name in names]
    jobs: list[Any] = list(zip(pairs, folders, strict=True))
    sessions = [Session(one, policy, s, options, folder) for (one, s), folder in jobs]

    runs: list[Run] = []
    leading = jax.process_index() == 0
    for session, folder in zip(sessions, folders, strict=True):
        with display.showing(progress and leading) as report:
            runs.append(session.run(report))
        if folder is not None and leading:
            runs[-1].save(folder, source=source, provisional=several or runs[-1].interrupted)
        if runs[-1].interrupted:
            raise Interrupted(runs if several else runs[0])
    # Only now, so that a sweep that is cut short can walk through its finished runs again.
    for session, folder in zip(sessions, folders, strict=True):
        if folder is not None and leading:
            session.checkpoints.clear()
            make_final(folder)
    if stabilize:
        _check(runs, several)
    return runs if several else runs[0]


def _check(runs: list[Run], several: bool) -> None:
    labels = [f"Run {i}: " * several for i in range(len(runs))]
    labelled = list(zip(labels, runs, strict=True))
    if lines := "".join(f"\n- {label}{p}." for label, run in labelled for p in run.problems):
        raise TrainingError(
            f"Training did not reach an acceptable policy.{lines}\nTry a policy with memory, a "
            "higher `effort`, or less in `require`. This error's `run` holds the result.",
            runs if several else runs[0],
        )
    for label, run in labelled:
        if run.evaluation.settled < 0.95:
            warnings.warn(
                f"{label}The policy is stable at the goal, but only {run.evaluation.settled:.1%} "
                f"of episodes settle there ({run.evaluation.diverged:.1%} diverge). The horizon "
                "may be too short, the limits too tight, or the noise larger than `tolerance`.",
                stacklevel=3,
            )
