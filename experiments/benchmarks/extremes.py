"""Gradients through rollouts of extreme size, each in a process of its own."""

import resource
import subprocess
import sys

import jax
import numpy as np

import dcontrol as dc
from plants import cartpole

from .machines import MACHINES
from .rollouts import near_lqr, starts, task_of
from .timing import header, once, row

BATCH = 64


def long_horizon() -> tuple[dc.Task, object]:
    plant, start = cartpole.plant(("position", "angle")), dc.uniform(-0.05, np.full(4, 0.05))
    short, long = (
        dc.Task(plant, cost=cartpole.cost, start=start, horizon=h) for h in (120, 100_000)
    )
    return long, dc.LatentLQR(short)


def many_states() -> tuple[dc.Task, object]:
    task = task_of(MACHINES["pendulums"]._replace(states=400))
    return task, near_lqr(task, ())


def wide_network() -> tuple[dc.Task, object]:
    task = task_of(MACHINES["drone"])
    return task, near_lqr(task, (512, 512))


CASES = {
    "100,000 steps, a recurrent latent LQR": long_horizon,
    "400 states": many_states,
    "a 512 x 512 network": wide_network,
}


def measure(name: str) -> None:
    task, policy = CASES[name]()
    program, x0 = dc.compile(task, policy), starts(BATCH, len(task.plant.states)) / 2
    times = [once(lambda: program.value_and_grad(policy, x0)) for _ in range(2)]
    assert all(np.isfinite(a).all() for a in jax.tree.leaves(program.value_and_grad(policy, x0)))
    assert program.backend(policy) == "native"
    row(name, *times, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6)


def main() -> None:
    header(f"gradient at batch {BATCH}", "first call (s)", "again (s)", "peak memory (GB)")
    for name in CASES:
        subprocess.run([sys.executable, "-m", __name__, name], check=True)


if __name__ == "__main__":
    measure(sys.argv[1])
