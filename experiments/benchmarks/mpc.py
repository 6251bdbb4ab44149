"""One MPC step from Python, beside CasADi with IPOPT and with Fatrop on the same problem.

All three use one RK4 step a sample, the same costs and input limits, and start each solve from
their last plan, shifted. CasADi's first guess is dcontrol's first plan, so that all settle in the
same local minimum. The same random force disturbs each loop, so no warm start is ever exact.
"""

import dataclasses
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import casadi as ca
import numpy as np

import dcontrol as dc
from plants import cartpole, quadrotor

from .timing import header, row

STEPS = 120


class _Symbolic:
    """Stands in for jax.numpy, so that CasADi gets the very equations of `plants/`."""

    sin, cos, array = staticmethod(ca.sin), staticmethod(ca.cos), staticmethod(ca.vcat)
    sum = staticmethod(ca.sum1)


def casadi_law(module: Any, mpc: dc.MPC, solver: str, first: Any) -> Callable[[Any], Any]:
    plant, N, goal = mpc.plant, mpc.horizon, mpc.regulator
    n, m, h = len(plant.states), len(plant.inputs), plant.dt
    params = {name: float(value) for name, value in plant.params.items()}
    x, u, start = ca.SX.sym("x", n), ca.SX.sym("u", m), ca.SX.sym("start", n)
    with mock.patch.object(module, "jnp", _Symbolic):
        f = ca.Function("f", [x, u], [module.dynamics(ca.vertsplit(x), u, params)])
        cost = ca.Function("cost", [x, u], [module.cost(ca.vertsplit(x), u)])
    k1 = f(x, u)
    k2 = f(x + h / 2 * k1, u)
    k3 = f(x + h / 2 * k2, u)
    step = ca.Function("step", [x, u], [x + h / 6 * (k1 + 2 * k2 + 2 * k3 + f(x + h * k3, u))])
    X = [ca.SX.sym(f"x{k}", n) for k in range(N + 1)]
    U = [ca.SX.sym(f"u{k}", m) for k in range(N)]
    angle = int(np.argmax(plant.signals.state_angles))
    end = ca.vertsplit(X[N])
    total = goal.P[angle, angle] * (1 - ca.cos(end[angle])) ** 2
    end[angle] = ca.sin(end[angle])
    total += ca.bilin(goal.P, ca.vcat(end)) + sum(cost(X[k], U[k]) for k in range(N))
    gaps = [X[k + 1] - step(X[k], U[k]) for k in range(N)]
    gaps.insert(1, X[0] - start)
    unknowns = ca.vcat([*(v for pair in zip(X, U, strict=False) for v in pair), X[N]])
    options: dict[str, Any] = {"print_time": False, solver: {"print_level": 0, "tol": 1e-4}}
    if solver == "fatrop":
        options |= {"structure_detection": "auto", "equality": [True] * (n * (N + 1))}
        options[solver] |= {"mu_init": 1e-4}
    else:
        options[solver] |= {"sb": "yes", "warm_start_init_point": "yes", "mu_init": 1e-4}
    problem = {"x": unknowns, "f": total, "g": ca.vcat(gaps), "p": start}
    solve = ca.nlpsol("mpc", solver, problem, options)
    low, high = (
        ca.DM(np.tile(np.r_[np.full(n, side * np.inf), end], N + 1)[:-m])
        for side, end in zip((-1, 1), plant.input_limits, strict=True)
    )
    memory = {"x0": np.r_[np.hstack([first.x[:-1], first.u]).ravel(), first.x[-1]]}

    def law(y: Any) -> Any:
        found = solve(**memory, p=y, lbx=low, ubx=high, lbg=0, ubg=0)
        for name, key, size in (
            ("x", "x0", n + m),
            ("lam_x", "lam_x0", n + m),
            ("lam_g", "lam_g0", n),
        ):
            values = found[name].full().ravel()
            memory[key] = np.r_[values[size:], values[-size:]]
        return found["x"].full().ravel()[n : n + m]

    return law


def own_law(mpc: dc.MPC, x0: Any) -> Callable[[Any], Any]:
    memory = [mpc.init(x0)]

    def law(y: Any) -> Any:
        memory[0], u = mpc.step(memory[0], y)
        return u

    return law


def closed_loops(task: dc.Task, laws: list[Any], x0: Any) -> tuple[np.ndarray, np.ndarray]:
    """The time of each step of each law, and each loop's cost. They take turns of ten steps."""
    low, high = task.plant.input_limits
    pushes = np.random.default_rng(0).normal(0, (high - low) / 100, (STEPS, len(low)))
    x, times, costs = [x0] * len(laws), np.zeros((len(laws), STEPS)), np.zeros(len(laws))
    for block in np.arange(STEPS).reshape(-1, 10):
        for i, law in enumerate(laws):
            for k in block:
                start = time.perf_counter()
                u = law(x[i])
                times[i, k] = time.perf_counter() - start
                costs[i] += float(task.cost.function(x[i], u))
                x[i] = task.plant.step(x[i], u + pushes[k])
    return times, costs


def main() -> None:
    titles = (
        "Median step (ms)",
        "IPOPT",
        "Fatrop",
        "Ratio",
        "Ratio of means",
        "Cost over CasADi's",
    )
    header("Plant", "Horizon", *titles, "Build and first step (s)", "Offset-free (s)")
    for module, x0 in ((cartpole, [0.1, 3.0, 0, 0]), (quadrotor, [2.0, -1, 0.8, 0, 0, 0])):
        task, x0 = module.task(), np.array(x0)
        plant = task.plant.with_integrator(dataclasses.replace(task.plant.integrator, substeps=1))
        task = dc.Task(plant, cost=module.cost, start=task.start.function, horizon=task.horizon)
        for horizon in (40, 80, 160):
            start = time.perf_counter()
            mpc = dc.MPC(task, horizon=horizon)
            first = mpc.step(mpc.init(x0), x0)[0].plan
            built = time.perf_counter() - start
            peers = [casadi_law(module, mpc, solver, first) for solver in ("ipopt", "fatrop")]
            times, costs = closed_loops(task, [own_law(mpc, x0), *peers], x0)
            median, mean = 1e3 * np.median(times, 1), times[:, 1:].mean(1)
            ratios = (median[1:].min() / median[0], mean[1:].min() / mean[0])
            start = time.perf_counter()
            free = dc.MPC(task, horizon=horizon, offset_free=True)
            free.step(free.init(x0), x0)
            firsts = (built, time.perf_counter() - start)
            name = module.__name__.split(".")[-1]
            row(name, horizon, *median, *ratios, f"{costs[0] / costs[1:].min():.4f}", *firsts)
