"""All margins of a loop, beside python-control's `stability_margins` plus `disk_margins`.

python-control is given 1000 frequencies for the disk margin. With several inputs it computes that
alone, as `stability_margins` takes one input.
"""

import functools
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import control
import numpy as np

import dcontrol as dc
from plants import cartpole

from .timing import header, once, row, seconds


def loop(states: int, inputs: int, dt: float | None) -> dc.StateSpace:
    """A random plant under its LQG controller."""
    rng, n = np.random.default_rng(states), states // 2
    A = rng.normal(size=(n, n)) / n**0.5 - 0.8 * np.eye(n)
    plant = dc.StateSpace(A, rng.normal(size=(n, inputs)), rng.normal(size=(inputs, n)))
    plant = plant if dt is None else plant.sample(dt)
    weights = (np.eye(n), 0.01 * np.eye(inputs))
    return -dc.lqg(plant, *weights, *weights).controller * plant


def with_control(peer: Any, frequencies: np.ndarray) -> Any:
    classic = control.stability_margins(peer, returnall=True) if peer.issiso() else None
    return classic, control.disk_margins(peer, frequencies)


def main() -> None:
    warnings.simplefilter("ignore")
    header(
        "states",
        "inputs",
        "dt",
        "dcontrol (ms)",
        "python-control (ms)",
        "ratio",
        "disk: ours / theirs",
    )
    for states, inputs, dt in (
        (4, 1, None),
        (4, 1, 0.05),
        (12, 1, None),
        (30, 1, 0.05),
        (8, 2, None),
        (12, 3, 0.05),
        (20, 4, None),
    ):
        ours = loop(states, inputs, dt)
        peer = control.ss(ours.A, ours.B, ours.C, ours.D, dt or 0)
        frequencies = np.geomspace(1e-2, 1e3 if dt is None else np.pi / dt, 1000)
        calls = (
            functools.partial(dc.margins, ours),
            functools.partial(with_control, peer, frequencies),
        )
        times = seconds(*calls)
        agreement = f"{calls[0]().disk / calls[1]()[1][0]:.4f}"
        row(
            states, inputs, dt or "", 1e3 * times[0], 1e3 * times[1], times[1] / times[0], agreement
        )

    header("case", "seconds")
    for inputs in (1, 3):
        row(
            f"200 states, {inputs} input(s)",
            once(functools.partial(dc.margins, loop(200, inputs, 0.05))),
        )
    task = cartpole.positions_task()
    call = functools.partial(dc.margins, task.plant, dc.LatentLQR(task))
    row("a recurrent latent LQR on the cart-pole, first call", once(call))
    row("the same, again", once(call))
    task = cartpole.task()
    dc.save(dc.train(task, progress=False).policy, path := Path(tempfile.mkdtemp(), "policy.dcz"))
    subprocess.run([sys.executable, "-m", __name__, path], check=True)


if __name__ == "__main__":
    task, policy, found = cartpole.task(), dc.load(sys.argv[1]), []
    row(
        "the trained cart-pole in a new process",
        once(lambda: found.append(dc.margins(task, policy))),
    )
    row("then its tested margins", once(lambda: found[0].tested))
