"""The peak memory of a gradient through a very long rollout, in a process of its own."""

import resource
import subprocess
import sys
import time

from .timing import header, row

STEPS, BATCH = 100_000, 64


def measure() -> None:
    import numpy as np

    import dcontrol as dc
    from plants import cartpole

    plant, start = cartpole.plant(("position", "angle")), dc.uniform(-0.05, np.full(4, 0.05))
    short, long = (dc.Task(plant, cost=cartpole.cost, start=start, horizon=h) for h in (120, STEPS))
    policy, x0 = dc.LatentLQR(short), np.random.default_rng(0).uniform(-0.05, 0.05, (BATCH, 4))
    begun = time.perf_counter()
    cost, gradient = dc.compile(long, policy).value_and_grad(policy, x0)
    assert np.isfinite(cost) and np.isfinite(gradient.model.A).all()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    row(f"recurrent latent LQR, {STEPS} steps, batch {BATCH}", time.perf_counter() - begun, peak)


def main() -> None:
    header("gradient", "seconds, compilation included", "peak memory (GB)")
    subprocess.run([sys.executable, "-m", __name__], check=True)


if __name__ == "__main__":
    measure()
