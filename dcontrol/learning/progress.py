"""Show how training is going: a bar on a terminal, a line for each phase elsewhere."""

import contextlib
from collections.abc import Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from .candidate import Snapshot
from .search import Report


@contextlib.contextmanager
def showing(enabled: bool) -> Iterator[Report]:
    console = Console(stderr=True, quiet=not enabled)
    columns = (TextColumn("{task.description}"), BarColumn(20), TimeElapsedColumn())
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        line = bar.add_task("Compiling", total=1)

        def report(phase: str, done: float, best: Snapshot) -> None:
            text = f"{phase}: cost {best.history[-1]['cost']:.5g}, {best.settled:.0%} settled"
            bar.update(line, description=text, completed=min(done, 0.999))
            if done == 1:
                console.print(text, highlight=False)

        yield report
