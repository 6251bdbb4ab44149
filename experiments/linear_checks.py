"""Linear plants with no limits, and a check of a policy's margins on them in plain NumPy.

python -m experiments.linear_checks [seeds]
"""

import sys
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.linalg

import dcontrol as dc

from .acceptance import span
from .benchmarks.timing import header, row


class LinearRig(NamedTuple):
    """`x' = A x + B u`, `y = C x`, after `delay` samples. Starts are within `size` of zero."""

    task: dc.Task
    A: np.ndarray
    B: np.ndarray
    C: np.ndarray
    delay: int
    size: np.ndarray


def _rig(
    F: Any, G: Any, C: Any, dt: float, delay: int, size: Any, weights: Any, horizon: int
) -> LinearRig:
    G, C, size, weights = (np.array(a, float) for a in (G, C, size, weights))
    n, m = G.shape
    A, B = np.split(
        scipy.linalg.expm(dt * np.block([[np.array(F), G], [np.zeros((m, n + m))]]))[:n], [n], 1
    )
    sizes = {"states": n, "inputs": m, "output": lambda x, u, p: C @ x}
    plant = dc.discrete(lambda x, u, p: A @ x + B @ u, dt=dt, delay=delay * dt, **sizes)

    def cost(x: Any, u: Any) -> Any:
        return weights[:n] @ x**2 + weights[n:] @ u**2

    task = dc.Task(plant, cost=cost, start=dc.uniform(-size, size), horizon=horizon)
    return LinearRig(task, A, B, C, delay, size)


def belt_drive() -> LinearRig:
    """A load on a soft belt, with only its position measured."""
    F = [[0, 1, 0, 0], [-40, -0.5, 40, 0.2], [0, 0, 0, 1], [20, 0.1, -20, -0.1]]
    G, C = [[0], [1], [0], [0]], [[0, 0, 1, 0]]
    return _rig(F, G, C, 0.05, 1, [0.1, 0.1, 0.1, 0.1], [0, 0, 1, 0, 1e-3], 200)


def mixer() -> LinearRig:
    """Two coupled lags on each of two outputs, behind eight samples of dead time."""
    F = [[-1, 0, 0, 0], [0, -0.5, 0, 0], [0.2, 0.12, -0.2, 0], [-0.05, 0.1, 0, -0.1]]
    G, C = [[1, 0], [0, 0.5], [0, 0], [0, 0]], np.eye(4)[2:]
    return _rig(F, G, C, 0.25, 8, [0, 0, 1, 1], [0, 0, 1, 1, 0.01, 0.01], 200)


def levitator() -> LinearRig:
    """An unstable ball under a slow coil, with its height measured."""
    F = [[0, 1, 0], [900, 0, -20], [0, 0, -300]]
    return _rig(F, [[0], [0], [300]], [[1, 0, 0]], 0.001, 1, [2e-3, 0, 0], [1e6, 0, 0, 10], 400)


def comes_to_rest(rig: LinearRig, policy: Any, margins: dc.Margins, steps: int = 300_000) -> bool:
    """From 1% to 100% of the starts' size, at 90% of each margin of each input in turn.

    So near a margin that can take long: the state must fall to a hundredth of its peak.
    """
    m, (low, high) = rig.B.shape[1], margins.gain
    late = int(min(0.9 * margins.delay / rig.task.plant.dt, 200))
    changes = [(max(low, 0.05) ** 0.9, 0), (min(high, 100) ** 0.9, 0), (1, late)]
    own = [
        (np.where(i, gain, 1), i * delay) for gain, delay in changes for i in np.eye(m, dtype=int)
    ]
    starts = np.random.default_rng(1).uniform(-1, 1, (8, len(rig.size))) * rig.size
    starts *= np.geomspace(0.01, 1, 8)[:, None]
    gains, delays = (np.repeat(part, len(starts), 0) for part in zip(*own, strict=True))
    x = np.tile(starts, (len(own), 1))
    sent, rows = np.zeros((rig.delay + late + 1, len(x), m)), np.indices(delays.shape)
    state, step = jax.vmap(policy.init)(x @ rig.C.T), jax.jit(jax.vmap(policy.step))
    sizes = np.zeros((steps, len(x)))
    for k in range(steps):
        state, sent[k % len(sent)] = step(state, x @ rig.C.T)
        acting = sent[(k - rig.delay - delays) % len(sent), *rows]
        x = x @ rig.A.T + (gains * acting) @ rig.B.T
        sizes[k] = np.linalg.norm(x, axis=1)
        is_due = k % 2000 == 1999
        if is_due and np.all(sizes[k - 999 : k + 1].max(0) < 1e-2 * sizes[:2000].max(0)):
            return True
    return False


def main(seeds: int) -> None:
    header("plant", "require", "gain (dB)", "phase (deg)", "delay (s)", "comes to rest")
    for make, wanted in (
        (belt_drive, {"delay": 0.6}),
        (mixer, {"gain_db": 18}),
        (levitator, {"phase_deg": 50}),
    ):
        rig = make()
        for require in (None, wanted):
            runs = [
                dc.train(rig.task, seed=s, require=require, progress=False) for s in range(seeds)
            ]
            figures = zip(
                *((r.margins.gain_db, r.margins.phase_deg, r.margins.delay) for r in runs),
                strict=True,
            )
            rests = sum(comes_to_rest(rig, run.policy, run.margins) for run in runs)
            cells = map(span, figures, (".1f", ".0f", ".3g"))
            row(make.__name__, require or "", *cells, f"{rests} of {seeds}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 5)
