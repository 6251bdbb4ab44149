"""Does the fast-mode penalty help a neural policy with a derivative branch?

python -m experiments.derivative_feedback [seeds] [figure.png]

A two-layer MLP and its branch are trained with and without the penalty, at three sample times.
Each seed starts both from the same random derivative gain, of a fast-mode radius between 0.2 and
1.4. Both keep the loss on the whole loop's spectral radius. Rates are among the outputs.
Every policy is judged on the same 200 starts; the variance is that between those episodes.
"""

import sys
import warnings
from typing import Any

import jax
import numpy as np
from matplotlib.figure import Figure

import dcontrol as dc
from plants import cartpole, quadrotor

from .benchmarks.timing import header, row

SECONDS = 3.0
STUDIES = (
    (cartpole, (0.3, 0.2, 0.3, 0.3), (0.1, 0.05, 0.025)),
    (quadrotor, (0.5, 0.5, 0.3, 0.3, 0.3, 0.5), (0.1, 0.05, 0.025)),
)


def first_policy(task: Any, seed: int) -> Any:
    rng, goal = np.random.default_rng(seed), task.goal
    slopes = dc.local_jacobians(task.plant, goal.x, goal.u)
    through = np.asarray(slopes.C @ slopes.B)
    gain = rng.normal(size=(len(goal.u),) * 2) @ np.linalg.pinv(through)
    gain *= rng.uniform(0.2, 1.4) / dc.spectral_radius(through @ gain)
    return dc.WithDerivative(dc.MLP(task, hidden=(32, 32), seed=seed), gain, dt=task.plant.dt)


def trial(task: Any, reach: Any, seed: int, penalty: bool) -> dict[str, float]:
    options = {"seed": seed, "fast_mode_penalty": penalty, "effort": 0.4, "progress": False}
    try:
        run = dc.train(task, first_policy(task, seed), **options)
    except dc.TrainingError as error:
        run = error.run
    dt, (low, high) = task.plant.dt, task.plant.input_limits
    starts = np.random.default_rng(0).uniform(-1, 1, (200, len(reach))) * reach
    paths = dc.simulate(task.plant, run.policy, starts, steps=task.horizon)
    costs = jax.vmap(jax.vmap(task.cost.function))(paths.x[:, :-1], paths.u)
    returns = -dt * np.sum(np.asarray(costs), axis=1)
    # The second difference has no gain at low frequency, and a gain of 4 at the Nyquist frequency.
    chatter = np.diff(paths.u / ((high - low) / 2), 2, axis=1) / 4
    return {
        "return": returns.mean(),
        "variance": returns.var(),
        "energy": np.mean(chatter**2),
    } | stability(task.plant, run.policy)


def stability(plant: Any, policy: Any) -> dict[str, float]:
    found = dc.margins(plant, policy)
    faster = dc.margins(plant.replace(dt=plant.dt / 10), policy.replace(dt=plant.dt / 10))
    return {
        "radius": found.fast_mode_radius,
        "unstable": not found.stable,
        "unstable faster": not faster.stable,
        "radius faster": faster.spectral_radius,
    }


def plot(results: dict[str, list[dict[str, float]]], path: str) -> None:
    figure = Figure(figsize=(6.5, 4.2), layout="constrained")
    axes = figure.subplots()
    for (label, group), marker in zip(results.items(), "+x.", strict=True):
        axes.plot(
            *np.array([(r["radius"], r["radius faster"]) for r in group]).T, marker, label=label
        )
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.axhline(1, color="grey", linewidth=0.8)
    axes.set(xlabel="fast-mode radius", ylabel="spectral radius at a tenth of h")
    axes.legend()
    figure.savefig(path, dpi=90)


def main(seeds: int, path: str | None) -> None:
    warnings.simplefilter("ignore")
    titles = ("return", "its variance", "high-frequency energy", "largest radius", "unstable")
    header("plant", "h (s)", "penalty", *titles, "unstable at h/10")
    labels = ("before training", "trained without the penalty", "trained with it")
    results: dict[str, list[dict[str, float]]] = {label: [] for label in labels}
    for module, reach, sample_times in STUDIES:
        start = dc.uniform(-np.array(reach), reach)
        for dt in sample_times:
            plant = module.plant().replace(dt=dt)
            task = dc.Task(plant, cost=module.cost, start=start, horizon=round(SECONDS / dt))
            results[labels[0]] += [stability(plant, first_policy(task, s)) for s in range(seeds)]
            for penalty in (False, True):
                trials = [trial(task, reach, seed, penalty) for seed in range(seeds)]
                results[labels[1 + penalty]] += trials
                of = {name: np.array([t[name] for t in trials]) for name in trials[0]}
                figures = (of["return"].mean(), of["variance"].mean(), of["energy"].mean())
                counts = (f"{of[k].sum()} of {seeds}" for k in ("unstable", "unstable faster"))
                name = module.__name__.split(".")[-1]
                row(name, dt, "yes" if penalty else "no", *figures, of["radius"].max(), *counts)
    header("policies", "fast-mode radius", "count", "unstable", "unstable at h/10")
    for label, group in results.items():
        for above in (False, True):
            part = [r for r in group if (r["radius"] >= 1) == above]
            counts = (sum(r[k] for r in part) for k in ("unstable", "unstable faster"))
            row(label, "1 or more" if above else "below 1", len(part), *counts)
    if path:
        plot(results, path)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 10, sys.argv[2] if sys.argv[2:] else None)
