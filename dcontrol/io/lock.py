"""An exclusive lock on a file, which the system releases when its holder dies."""

import contextlib
import errno
import itertools
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

if sys.platform == "win32":
    import msvcrt

    def _lock(file: BinaryIO) -> None:
        file.seek(0)
        try:
            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        except PermissionError as error:
            raise BlockingIOError from error

    def _delete(path: Path, file: BinaryIO) -> None:
        """Windows deletes no file that is open, so this fails if it has a new holder."""
        file.close()
        with contextlib.suppress(PermissionError):
            path.unlink(missing_ok=True)

else:
    import fcntl

    def _lock(file: BinaryIO) -> None:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            # Some clusters' file systems have no locks at all. They must still be usable.
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise

    def _delete(path: Path, file: BinaryIO) -> None:
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def locked(path: Path, keep: Callable[[], bool]) -> Iterator[BinaryIO]:
    """The file, open to read and append. Raises `BlockingIOError` if it has another holder.

    It is made, with its folders, if need be. Afterwards it is deleted unless `keep()`, and so are
    those folders if they are empty.
    """
    made = list(itertools.takewhile(lambda folder: not folder.exists(), path.parents))
    while True:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b") as file:
            _lock(file)
            # The last holder may have deleted the file since it was opened here.
            if not (path.exists() and os.path.samestat(path.stat(), os.fstat(file.fileno()))):
                continue
            try:
                yield file
            finally:
                if not keep():
                    _delete(path, file)
                    with contextlib.suppress(OSError):
                        for folder in made:
                            folder.rmdir()
            return
