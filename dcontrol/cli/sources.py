"""Find a task by its registered name, or in a user's file."""

import importlib.metadata
import os
import runpy
import sys
import traceback
from pathlib import Path
from typing import TypeVar

import dcontrol as dc

from ..errors import InputError

T = TypeVar("T")


def registered() -> dict[str, importlib.metadata.EntryPoint]:
    points = importlib.metadata.entry_points(group="dcontrol.tasks")
    return {point.name: point for point in sorted(points, key=lambda point: point.name)}


def _split(source: str) -> tuple[Path, str]:
    file, _, name = source.rpartition(":")
    return (Path(file), name) if file.endswith(".py") else (Path(source), "task")


def load_task(source: str) -> "dc.Task":
    """The task for `name`, `file.py` or `file.py:name`. The name may be a task or a function."""
    return registered()[source].load()() if source in registered() else from_file(source, dc.Task)


def from_file(source: str, kind: type[T]) -> T:
    """The task or the plant for `file.py:name`."""
    file, name = _split(source)
    if file.suffix != ".py":
        known = ", ".join(registered())
        raise InputError(f"There is no task {source!r}. Give FILE.py:NAME, or one of: {known}.")
    if not file.is_file():
        raise InputError(f"The file {file} does not exist.")
    sys.path.insert(0, str(file.resolve().parent))
    try:
        names = runpy.run_path(str(file), run_name=file.stem)
        if name not in names:
            raise InputError(f"{file} defines no {name!r}.")
        found = names[name]
        made = found() if callable(found) else found
    except dc.Error:
        raise
    except (Exception, SystemExit) as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == str(file)]
        line = f", line {frames[-1].lineno}," if frames else ""
        raise InputError(f"{file}{line} failed: {type(error).__name__}: {error}") from error
    if not isinstance(made, kind):
        raise InputError(
            f"{file}:{name} must be or return a dc.{kind.__name__}, not a {type(made).__name__}."
        )
    return made


def short_name(source: str) -> str:
    return source if source in registered() else _split(source)[0].stem


def recorded(source: str, folder: Path) -> list[str]:
    """Where a run's task is: first relative to the run, in case the two move together."""
    if source in registered():
        return [source]
    file, name = _split(source)
    return [
        f"{os.path.relpath(file.resolve(), folder.resolve())}:{name}",
        f"{file.resolve()}:{name}",
    ]


def recalled(places: list[str], folder: Path) -> str:
    """The inverse of `recorded`."""
    for place in places:
        file, name = _split(place)
        if file.suffix == ".py" and (folder / file).is_file():
            return f"{(folder / file).resolve()}:{name}"
    return places[-1]
