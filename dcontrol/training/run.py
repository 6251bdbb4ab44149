"""The result of training, and its folder on disk."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING

import equinox as eqx
import numpy as np

from ..analysis.margins.result import Margins, plain
from ..errors import InputError
from ..io.archive import save
from ..io.atomic import write_atomically
from ..model.requirements import Verdict
from ..model.user_policy import PolicyLike
from ..simulation.evaluate import Evaluation
from ..simulation.simulate import Trajectory
from .folder import METRICS, PAGE, PLOT, POLICY, RunFolder, claimed

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Run(eqx.Module):
    """A trained policy, with how it got there and how it does.

    Attributes:
        history: an array for each of `step`, `cost`, `settled`, `diverged`, `stability_loss` and
            `prediction_error`, along the line of descent that led to the policy.
        margins: None for a task that has no equilibrium.
        verdicts, floor: on stability and on each thing that was required; on the default floor.
        response: a few fresh episodes.
        fit: true stage costs, and the latent model's predictions of them, on one training batch.
        diverged: how many training episodes were masked, over all candidates.
    """

    policy: PolicyLike
    history: dict[str, np.ndarray]
    evaluation: Evaluation
    margins: Margins | None
    verdicts: tuple[Verdict, ...]
    floor: tuple[Verdict, ...]
    response: Trajectory
    response_goals: np.ndarray
    fit: tuple[np.ndarray, np.ndarray] | None
    diverged: int
    seed: int
    interrupted: bool = False

    @property
    def problems(self) -> tuple[str, ...]:
        """Why the policy is not acceptable, if it is not."""
        return tuple(each.message for each in self.verdicts if not each.holds)

    @property
    def notes(self) -> tuple[str, ...]:
        """Where a stable policy stays below the default floor on margins."""
        missed = [each for each in self.floor if not each.holds and self.margins]
        return tuple(
            each.message.replace("the required", "the default floor of") for each in missed
        )

    def plot(self, path: str | os.PathLike | None = None) -> "Figure | None":
        """A figure of training and of the response. A path in .html gets the whole report."""
        from ..report.page import write_page
        from ..report.training import plot_training

        if path is not None and Path(path).suffix == ".html":
            return write_page(self, path)
        return plot_training(self, path)

    def save(
        self,
        folder: str | os.PathLike,
        *,
        source: list[str] | None = None,
        provisional: bool = False,
    ) -> None:
        """Write the policy, metrics, plot and report. `source` says where the task came from.

        `provisional` files may be replaced by a later run, unless they have been changed.
        """
        with claimed(Path(folder)) as held:
            self.write(held, source)
            held.finished = not provisional

    def write(self, folder: RunFolder, source: list[str] | None) -> None:
        """`save`, to a folder that is held already."""
        names = (
            "cost",
            "settled",
            "diverged",
            "tolerance",
            "offset",
            "settling_time",
            "overshoot",
            "signal_offset",
        )
        figures = {name: getattr(self.evaluation, name) for name in names}
        metrics = {
            "task": source,
            "seed": self.seed,
            "interrupted": self.interrupted,
            "problems": self.problems,
            "notes": self.notes,
            "evaluation": figures,
            "margins": None if self.margins is None else self.margins.to_dict(),
            "diverged_in_training": self.diverged,
            "history": self.history,
        }
        with folder.staging() as staging:
            save(self.policy, staging / POLICY, outputs=len(self.response.signals.outputs))
            write_atomically(staging / METRICS, json.dumps(plain(metrics), indent=1).encode())
            self.plot(staging / PLOT)
            self.plot(staging / PAGE)

    def __repr__(self) -> str:
        parts = (self.policy, self.evaluation, self.margins, *(f"Note: {n}." for n in self.notes))
        return "\n".join(str(part) for part in parts if part is not None)


def task_source(folder: Path) -> list[str]:
    """The `source` that a run was saved with."""
    try:
        source = json.loads((folder / METRICS).read_text(encoding="utf-8"))["task"]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"Cannot read {folder / METRICS} ({error}). Pass --task.") from error
    if not (isinstance(source, list) and source and all(isinstance(s, str) for s in source)):
        raise InputError(f"{folder} does not record where its task came from. Pass --task.")
    return source
