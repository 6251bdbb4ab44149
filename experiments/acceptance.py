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
    titles = ("settled", "cost", "gain (dB)", "phase (deg)", "prediction", "K error")
    header("task", "stable", *titles, "cost with no floor", "its gain (dB)", "its phase (deg)")
    for name in names:
        task, rows, policies = load_task(name), [], []
        for seed in range(seeds):
            run = dc.train(task, seed=seed, progress=False)
            policy, found, fresh = run.policy, run.margins, dc.evaluate(task, run.policy, seed=1000)
            measures = (found.gain_db, found.phase_deg, prediction_ratio(task, policy))
            rows.append((found.stable, fresh.settled, fresh.cost, *measures, gain_error(policy)))
            policies.append(policy)
        stable, *columns = zip(*rows, strict=True)
        cells = map(span, columns, (".1%", ".4g", ".1f", ".0f", ".2f", ".0e"))
        free = dc.train(task, require={}, progress=False)
        lifted = (
            f"{dc.evaluate(task, free.policy, seed=1000).cost:.4g}",
            f"{free.margins.gain_db:.1f}",
            f"{free.margins.phase_deg:.0f}",
        )
        row(name, f"{sum(stable)} of {seeds}", *cells, *lifted)
        if name == "pendulum":
            print("Returns in Gymnasium:", [round(pendulum_return(p), 2) for p in policies])


if __name__ == "__main__":
    main(
        int(sys.argv[1]) if sys.argv[1:] else 5,
        sys.argv[2:] or [n for n in registered() if "pixels" not in n],
    )
