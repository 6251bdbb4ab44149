"""Pendulum-v1 as a black box: every step, in learning and in judging, goes through Gymnasium.

python -m experiments.black_box [seeds]
"""

import sys
import time
import warnings
from typing import Any

import numpy as np

import dcontrol as dc

from .benchmarks.timing import header, row
from .measures import pendulum_return

NEAR = {"x_init": 0.3, "y_init": 0.3}
SAC = ("SAC (Stable-Baselines3)", 20_000, -146.85)


def balanced(policy: Any, starts: int = 100) -> float:
    """The share of starts within 0.3 rad and 0.3 rad/s that never fall, and end within 0.05 rad."""
    logs = dc.collect("Pendulum-v1", policy, steps=200 * starts, noise=0, options=NEAR, seed=12345)
    angles = np.abs([np.arctan2(log.y[:, 1], log.y[:, 0]) for log in logs])
    return float(np.mean((angles.max(1) < np.pi / 2) & (angles[:, -20:].max(1) < 0.05)))


def balancing(seeds: int) -> None:
    header("starts while learning", "steps", "share balanced, by seed", "median s", "median CPU s")
    for name, steps, options in (
        ("near the top, 20 steps each", 2000, {"options": NEAR, "episode_steps": 20}),
        ("near the top", 20_000, {"options": NEAR}),
        ("anywhere", 20_000, {}),
    ):
        shares, times = [], []
        for seed in range(seeds):
            learn, start = dc.learn_latent, np.array([time.perf_counter(), time.process_time()])
            run = learn("Pendulum-v1", latent=4, R=0.001, steps=steps, seed=200 + seed, **options)
            times.append([time.perf_counter(), time.process_time()] - start)
            shares.append(f"{balanced(run.policy):.0%}")
        row(name, steps, ", ".join(shares), *np.median(times, 0))


def swinging_up(seeds: int) -> None:
    header("method", "steps", "return, by seed")
    for observer, latent in (("linear", 4), ("neural", 8)):
        settings: Any = {"latent": latent, "R": 0.001, "observer": observer}
        runs = [dc.learn_latent("Pendulum-v1", seed=200 + s, **settings) for s in range(seeds)]
        returns = ", ".join(f"{pendulum_return(run.policy):.0f}" for run in runs)
        row(f"learn_latent, {observer} observer", runs[0].steps, returns)
    row(SAC[0], SAC[1], str(SAC[2]))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    count = int(sys.argv[1]) if sys.argv[1:] else 5
    balancing(count)
    swinging_up(count)
