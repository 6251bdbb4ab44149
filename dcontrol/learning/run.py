"""The result of training, and its folder on disk."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import equinox as eqx
import numpy as np

from ..analysis.result import Margins, plain
from ..errors import InputError
from ..io.archive import save
from ..io.atomic import write_atomically
from ..simulation.evaluate import Evaluation
from ..simulation.simulate import Trajectory

FILES = POLICY, METRICS, PLOT, PAGE = "policy.dcz", "metrics.json", "training.png", "report.html"

_PROVISIONAL = "unfinished.txt"
"""Holds the checksums of the files that a resumed run may replace."""


class Run(eqx.Module):
    """A trained policy, with how it got there and how it does.

    Attributes:
        history: an array for each of `step`, `cost`, `settled`, `diverged`, `stability_loss` and
            `prediction_error`, along the line of descent that led to the policy.
        margins: None for a task that has no equilibrium.
        problems: why the policy is not acceptable, if it is not.
        response: a few fresh episodes.
        fit: true stage costs, and the latent model's predictions of them, on one training batch.
        diverged: how many training episodes were masked, over all candidates.
    """

    policy: Any
    history: dict[str, np.ndarray]
    evaluation: Evaluation
    margins: Margins | None
    problems: tuple[str, ...]
    response: Trajectory
    response_goals: np.ndarray
    fit: tuple[np.ndarray, np.ndarray] | None
    diverged: int
    seed: int
    interrupted: bool = False

    def plot(self, path: str | os.PathLike | None = None) -> Any:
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
        folder = unused_folder(folder)
        folder.mkdir(parents=True, exist_ok=True)
        save(self.policy, folder / POLICY)
        figures = {name: getattr(self.evaluation, name) for name in ("cost", "settled", "diverged")}
        metrics = {
            "task": source,
            "seed": self.seed,
            "interrupted": self.interrupted,
            "problems": self.problems,
            "evaluation": figures,
            "margins": self.margins and self.margins.to_dict(),
            "diverged_in_training": self.diverged,
            "history": self.history,
        }
        write_atomically(folder / METRICS, json.dumps(plain(metrics), indent=1).encode())
        self.plot(folder / PLOT)
        self.plot(folder / PAGE)
        make_final(folder)
        if provisional:
            sums = "".join(_checksum(folder / name) for name in FILES)
            write_atomically(folder / _PROVISIONAL, f"Train again to resume.\n{sums}".encode())

    def __repr__(self) -> str:
        return "\n".join(str(part) for part in (self.policy, self.evaluation, self.margins) if part)


def _checksum(path: Path) -> str:
    return f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.name}\n"


def make_final(folder: Path) -> None:
    (folder / _PROVISIONAL).unlink(missing_ok=True)


def task_source(folder: Path) -> list[str]:
    """The `source` that a run was saved with."""
    try:
        source = json.loads((folder / METRICS).read_text(encoding="utf-8"))["task"]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"Cannot read {folder / METRICS} ({error}). Pass --task.") from error
    if not (isinstance(source, list) and source and all(isinstance(s, str) for s in source)):
        raise InputError(f"{folder} does not record where its task came from. Pass --task.")
    return source


def obstacle(folder: Path) -> str | None:
    """Why writing a run to this folder would lose something, or fail; None if it would not."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        return f"A run cannot be written to {folder}: {nearest} is no writable folder."
    marker = folder / _PROVISIONAL
    provisional = marker.read_bytes() if marker.exists() else b""
    for path in (folder / name for name in FILES):
        if path.exists() and not (path.is_file() and _checksum(path).encode() in provisional):
            return f"{path} exists already. Choose another folder, or remove it."
    return None


def unused_folder(folder: str | os.PathLike) -> Path:
    if reason := obstacle(Path(folder)):
        raise InputError(reason)
    return Path(folder)
