"""`compile(...).value_and_grad` beside plain `vmap` + `scan` of the same RK4 steps, in float32."""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import dcontrol as dc

from .machines import MACHINES, Machine
from .timing import header, once, row, seconds

STEPS = 200


class Network(eqx.Module):
    """Tanh layers. With no hidden layer it is a linear gain."""

    weights: list[jax.Array]

    def __call__(self, y: jax.Array) -> jax.Array:
        for weight in self.weights[:-1]:
            y = jnp.tanh(weight @ y)
        return self.weights[-1] @ y


def cost(x: jax.Array, u: jax.Array) -> jax.Array:
    return x @ x + 0.1 * u @ u


def task_of(machine: Machine, steps: int = STEPS) -> dc.Task:
    sizes = {"states": machine.states, "inputs": machine.inputs}
    plant = dc.continuous(
        lambda x, u, _: machine.dynamics(x, u), dt=machine.dt, substeps=1, **sizes
    )
    start = dc.uniform(-0.1, np.full(machine.states, 0.1))
    return dc.Task(plant, cost=cost, start=start, horizon=steps)


def near_lqr(task: dc.Task, hidden: tuple[int, ...]) -> Network:
    """A policy that stabilises the plant, so that both gradients are well conditioned."""
    goal, rng = task.goal, np.random.default_rng(0)
    system = dc.linearize(task.plant, goal.x, goal.u)
    gain = np.asarray(dc.lqr(system, np.eye(len(goal.x)), np.eye(len(goal.u))).K)
    sizes = (len(goal.x), *hidden)
    weights = [np.linalg.qr(rng.normal(size=(b, a)))[0] for a, b in itertools.pairwise(sizes)]
    slope = functools.reduce(lambda total, weight: weight @ total, weights, np.eye(len(goal.x)))
    return Network([jnp.asarray(w, jnp.float32) for w in (*weights, -gain @ slope.T)])


def rk4(f: Callable, x: Any, u: Any, h: float) -> Any:
    k1 = f(x, u)
    k2 = f(x + h / 2 * k1, u)
    k3 = f(x + h / 2 * k2, u)
    return x + h / 6 * (k1 + 2 * k2 + 2 * k3 + f(x + h * k3, u))


def plain(machine: Machine) -> Callable:
    def mean_cost(policy: Network, x0: jax.Array) -> jax.Array:
        def step(x: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
            u = policy(x)
            return rk4(machine.dynamics, x, u, machine.dt), cost(x, u)

        return jax.vmap(lambda x: jax.lax.scan(step, x, length=STEPS)[1].sum())(x0).mean()

    return jax.jit(jax.value_and_grad(mean_cost))


def starts(batch: int, states: int) -> jax.Array:
    return jnp.asarray(np.random.default_rng(0).uniform(-0.1, 0.1, (batch, states)), jnp.float32)


def difference(ours: Any, theirs: Any) -> float:
    pairs = zip(*map(jax.tree.leaves, (ours, theirs)), strict=True)
    return max(float(np.linalg.norm(a - b) / np.linalg.norm(b)) for a, b in pairs)


def main(batches: tuple[int, ...] = (64, 512, 4096), names: Iterable[str] = MACHINES) -> None:
    titles = (*(f"batch {b}" for b in batches), "under jit", "first call", "difference")
    header("plant", "states", "policy", *titles)
    ratios = []
    for name in names:
        machine = MACHINES[name]
        task = task_of(machine)
        for hidden in ((), (64, 64)):
            policy, theirs = near_lqr(task, hidden), plain(machine)
            program = dc.compile(task, policy)
            assert program.backend(policy) == "native"
            jitted = jax.jit(lambda policy, x0, program=program: program.value_and_grad(policy, x0))
            cells, firsts, worst = [], [], 0.0
            for ours, batch in (*((program.value_and_grad, b) for b in batches), (jitted, 512)):
                x0 = starts(batch, machine.states)
                calls = [functools.partial(call, policy, x0) for call in (ours, theirs)]
                firsts.append([once(call) for call in calls])
                times = seconds(*calls, budget=0.3)
                cells.append(times[1] / times[0])
                worst = max(worst, difference(*(call() for call in calls)))
            ratios += cells[:-1]
            kind, first = "64x64" if hidden else "linear", firsts[0][1] / firsts[0][0]
            row(name, machine.states, kind, *cells, first, f"{worst:.0e}")
    print(f"Geometric mean {np.exp(np.mean(np.log(ratios))):.1f}, least {min(ratios):.1f}")
