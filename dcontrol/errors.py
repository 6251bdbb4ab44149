"""The errors that eager calls raise. Each message names the cause and the next step."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .training.run import Run


class Error(Exception):
    """Base class of every error that dcontrol raises."""


class InputError(Error, ValueError):
    """An argument is malformed or does not fit the others."""


class SolveError(Error):
    """An equation has no solution of the kind that was asked for."""


class MarginError(Error):
    """A loop is unstable, or has less margin than was required."""


class ArchiveError(Error):
    """A file cannot be saved or loaded."""


class TrainingError(Error):
    """Training did not reach an acceptable policy. `run` holds what it did reach."""

    def __init__(self, message: str, run: "Run | list[Run] | None" = None) -> None:
        super().__init__(message)
        self.run = run


class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped training. `run` holds the best policy so far, which may not be acceptable."""

    def __init__(self, run: "Run | list[Run]") -> None:
        super().__init__("Training was interrupted. This exception's `run` holds the best so far.")
        self.run = run
