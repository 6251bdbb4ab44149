"""Show how training is going."""

import contextlib
from collections.abc import Iterator

from ..progress import progress_bar
from .candidate import Snapshot
from .search import Report


@contextlib.contextmanager
def showing(enabled: bool) -> Iterator[Report]:
    with progress_bar(enabled) as show:

        def report(phase: str, done: float, best: Snapshot) -> None:
            row = best.history[-1]
            show(f"{phase}: cost {row['cost']:.5g}, {row['settled']:.0%} settled", done)

        yield report
