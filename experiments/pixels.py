"""Train from pictures alone, and judge each policy on the true plant.

python -m experiments.pixels [setting ...] [--seeds 0 1 2 3 4]
"""

import argparse
import time
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

import dcontrol as dc
from plants import cartpole, pixel_pendulum

from .benchmarks.timing import header, row


def draw_cartpole(x: Array, u: Array, p: Any, shape: tuple[int, int]) -> Array:
    """Six metres of track on a pale ground, with a dark pole in front of a grey cart."""
    up, right = np.meshgrid(*map(np.linspace, (1.4, -3), (-1.4, 3), shape), indexing="ij")
    up, right, sin, cos = up.ravel(), right.ravel() - x[0], jnp.sin(x[1]), jnp.cos(x[1])
    along, across = up * cos + right * sin, right * cos - up * sin
    pole = jnp.exp(-(across**2 + (along - jnp.clip(along, 0, 1)) ** 2) / (2 * 0.1**2))
    cart = jnp.exp(-((right / 0.4) ** 4) - (up / 0.18) ** 2)
    return (0.9 - 0.4 * cart) * (1 - pole)


def pixel_cartpole(noise: float, shape: tuple[int, int] = (24, 48)) -> dc.Task:
    bare = cartpole.task()
    plant = dc.continuous(
        cartpole.dynamics,
        dt=bare.plant.dt,
        states=bare.plant.states,
        inputs=bare.plant.inputs,
        params=bare.plant.params,
        output=partial(draw_cartpole, shape=shape),
        input_limits=bare.plant.input_limits,
        angles=("angle",),
        sensor_noise=noise,
    )
    return dc.Task(plant, cost=cartpole.cost, start=bare.start.function, horizon=bare.horizon)


SETTINGS = {
    "clean": pixel_pendulum.task,
    "noisy": partial(pixel_pendulum.task, noise=0.05, distractor=True),
    "small": partial(pixel_pendulum.task, noise=0.05, size=16),
    "large": partial(pixel_pendulum.task, size=64),
    "cartpole": partial(pixel_cartpole, noise=0.02),
}


def on_the_grid(task: dc.Task, policy: Any) -> tuple[float, float]:
    """The pendulum's mean return from a 50 x 50 grid of starts, and the share that it holds.

    It is held if it stays within 0.2 rad of upright through the last second.
    """
    rng, returns, held = np.random.default_rng(0), [], []
    for seed, angle in enumerate(np.linspace(-np.pi, np.pi, 50)):
        blob = rng.uniform(-0.7, 0.7, (50, len(task.plant.states) - 2))
        starts = np.column_stack([np.full(50, angle), np.linspace(-1, 1, 50), blob])
        path = dc.simulate(task.plant, policy, starts, steps=task.horizon, seed=seed)
        off = (path.x[..., 0] + np.pi) % (2 * np.pi) - np.pi
        costs = off[:, :-1] ** 2 + 0.1 * path.x[:, :-1, 1] ** 2 + 0.001 * path.u[..., 0] ** 2
        returns.append(-costs.sum(1))
        held.append((np.abs(off[:, -21:]) < 0.2).all(1))
    return float(np.mean(returns)), float(np.mean(held))


def main(settings: list[str], seeds: list[int]) -> None:
    header("setting", "seed", "return", "held", "stable", "gain", "phase (deg)", "s", "CPU s")
    for name in settings:
        task = SETTINGS[name]()
        for seed in seeds:
            wall, cpu = time.perf_counter(), time.process_time()
            try:
                run = dc.train(task, seed=seed, progress=False)
            except dc.TrainingError as error:
                run = error.run
            seconds = (f"{time.perf_counter() - wall:.0f}", f"{time.process_time() - cpu:.0f}")
            mean, held = -run.evaluation.cost, run.evaluation.settled
            if name != "cartpole":
                mean, held = on_the_grid(task, run.policy)
            found = run.margins
            margins = (
                found.stable,
                "{:.2f} to {:.3g}".format(*found.gain),
                f"{found.phase_deg:.0f}",
            )
            row(name, seed, f"{mean:.1f}", f"{held:.1%}", *margins, *seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", metavar="setting", help=", ".join(SETTINGS))
    parser.add_argument("--seeds", type=int, nargs="+", default=list(range(5)))
    given = parser.parse_args()
    if unknown := set(given.settings) - set(SETTINGS):
        parser.error(f"no such setting: {', '.join(sorted(unknown))}")
    main(given.settings or ["clean", "noisy"], given.seeds)
