"""Show how long work is going: a bar on a terminal, a line for each phase elsewhere."""

import contextlib
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

Show = Callable[[str, float], None]
"""Takes a line of text, and the share of its phase that is done."""


@contextlib.contextmanager
def progress_bar(enabled: bool) -> Iterator[Show]:
    console = Console(stderr=True, quiet=not enabled)
    columns = (TextColumn("{task.description}"), BarColumn(20), TimeElapsedColumn())
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        line = bar.add_task("Compiling", total=1)

        def show(text: str, done: float) -> None:
            bar.update(line, description=text, completed=min(done, 0.999))
            if done == 1:
                console.print(text, highlight=False)

        yield show
