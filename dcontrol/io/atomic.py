"""Write files so that a crash or a full disk leaves what was there before."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Mapping
from pathlib import Path


def _beside(path: Path) -> Path:
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}")


def remove_leftovers(folder: Path, pattern: str) -> None:
    """Remove what a killed process left of writing the files that match `pattern`."""
    for path in folder.glob(f".{pattern}.{'[0-9a-f]' * 8}"):
        path.unlink(missing_ok=True)


def sync_folder(folder: Path) -> None:
    """Make renames in the folder outlast a power cut. Windows and some file systems cannot."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _write(path: Path, data: bytes) -> None:
    with path.open("xb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def _back_up(path: Path, backup: Path) -> None:
    try:
        os.link(path, backup, follow_symlinks=False)
    except (OSError, NotImplementedError):  # FAT, for one, has no hard links.
        shutil.copy2(path, backup, follow_symlinks=False)


def _restore(path: Path, backup: Path | None) -> None:
    if backup is None:
        path.unlink(missing_ok=True)
        return
    try:
        backup.replace(path)
    except OSError:  # Renaming may be the very thing that fails.
        shutil.copyfile(backup, path)
        backup.unlink()


def write_together(files: Mapping[Path, bytes]) -> None:
    """Write all of the files or, if that raises, leave all as they were.

    All are on the disk before the first is renamed into place. Only a kill between those renames
    can leave some old and some new, and each is then whole.
    """
    staged = {path: _beside(path) for path in files}
    # One rename either happens or does not, so a lone file needs no backup.
    backups = {path: _beside(path) for path in files if len(files) > 1 and os.path.lexists(path)}
    try:
        for path, data in files.items():
            _write(staged[path], data)
        for path, backup in backups.items():
            _back_up(path, backup)
        try:
            for path in files:
                staged[path].replace(path)
        except BaseException:
            # Their backups leave the list first, so that they stay if restoring fails too.
            replaced = [path for path in files if len(files) > 1 and not staged[path].exists()]
            for path, backup in [(path, backups.pop(path, None)) for path in replaced]:
                _restore(path, backup)
            raise
    finally:
        for path in (*staged.values(), *backups.values()):
            path.unlink(missing_ok=True)
    for folder in {path.parent for path in files}:
        sync_folder(folder)


def write_atomically(path: Path, data: bytes) -> None:
    """Either all of the new file is there afterwards, or all of the old one."""
    write_together({path: data})
