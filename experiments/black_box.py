"""Pendulum-v1 as a black box: every step, in learning and in judging, goes through Gymnasium.

python -m experiments.black_box [seeds]
"""

import sys
import time
import warnings
from typing import Any

import jax.numpy as jnp
import numpy as np

import dcontrol as dc
from plants import pendulum

from .benchmarks.timing import header, row
from .measures import pendulum_return

NEAR = {"x_init": 0.3, "y_init": 0.3}
MODEL_STEPS = 2500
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


def polar(y: Any) -> Any:
    return jnp.stack([jnp.arctan2(y[..., 1], y[..., 0]), y[..., 2]], -1)


class OnObservations(dc.Policy):
    """A policy on the angle and the rate, for Gymnasium's cosine, sine and rate."""

    inner: Any

    def init(self, y: Any) -> Any:
        return self.inner.init(polar(y))

    def step(self, state: Any, y: Any, reference: Any = None, applied: Any = None) -> Any:
        return self.inner.step(state, polar(y))


def through_a_model(seed: int) -> Any:
    """`identify`, then `train`. It is told the reward's formula and the range of the starts."""
    wide = {"episode_steps": 50, "options": {"y_init": 7.0}}
    logs = dc.collect("Pendulum-v1", steps=MODEL_STEPS, seed=seed, **wide)
    logs = [dc.Log(log.u, polar(log.y), dt=log.dt, outputs=("angle", "rate")) for log in logs]
    plant = dc.identify(logs, angles=("angle",), input_limits=(-2, 2), seed=seed).plant
    C, y = dc.linearize(plant, [0, 0], [0]).C, plant.observe([0, 0])
    start = dc.uniform(*(np.linalg.solve(C, [side * np.pi, side] - y) for side in (-1, 1)))
    task = dc.Task(plant, output_cost=lambda y, u, _: pendulum.cost(y, u), start=start, horizon=200)
    return OnObservations(dc.train(task, seed=seed, progress=False).policy)


def swinging_up(seeds: int) -> None:
    header("method", "steps", "return, by seed")
    for observer, latent in (("linear", 4), ("neural", 8)):
        settings: Any = {"latent": latent, "R": 0.001, "observer": observer}
        runs = [dc.learn_latent("Pendulum-v1", seed=200 + s, **settings) for s in range(seeds)]
        returns = ", ".join(f"{pendulum_return(run.policy):.0f}" for run in runs)
        row(f"learn_latent, {observer} observer", runs[0].steps, returns)
    returns = [f"{pendulum_return(through_a_model(200 + s)):.1f}" for s in range(seeds)]
    row("`identify`, then `train`", MODEL_STEPS, ", ".join(returns))
    row(SAC[0], SAC[1], str(SAC[2]))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    count = int(sys.argv[1]) if sys.argv[1:] else 5
    balancing(count)
    swinging_up(count)
