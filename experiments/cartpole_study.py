"""Swing a cart-pole up with a model that was learned from 2500 samples: three schemes compared.

python -m experiments.cartpole_study [DATA SETS] [FIGURE]

The plant and the protocol are Raiko and Tornio's. The learner is told only which output is an
angle, and that there are four states. Direct control cannot swing up by imitating random forces,
so its model is fitted to demonstrations by an MPC that knows the true equations. It and the
model on raw outputs use the first data set only.
"""

import dataclasses
import sys
import time
from typing import Any

import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

import dcontrol as dc
from experiments.benchmarks.timing import header, row
from plants import cartpole

SAMPLES, RUNS, STEPS, HORIZON, WALL = 2500, 100, 60, 40, 3.0
TRACK = {"position": (-2.5, 2.5)}
FIRST_SEED = 10
"""The cost's weights and the library's defaults were chosen on lower seeds."""

SETTINGS = [(noise, seen) for seen in (2, 4) for noise in (0.1, 0.001)]


def dynamics(x: Any, u: Any, p: Any) -> Any:
    return cartpole.dynamics(x, u - 0.05 * jnp.sign(x[2]), p)


def true_plant(noise: float, seen: int) -> dc.Plant:
    """With Coulomb friction on the cart. The first `seen` states are measured."""
    return dc.continuous(
        dynamics,
        dt=0.05,
        states=cartpole.STATES,
        inputs=("force",),
        outputs=cartpole.STATES[:seen],
        params=cartpole.plant().params | {"cart_friction": 0.0},
        input_limits=(-10.0, 10.0),
        angles=("angle",),
        process_noise=0.001,
        sensor_noise=noise,
        substeps=4,
    )


def hanging(count: int, seed: int) -> np.ndarray:
    return np.array([0, np.pi, 0, 0]) + np.random.default_rng(seed).normal(0, 0.1, (count, 4))


def as_log(plant: dc.Plant, u: np.ndarray, y: np.ndarray) -> dc.Log:
    y = np.column_stack([y[:, 0], np.angle(np.exp(1j * y[:, 1])), y[:, 2:]])
    return dc.Log(u, y, dt=plant.dt, inputs=plant.inputs, outputs=plant.outputs)


def random_forces(plant: dc.Plant, seed: int) -> dc.Log:
    """Random pushes, a spring that keeps off the walls, and spells of pumping the pole over."""
    rng = np.random.default_rng(seed)
    pushes = np.repeat(rng.uniform(-10, 10, SAMPLES), rng.integers(1, 7, SAMPLES))
    x, rows = hanging(1, seed)[0], []
    for push, pump in zip(pushes, np.repeat(rng.uniform(-2, 8, SAMPLES // 50), 50), strict=False):
        push -= pump * np.sign(x[3] * np.cos(x[1])) * (abs(x[3]) < 9)
        u = np.clip([push - 5 * x[0] - 2.5 * x[2]], -10, 10)
        rows.append((u, plant.observe(x) + rng.normal(0, plant.signals.sensor_noise)))
        x = plant.step(x, u) + rng.normal(0, plant.signals.process_noise)
    return as_log(plant, *map(np.array, zip(*rows, strict=True)))


def demonstrations(plant: dc.Plant, seed: int) -> list[dc.Log]:
    rng, count = np.random.default_rng(seed), SAMPLES // STEPS
    expert = dc.MPC(cartpole.task(), horizon=HORIZON)
    shoves = rng.normal(0, 1, (count, STEPS, 1))
    shown = dc.simulate(
        true_plant(0, 4), expert, hanging(count, seed), steps=STEPS, disturbance=shoves
    )
    seen = shown.y[..., : len(plant.outputs)]
    seen = seen + rng.normal(0, plant.signals.sensor_noise, seen.shape)
    return [as_log(plant, u, y) for u, y in zip(shown.u, seen, strict=True)]


def fitted(logs: Any, states: int, seed: int) -> dc.Model:
    return dc.identify(logs, states=states, angles=("angle",), input_limits=(-10, 10), seed=seed)


def output_cost(y: Any, u: Any, reference: Any) -> Any:
    return 2 * (1 - jnp.cos(y[1])) + 0.1 * y[0] ** 2 + 0.02 * u[0] ** 2


def task_on(learned: dc.Plant) -> dc.Task:
    return dc.Task(
        learned, output_cost=output_cost, goal={"position": 0, "angle": 0}, horizon=STEPS
    )


def successes(plant: dc.Plant, policy: Any, seed: int) -> int:
    x = dc.simulate(plant, policy, hanging(RUNS, 100 + seed), steps=STEPS, seed=seed).x
    upright = (np.cos(x[:, -1, 1]) > np.cos(0.133 * np.pi)) & (np.abs(x[:, -1, 3]) < 2)
    return int(np.sum(upright & (np.abs(x[:, :, 0]).max(1) < WALL)))


def on_raw_outputs(plant: dc.Plant, seed: int) -> int:
    """MPC on a model whose state is the last output, taken at its word."""
    raw = fitted(random_forces(plant, seed), len(plant.outputs), seed).plant
    trusting = dataclasses.replace(raw.signals, sensor_noise=1e-4 * raw.signals.sensor_noise)
    try:
        task = task_on(dataclasses.replace(raw, signals=trusting))
        return successes(
            plant, dc.MPC(task, horizon=HORIZON, limits=TRACK, offset_free=False), seed
        )
    except dc.InputError:  # This model cannot rest upright, so there is no controller.
        return 0


def planned(plant: dc.Plant, seed: int) -> tuple[int, int, float]:
    """The successes of MPC and of inference control, and the seconds that the fit took."""
    log, start = random_forces(plant, seed), time.perf_counter()
    learned = fitted(log, 4, seed).plant
    seconds, task = time.perf_counter() - start, task_on(learned)
    mpc = successes(plant, dc.MPC(task, horizon=HORIZON, limits=TRACK), seed)
    return mpc, successes(plant, dc.InferenceControl(task, horizon=HORIZON), seed), seconds


def direct(plant: dc.Plant, seed: int) -> int:
    return successes(plant, dc.DirectControl(fitted(demonstrations(plant, seed), 4, seed)), seed)


def draw(path: str) -> None:
    """One swing-up from noisy positions alone, with the plans that were made on the way."""
    plant, rng = true_plant(0.1, 2), np.random.default_rng(0)
    learned = fitted(random_forces(plant, 0), 4, 0).plant
    mpc, x = dc.MPC(task_on(learned), horizon=HORIZON, limits=TRACK), hanging(1, 0)[0]
    figure = Figure(figsize=(7, 5.5), layout="constrained")
    axes, state, rows = figure.subplots(3, 1, sharex=True), None, []
    for k in range(STEPS):
        y = plant.observe(x) + rng.normal(0, 0.1, 2)
        state, u = mpc.step(state or mpc.init(y), y)
        if k % 6 == 0:
            plan = np.column_stack([[learned.observe(z) for z in state.plan.x[:-1]], state.plan.u])
            plan[:, 1] += 2 * np.pi * np.round((x[1] - plan[0, 1]) / (2 * np.pi))
            for panel, column in zip(axes, plan.T, strict=True):
                label = "predicted" if k == 0 else None
                panel.plot(
                    (k + np.arange(HORIZON)) * plant.dt, column, color="0.7", lw=0.8, label=label
                )
        rows.append([x[0], x[1], u[0], *y])
        x = plant.step(x, u)
    t, columns = np.arange(STEPS) * plant.dt, np.transpose(rows)
    for i, name in enumerate(("position (m)", "angle (rad)", "force (N)")):
        axes[i].plot(t, columns[i], color="#1f63a8", label="true")
        if i < 2:
            axes[i].plot(t, columns[3 + i], ".", color="#d9641e", markersize=3, label="measured")
        axes[i].set_ylabel(name)
    axes[0].set_title("MPC on a learned model, from noisy position and angle")
    axes[1].legend(frameon=False)
    axes[2].set(xlabel="time (s)", xlim=(0, t[-1]))
    figure.savefig(path, dpi=90)


def main(data_sets: int = 3, figure: str | None = None) -> None:
    header("Measured", "Noise", "MPC", "Inference", "Fit (s)", "Direct", "MPC on raw outputs")
    for noise, seen in SETTINGS:
        plant = true_plant(noise, seen)
        found = np.array([planned(plant, FIRST_SEED + i) for i in range(data_sets)])
        cells = [f"{np.median(c):.0f} ({c.min():.0f} to {c.max():.0f})" for c in found.T]
        others = direct(plant, FIRST_SEED), on_raw_outputs(plant, FIRST_SEED)
        row("all states" if seen == 4 else "no rates", noise, *cells, *others)
    if figure:
        draw(figure)


if __name__ == "__main__":
    main(*(kind(text) for kind, text in zip((int, str), sys.argv[1:], strict=False)))
