"""Show how long work is going: a bar on a terminal, a line for each phase elsewhere."""

import contextlib
import time
from collections.abc import Iterator
from typing import Protocol

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn


class Show(Protocol):
    def __call__(self, text: str, done: float, whole: float | None = None, /) -> None:
        """`done` is the share of this phase, and `whole` that of all the work, if it is known."""


@contextlib.contextmanager
def progress_bar(enabled: bool) -> Iterator[Show]:
    console = Console(stderr=True, quiet=not enabled)
    columns = (TextColumn("{task.description}"), BarColumn(20), TimeElapsedColumn())
    with Progress(
        *columns,
        TextColumn("{task.fields[left]}"),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    ) as bar:
        line = bar.add_task("Compiling", total=1, left="")
        first: tuple[float, float] | None = None

        def show(text: str, done: float, whole: float | None = None, /) -> None:
            nonlocal first
            share, now, left = done if whole is None else whole, time.monotonic(), ""
            if first is None or share < first[1]:  # The time before the first step is compilation.
                first = (now, share) if share else None
            elif first[1] < share < 1:
                left = f"about {(now - first[0]) * (1 - share) / (share - first[1]):.0f} s left"
            bar.update(line, description=text, completed=min(share, 0.999), left=left)
            if done == 1:
                console.print(", ".join(filter(None, [text, left])), highlight=False)

        yield show
