"""Run a command, and write the seconds that it spent importing, tracing and compiling.

    python phases.py REPORT ARGUMENT...

Where threads are in several phases at once, the time counts towards the first of those.
"""

import atexit
import builtins
import json
import sys
import time
from pathlib import Path
from typing import Any

SPANS: list[list[tuple[float, float]]] = [[], [], []]
_import = builtins.__import__


def _on_span(event: str, start: float, end: float, **_: object) -> None:
    if "jaxpr" in event or "compile_duration" in event:
        SPANS[1 if "jaxpr" in event else 2].append((start, end))


def _timed_import(name: str, *args: Any, **keywords: Any) -> Any:
    start, had_jax = time.time(), "jax" in sys.modules
    try:
        return _import(name, *args, **keywords)
    finally:
        if (end := time.time()) > start + 1e-3:
            SPANS[0].append((start, end))
        if name == "jax" and not had_jax:
            sys.modules["jax"].monitoring.register_event_time_span_listener(_on_span)


def _covered(spans: list[tuple[float, float]]) -> float:
    total, reached = 0.0, 0.0
    for start, end in sorted(spans):
        total, reached = total + max(0, end - max(start, reached)), max(end, reached)
    return total


def _write(path: Path) -> None:
    sums = [_covered([span for spans in SPANS[:i] for span in spans]) for i in range(4)]
    path.write_text(json.dumps([sums[i + 1] - sums[i] for i in range(3)]))


if __name__ == "__main__":
    atexit.register(_write, Path(sys.argv.pop(1)))
    builtins.__import__ = _timed_import
    from dcontrol.cli.main import app

    app()
