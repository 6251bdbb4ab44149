"""Keep compiled code between commands, in a folder of bounded size that heals itself.

JAX's own limit, `jax_compilation_cache_max_size`, reads the whole folder at every write, and in
JAX 0.10 fails on entries that were written without it. JAX also never replaces an entry that it
cannot read. So JAX only reads and writes here, and this module does the deleting.
"""

import atexit
import contextlib
import os
import re
import warnings
import zlib
from pathlib import Path

MOST_BYTES = 2**29

_UNREADABLE = r"Error reading persistent compilation cache entry for '(.*?)'"


def _entries(folder: Path) -> list[Path]:
    """JAX calls each one FUNCTION-HASH-cache."""
    return list(folder.glob("*-cache"))


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):  # Another command may have been quicker.
        path.unlink()


def _evict(folder: Path, most_bytes: int) -> None:
    """Remove the least recently used entries, until the rest fit."""
    found = []
    for path in _entries(folder):
        with contextlib.suppress(OSError):
            status = path.stat()
            found.append((max(status.st_atime, status.st_mtime), status.st_size, path))
    for _, size, path in sorted(found, reverse=True):
        if size > most_bytes:
            _remove(path)
        else:
            most_bytes -= size


def _inflates(path: Path) -> bool:
    try:
        zlib.decompress(path.read_bytes())
    except (OSError, zlib.error):
        return False
    return True


def _discard_damaged(folder: Path, function: str) -> None:
    """JAX names only the function. If no entry of that fails its checksum, all of them go."""
    suspects = [path for path in _entries(folder) if path.name.startswith(f"{function}-")]
    for path in [path for path in suspects if not _inflates(path)] or suspects:
        _remove(path)


def _heal_on_warning(folder: Path) -> None:
    """JAX warns of a damaged entry, compiles, and then writes the entry if it finds none."""
    show = warnings.showwarning

    def heal(message: Warning | str, *args: object, **keywords: object) -> None:
        if found := re.match(_UNREADABLE, str(message)):
            _discard_damaged(folder, found[1])
        else:
            show(message, *args, **keywords)  # pyright: ignore[reportArgumentType]

    warnings.filterwarnings("always", _UNREADABLE)
    warnings.showwarning = heal


def _writable_folder() -> Path | None:
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "dcontrol")
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError):  # The second is for an account with no home.
        return None
    return folder if os.access(folder, os.W_OK) else None


def keep_compiled_code() -> None:
    """A cache that the user has set up for JAX is used instead, and left alone."""
    import jax

    settings = jax.config.values
    folder = None if settings["jax_compilation_cache_dir"] else _writable_folder()
    if folder is None:
        return
    given = settings["jax_compilation_cache_max_size"]
    most_bytes = MOST_BYTES if given < 0 else given
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_compilation_cache_max_size", -1)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
    _heal_on_warning(folder)
    _evict(folder, most_bytes)  # A command that is killed never gets to its exit.
    atexit.register(_evict, folder, most_bytes)
