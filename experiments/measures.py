"""Measures of a trained policy that use only its public methods."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import dcontrol as dc


def prediction_ratio(task: Any, policy: Any, noise: float = 0.2, episodes: int = 100) -> float:
    """The latent model's squared error over 8 steps of cost, over that of guessing no change.

    The inputs get Gaussian noise of `noise` times half their range.
    """
    task = dc.compile(task, policy).task
    low, high = task.plant.input_limits

    def episode(key: jax.Array) -> tuple[jax.Array, jax.Array]:
        first, second = jax.random.split(key)
        drawn = task.draw(first, jnp.float32)
        plant, reference = task.plant_for(drawn), drawn.reference

        def step(carry: Any, shake: jax.Array) -> tuple[Any, Any]:
            x, state, applied = carry
            y = plant.observe(x, applied)
            state, u = policy.step(state, y, reference, applied)
            u = jnp.clip(u + noise * shake * (high - low) / 2, low, high)
            row = (policy.latent(state), u, task.stage_cost(x, u, y, reference))
            return (plant.step(x, u), state, u), row

        held = jnp.asarray(task.goal.u, jnp.float32)
        start = (drawn.x0, policy.init(plant.observe(drawn.x0, held)), held)
        z, u, cost = jax.lax.scan(step, start, jax.random.normal(second, (task.horizon, len(low))))[
            1
        ]
        ahead = np.arange(task.horizon - 8)[:, None] + np.arange(8)
        predicted = jax.vmap(lambda z, u: policy.predict_cost(z, u, reference))(z[:-8], u[ahead])
        return jnp.sum((predicted - cost[ahead]) ** 2), jnp.sum(
            (cost[:-8, None] - cost[ahead]) ** 2
        )

    missed, naive = jax.jit(jax.vmap(episode))(jax.random.split(jax.random.key(7), episodes))
    return float(missed.sum() / naive.sum())


def pendulum_return(policy: Any) -> float:
    """The mean return in Gymnasium's own Pendulum-v1, from a 50 x 50 grid of starts.

    `policy` may also be a function of a batch of observations.
    """
    import gymnasium

    environments = []
    for angle in np.linspace(-np.pi, np.pi, 50):
        for rate in np.linspace(-1, 1, 50):
            environment: Any = gymnasium.make("Pendulum-v1").unwrapped
            environment.state = np.array([angle, rate])
            environments.append(environment)
    y = np.array([environment._get_obs() for environment in environments])
    state, total = None, 0.0
    if hasattr(policy, "step"):
        act, state = jax.jit(jax.vmap(policy.step)), jax.vmap(policy.init)(y)
    else:

        def act(state: Any, y: np.ndarray) -> Any:
            return state, policy(y)

    for _ in range(200):
        state, u = act(state, y)
        results = [each.step(a) for each, a in zip(environments, np.asarray(u), strict=True)]
        y, total = np.array([r[0] for r in results]), total + np.mean([r[1] for r in results])
    return float(total)
