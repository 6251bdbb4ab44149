"""`compile(...).value_and_grad` beside plain `vmap` + `scan` of the same RK4 steps, in float32."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import dcontrol as dc
from plants import cartpole, chain, quadrotor, reactor

from .timing import header, row, seconds

STEPS = 200


class Network(eqx.Module):
    """Tanh layers on the deviation from the goal. With no hidden layer it is a linear gain."""

    weights: list[jax.Array]
    centre: jax.Array
    scale: jax.Array
    holding: jax.Array

    def __call__(self, y: jax.Array) -> jax.Array:
        h = (y - self.centre) * self.scale
        for weight in self.weights[:-1]:
            h = jnp.tanh(weight @ h)
        return self.holding + self.weights[-1] @ h


def near_lqr(task: Any, hidden: tuple[int, ...], reach: np.ndarray) -> Network:
    """A policy that stabilises the plant, so that both gradients are well conditioned."""
    goal, rng = task.goal, np.random.default_rng(0)
    system = dc.linearize(task.plant, goal.x, goal.u)
    gain = np.asarray(dc.lqr(system, np.eye(len(goal.x)), np.eye(len(goal.u))).K)
    scale = 0.1 / reach
    sizes = (len(goal.x), *hidden)
    weights = [rng.normal(size=(b, a)) / a**0.5 for a, b in zip(sizes, hidden, strict=False)]
    slope = functools.reduce(lambda total, weight: weight @ total, weights, np.diag(scale))
    arrays = ([*weights, -gain @ np.linalg.pinv(slope)], goal.x, scale, goal.u)
    return Network(*jax.tree.map(lambda a: jnp.asarray(a, jnp.float32), arrays))


def plain(module: Any, task: Any, substeps: int) -> Any:
    params = {name: float(value) for name, value in task.plant.params.items()}
    low, high = (jnp.asarray(end, jnp.float32) for end in task.plant.input_limits)
    h = task.plant.dt / substeps

    def cost(policy: Network, x0: jax.Array) -> jax.Array:
        def step(x: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
            u = jnp.clip(policy(x), low, high)
            stage = module.cost(x, u)
            for _ in range(substeps):
                k1 = module.dynamics(x, u, params)
                k2 = module.dynamics(x + h / 2 * k1, u, params)
                k3 = module.dynamics(x + h / 2 * k2, u, params)
                k4 = module.dynamics(x + h * k3, u, params)
                x = x + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
            return x, stage

        return jax.vmap(lambda x: jax.lax.scan(step, x, length=STEPS)[1].sum())(x0).mean()

    return jax.jit(jax.value_and_grad(cost))


def main(batches: tuple[int, ...] = (64, 512, 4096)) -> None:
    header("plant", "states", "policy", *(f"batch {b}" for b in batches), "under jit", "difference")
    ratios = []
    for module, ready, spread in (
        (reactor, reactor.task(), (0.05, 5.0)),
        (cartpole, cartpole.task(), 0.1),
        (quadrotor, quadrotor.task(), 0.2),
        (chain, chain.task(6), 0.1),
        (chain, chain.task(24), 0.1),
    ):
        goal = ready.goal.x
        reach = np.broadcast_to(spread, goal.shape)
        start = dc.uniform(goal - reach, goal + reach)
        task = dc.Task(ready.plant, cost=module.cost, start=start, goal=goal, horizon=STEPS)
        for hidden in ((), (64, 64)):
            policy = near_lqr(task, hidden, reach)
            program = dc.compile(task, policy)
            theirs = plain(module, task, program.task.plant.integrator.substeps)
            cells, worst = [], 0.0
            jitted = jax.jit(lambda policy, x0, program=program: program.value_and_grad(policy, x0))
            for ours, batch in (*((program.value_and_grad, b) for b in batches), (jitted, 512)):
                x0 = jax.vmap(start)(jax.random.split(jax.random.key(0), batch))
                calls = [functools.partial(call, policy, x0) for call in (ours, theirs)]
                times = seconds(*calls, budget=0.3)
                cells.append(times[1] / times[0])
                for a, b in zip(
                    *(jax.tree.leaves((r[0], r[1].weights)) for r in (c() for c in calls)),
                    strict=True,
                ):
                    worst = max(worst, float(jnp.linalg.norm(a - b) / jnp.linalg.norm(b)))
            ratios += cells[:-1]
            name = module.__name__.split(".")[-1]
            row(name, len(goal), "64x64" if hidden else "linear", *cells, f"{worst:.0e}")
    print(f"Geometric mean {np.exp(np.mean(np.log(ratios))):.2f}, least {min(ratios):.2f}")
