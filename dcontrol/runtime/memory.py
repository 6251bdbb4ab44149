"""How much memory this process may use: the machine's, or less in a container."""

import contextlib
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_LIMIT_FILES = {"cgroup": "memory.limit_in_bytes", "cgroup2": "memory.max"}


def limit(process: Path = Path("/proc/self")) -> float:
    """In bytes: the least of the physical memory, the control groups' limits and `ulimit -v`."""
    if sys.platform == "win32":
        return math.inf
    import resource

    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    addresses = resource.getrlimit(resource.RLIMIT_AS)[0]
    return min(size for size in (physical, addresses, *_group_limits(process)) if size > 0)


def _group_limits(process: Path) -> Iterator[int]:
    """The limits of the process's control group and of those above it, in cgroup v1 and v2."""
    groups = {}
    for line in _read(process / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _read(process / "mountinfo").splitlines():
        mount, _, source = line.partition(" - ")
        kind, options = source.split(" ")[0], source.split(" ")[-1].split(",")
        if kind not in groups or (kind == "cgroup" and "memory" not in options):
            continue
        # A container sees only a branch of the hierarchy: the one at `root`.
        root, point = (part.replace("\\040", " ") for part in mount.split(" ")[3:5])
        group = groups[kind]
        inside = group.relative_to(root) if group.is_relative_to(root) else PurePosixPath()
        for level in (inside, *inside.parents):
            with contextlib.suppress(ValueError):  # No file, or "max".
                yield int(_read(Path(point, level, _LIMIT_FILES[kind])))
        # Version 1 also tells of a limit on a group that is above what can be seen.
        for entry in _read(Path(point, inside, "memory.stat")).splitlines():
            if entry.startswith("hierarchical_memory_limit "):
                yield int(entry.split()[1])


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
