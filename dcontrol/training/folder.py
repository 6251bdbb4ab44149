"""A run's folder on disk: who may write to it, and which of its files may be replaced.

A folder that is not finished holds `unfinished.txt`. Its writer keeps that file locked, and the
system drops the lock when the process dies. The file is also a write-ahead journal: the checksum
of each result goes into it before the result goes into the folder. So after a kill at any point,
every file there is either listed, and may be replaced, or is the user's. Deleting the journal
finishes the run, or all the runs of a sweep, in one step.
"""

import contextlib
import hashlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from ..errors import InputError
from ..io.atomic import remove_leftovers, sync_folder
from ..io.lock import locked

FILES = POLICY, METRICS, PLOT, PAGE = "policy.dcz", "metrics.json", "training.png", "report.html"

_JOURNAL, _STAGING = "unfinished.txt", ".saving"


class FolderTaken(InputError):
    """Another training is using the folder, or it holds files that must not be replaced."""


def _checksum(path: Path) -> bytes:
    return f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.name}\n".encode()


class RunFolder:
    """A folder that this process holds. The runs of a sweep record their files in its journal."""

    def __init__(self, path: Path, journal: BinaryIO, sweep: "RunFolder | None") -> None:
        self.path, self.finished = path, False
        self._journal, self._keeper = journal, sweep or self

    def _entries(self) -> bytes:
        self._journal.seek(0)
        return self._journal.read()

    def obstacle(self) -> str | None:
        """Why writing a run here would lose something; None if it would not."""
        listed = self._entries() + self._keeper._entries()
        for path in (self.path / name for name in FILES):
            if path.exists() and not (path.is_file() and _checksum(path) in listed):
                return f"{path} exists already. Choose another folder, or remove it."
        return None

    def _record(self, paths: list[Path]) -> None:
        # The heading also ends a line that a kill has cut short.
        heading = b"\n" if self._entries() else b"Train again to resume.\n"
        self._journal.seek(0, os.SEEK_END)
        self._journal.write(heading + b"".join(map(_checksum, paths)))
        self._journal.flush()
        os.fsync(self._journal.fileno())
        sync_folder(self.path)

    @contextlib.contextmanager
    def staging(self) -> Iterator[Path]:
        """A place to write all of `FILES`. They move into the folder at the end."""
        staging = self.path / _STAGING
        try:
            staging.mkdir()
            yield staging
            if reason := self.obstacle():
                raise InputError(reason)
            self._keeper._record([staging / name for name in FILES])
            for name in FILES:
                (staging / name).replace(self.path / name)
            sync_folder(self.path)
        except OSError as error:
            raise _unwritable(self.path, error) from error
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def is_resumable(self) -> bool:
        return bool(self._entries()) and not self.finished


def _unwritable(path: Path, error: OSError) -> InputError:
    return InputError(f"A run cannot be written to {path}: {error.strerror or error}.")


@contextlib.contextmanager
def claimed(path: Path, sweep: RunFolder | None = None) -> Iterator[RunFolder]:
    """Hold a folder for one run, or for a sweep. Set its `finished` once nothing is left to do."""
    nearest = next(one for one in (path, *path.absolute().parents) if one.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        kind = FolderTaken if nearest == path else InputError
        raise kind(f"A run cannot be written to {path}: {nearest} is no writable folder.")
    folder: RunFolder | None = None
    with contextlib.ExitStack() as stack:
        try:
            journal = stack.enter_context(
                locked(path / _JOURNAL, keep=lambda: folder is None or folder.is_resumable())
            )
        except BlockingIOError:
            raise FolderTaken(
                f"Another training is using {path}. Wait for it, or choose another folder."
            ) from None
        except OSError as error:
            raise _unwritable(path, error) from error
        folder = RunFolder(path, journal, sweep)
        if reason := folder.obstacle():
            raise FolderTaken(reason)
        shutil.rmtree(path / _STAGING, ignore_errors=True)
        remove_leftovers(path / "checkpoints", "*")
        yield folder
