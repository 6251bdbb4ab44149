"""Show how training is going."""

import contextlib
from collections.abc import Iterator

from ..progress import progress_bar
from .search import Report


@contextlib.contextmanager
def showing(enabled: bool) -> Iterator[Report]:
    with progress_bar(enabled) as show:
        yield lambda phase, done, best: show(
            f"{phase}: cost {best.history[-1]['cost']:.5g}, {best.settled:.0%} settled", done
        )
