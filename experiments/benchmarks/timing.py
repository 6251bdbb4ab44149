"""Time rivals side by side."""

import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np


def seconds(*calls: Callable[[], Any], budget: float = 1.0) -> list[float]:
    """The median time of each call, after one call to warm up. They take turns, in five rounds."""
    repeats = []
    for call in calls:
        jax.block_until_ready(call())
        repeats.append(max(1, int(budget / 5 / len(calls) / once(call))))
    rounds: list[list[float]] = [[] for _ in calls]
    for _ in range(5):
        for call, count, times in zip(calls, repeats, rounds, strict=True):
            time.sleep(0.02)  # Lets the last rival's worker threads stop spinning.
            times.append(sorted(once(call) for _ in range(count))[count // 2])
    return [sorted(times)[2] for times in rounds]


def once(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    result = call()
    for leaf in jax.tree.leaves(result):
        if isinstance(leaf, jax.Array):
            leaf.block_until_ready()
    return time.perf_counter() - start


def row(*cells: Any) -> None:
    texts = (
        f"{cell:.3g}" if isinstance(cell, float | np.floating) else str(cell) for cell in cells
    )
    print("|", " | ".join(texts), "|", flush=True)


def header(*titles: str) -> None:
    print()
    row(*titles)
    row(*["---"] * len(titles))
