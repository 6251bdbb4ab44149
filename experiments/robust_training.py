"""Train for margins: on Doyle's plant, where LQG has almost none, and on the cart-pole.

python -m experiments.robust_training [seeds]
"""

import sys
import warnings
from typing import Any

import numpy as np

import dcontrol as dc
from plants import cartpole

from .benchmarks.timing import header, row

A, B, DT = np.array([[1.0, 1.0], [0.0, 1.0]]), np.array([[0.0], [1.0]]), 0.02
WEIGHT = 60 * np.ones((2, 2))


def doyle() -> tuple[Any, Any]:
    """The task, and the LQG policy of Doyle's 1978 example with q = sigma = 60."""
    plant = dc.continuous(lambda x, u, p: A @ x + B @ u, dt=DT, states=2, inputs=1, outputs=("x0",))
    start = dc.uniform([-1, -1], [1, 1])
    task = dc.Task(plant, cost=lambda x, u: x @ WEIGHT @ x + u @ u, start=start, horizon=300)
    system = dc.linearize(plant, task.goal.x, task.goal.u)
    return task, dc.lqg(system, WEIGHT, 1, WEIGHT * DT, 1 / DT).policy(task.goal)


def main(seeds: int) -> None:
    warnings.simplefilter("ignore")
    header("task and start", "seed", "disk before", "disk", "gain", "phase (deg)", "settled", "met")
    task, lqg = doyle()
    for name, on, first, require in (
        ("Doyle, from LQG", task, lqg, {"disk": 0.5}),
        ("Doyle, latent LQR", task, None, {"disk": 0.5}),
        ("cart-pole, latent LQR", cartpole.task(), None, {"gain_db": 6, "phase_deg": 30}),
    ):
        for seed in range(seeds):
            start = dc.LatentLQR(on, seed=seed) if first is None else first
            try:
                run = dc.train(on, start, seed=seed, require=require, progress=False)
            except dc.TrainingError as error:
                run = error.run
            found = run.margins
            figures = (found.disk, f"{found.gain[0]:.2f} to {found.gain[1]:.2f}", found.phase_deg)
            outcome = (f"{run.evaluation.settled:.1%}", "no" if run.problems else "yes")
            row(name, seed, dc.margins(on, start).disk, *figures, *outcome)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 3)
