"""`identify` as the log grows, each size in a new process. Compilation is included."""

import resource
import subprocess
import sys
import time

import numpy as np
import scipy.signal

import dcontrol as dc

from .timing import header, row


def record(samples: int, seed: int = 0) -> dc.Log:
    """A resonance between a soft input and a saturating sensor, with noise of 0.03."""
    rng = np.random.default_rng(seed)
    u = np.repeat(rng.normal(size=samples // 2), 2)
    inner = scipy.signal.lfilter([0, 0.12, 0.05], [1, -1.4, 0.65], u + 0.2 * u**2)
    return dc.Log(u, np.tanh(inner) + 0.03 * rng.normal(size=samples), dt=0.01)


def main() -> None:
    header("samples", "seconds", "peak memory (GB)", "free-run error on a new log (noise: 0.03)")
    for samples in (2500, 25_000, 250_000):
        subprocess.run([sys.executable, "-m", __name__, str(samples)], check=True)


if __name__ == "__main__":
    log, new, start = record(int(sys.argv[1])), record(2000, 1), time.perf_counter()
    model, seconds = dc.identify(log, states=2), time.perf_counter() - start
    error = np.sqrt(np.mean((model.simulate(new) - new.y) ** 2))
    row(len(log), seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6, error)
