"""Train each example plant with default settings, and measure what came out.

python -m experiments.acceptance [seeds] [task ...]
"""

import sys
from typing import Any

import numpy as np
import scipy.linalg

import dcontrol as dc
from dcontrol.cli.sources import load_task, registered

from .benchmarks.timing import header, row
from .measures import pendulum_return, prediction_ratio


def gain_error(policy: Any) -> float:
    A, B, Q, R = policy.A, policy.B, policy.Q, policy.R
    P = scipy.linalg.solve_discrete_are(A, B, Q, R)
    K = np.linalg.solve(R + B.T @ P @ B, B.T @ P @ A)
    return float(np.linalg.norm(policy.K - K) / np.linalg.norm(K))


def span(values: Any, form: str) -> str:
    return " to ".join(dict.fromkeys(format(end(values), form) for end in (min, max)))


def main(seeds: int, names: list[str]) -> None:
    header("task", "stable", "settled", "cost", "disk margin", "prediction", "K error")
    for name in names:
        task, rows, policies = load_task(name), [], []
        for seed in range(seeds):
            policy = dc.train(task, seed=seed, progress=False).policy
            fresh, found = dc.evaluate(task, policy, seed=1000), dc.margins(task, policy)
            measures = (prediction_ratio(task, policy), gain_error(policy))
            rows.append((found.stable, fresh.settled, fresh.cost, found.disk, *measures))
            policies.append(policy)
        stable, *columns = zip(*rows, strict=True)
        cells = map(span, columns, (".1%", ".4g", ".2f", ".2f", ".0e"))
        row(name, f"{sum(stable)} of {seeds}", *cells)
        if name == "pendulum":
            print("Returns in Gymnasium:", [round(pendulum_return(p), 2) for p in policies])


if __name__ == "__main__":
    main(
        int(sys.argv[1]) if sys.argv[1:] else 5,
        sys.argv[2:] or [n for n in registered() if "pixels" not in n],
    )
