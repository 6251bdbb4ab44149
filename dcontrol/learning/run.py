"""The result of training, and its folder on disk."""

import json
import os
from pathlib import Path
from typing import Any

import equinox as eqx
import numpy as np

from ..analysis.result import Margins, plain
from ..errors import InputError
from ..io.archive import save, write_atomically
from ..simulation.evaluate import Evaluation
from ..simulation.simulate import Trajectory

POLICY, METRICS, PLOT = "policy.dcz", "metrics.json", "training.png"


class Run(eqx.Module):
    """A trained policy, with how it got there and how it does.

    `history` has an array for each of `step`, `cost`, `settled`, `diverged`, `stability_loss` and
    `prediction_error`, along the line of descent that led to the policy. `diverged` counts the
    training episodes that were masked, over all candidates. `margins` is None for a task that has
    no equilibrium. `response` holds a few fresh episodes.
    """

    policy: Any
    history: dict[str, np.ndarray]
    evaluation: Evaluation
    margins: Margins | None
    response: Trajectory
    response_goals: np.ndarray
    diverged: int
    seed: int

    def plot(self, path: str | os.PathLike | None = None) -> Any:
        """A figure of the training curves beside the response from some of the task's starts."""
        from ..report.training import plot_training

        return plot_training(self, path)

    def save(self, folder: str | os.PathLike, *, source: list[str] | None = None) -> None:
        """Write the policy, the metrics and the plot. `source` says where the task came from."""
        folder = unused_folder(folder)
        folder.mkdir(parents=True, exist_ok=True)
        save(self.policy, folder / POLICY)
        figures = {name: getattr(self.evaluation, name) for name in ("cost", "settled", "diverged")}
        metrics = {
            "task": source,
            "seed": self.seed,
            "evaluation": figures,
            "margins": self.margins and self.margins.to_dict(),
            "diverged_in_training": self.diverged,
            "history": self.history,
        }
        write_atomically(folder / METRICS, json.dumps(plain(metrics), indent=1).encode())
        self.plot(folder / PLOT)

    def __repr__(self) -> str:
        return "\n".join(str(part) for part in (self.policy, self.evaluation, self.margins) if part)


def task_source(folder: Path) -> list[str]:
    """The `source` that a run was saved with."""
    try:
        source = json.loads((folder / METRICS).read_text(encoding="utf-8"))["task"]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(
            f"Cannot read the task from {folder / METRICS} ({error}). Pass --task."
        ) from error
    if not (isinstance(source, list) and source and all(isinstance(s, str) for s in source)):
        raise InputError(f"{folder} does not record where its task came from. Pass --task.")
    return source


def unused_folder(folder: str | os.PathLike) -> Path:
    """The folder, once it is known that writing a run there loses nothing and can work."""
    folder = Path(folder)
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"A run cannot be written to {folder}: {nearest} is no writable folder.")
    for name in (POLICY, METRICS, PLOT):
        if (folder / name).exists():
            raise InputError(
                f"{folder / name} exists already. Choose another folder, or remove it."
            )
    return folder
