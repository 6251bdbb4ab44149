"""The features that have no peer here: the first call, later calls, and later calls under `jit`.

Each runs on a chain of 2 masses and on one of 20, with ten times the steps or samples too.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import dcontrol as dc
from plants import chain

from .timing import header, once, row, seconds


def cases(size: int, folder: Path) -> dict[str, tuple[Callable[[Any], Any], bool]]:
    """Functions of a state, each with whether it can run under `jit`. Later ones use `made`."""
    plant, n, steps, made = chain.plant(2 * size), 4 * size, 200 * size, {}
    rng, eye, saved = np.random.default_rng(0), np.eye(n), folder / "policy"
    u, y = rng.normal(size=(steps, 1)), rng.normal(0, 0.1, (steps, n))
    noise = {"process_noise": 0.01, "sensor_noise": 0.1}
    table = np.column_stack([np.arange(50 * steps), rng.normal(size=(50 * steps, 3))])
    np.savetxt(folder / "log.csv", table, "%.8g", ",", header="t,u,a,b", comments="")
    columns = {"inputs": "u", "outputs": ["a", "b"], "time": "t"}

    def making(name: str, make: Callable[[], Any]) -> tuple[Callable[[Any], Any], bool]:
        return lambda _: made.update({name: make()}), False

    def stepping(name: str) -> tuple[Callable[[Any], Any], bool]:
        def step(y: Any) -> Any:
            if (name, "state") not in made:
                made[name, "state"] = made[name].step(made[name].init(y), y)[0]
            return made[name].step(made[name, "state"], y)[1]

        return step, True

    return {
        "Task": making("task", lambda: chain.task(2 * size)),
        "plant.step": (lambda x: plant.step(x, [0.1]), True),
        "trim": (lambda x: dc.trim(plant, x=x, fix={"force": 0.1}).x, True),
        "linearize": (lambda x: dc.linearize(plant, x, [0.0]).A, True),
        "lqg": (lambda x: dc.lqg(dc.linearize(plant, x, [0]), eye, 1, eye, eye).cost, True),
        "LatentLQR": making("lqr", lambda: dc.LatentLQR(made["task"])),
        "its step": stepping("lqr"),
        "simulate": (lambda x: dc.simulate(plant, made["lqr"], x, steps=steps).x, True),
        "evaluate": (lambda _: dc.evaluate(made["task"], made["lqr"], episodes=100).cost, False),
        "margins": (lambda _: dc.margins(plant, made["lqr"]).disk, False),
        "save and load": (lambda _: [dc.save(made["lqr"], saved), dc.load(saved)], False),
        "export_c": (lambda _: dc.export_c(made["lqr"], folder / "c"), False),
        "MPC": making("mpc", lambda: dc.MPC(made["task"], horizon=20)),
        "MPC step": stepping("mpc"),
        "LatentMPC": making("latent", lambda: dc.LatentMPC(made["lqr"], horizon=20)),
        "LatentMPC step": stepping("latent"),
        "filter_states": (lambda x: dc.filter_states(plant, (u, y), x0=x, **noise).x, True),
        "read_log (50 x the steps)": (lambda _: dc.read_log(folder / "log.csv", **columns), False),
    }


def timed(call: Callable[[Any], Any], x: np.ndarray, traceable: bool) -> list[Any]:
    first, jitted = once(lambda: call(x)), jax.jit(call)
    calls = [lambda: call(x), lambda: jitted(x)][: 1 + traceable]
    if once(calls[0]) < 0.1:
        again = seconds(*calls, budget=0.1)
    else:
        again = [min(once(call), once(call)) for call in calls]
    return [first, *(f"{1e3 * t:,.2f}" for t in again), ""][:3]


def main() -> None:
    titles = ("first (s)", "again (ms)", "under jit (ms)")
    header(
        "feature",
        *(f"{states} states: {t}" if t == titles[0] else t for states in (4, 40) for t in titles),
    )
    found: dict[str, list[Any]] = {}
    for size in (1, 10):
        with tempfile.TemporaryDirectory() as folder:
            for name, (call, traceable) in cases(size, Path(folder)).items():
                found.setdefault(name, []).extend(timed(call, np.full(4 * size, 0.01), traceable))
    for name, cells in found.items():
        row(name, *cells)
