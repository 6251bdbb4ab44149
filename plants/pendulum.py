"""Gymnasium's Pendulum-v1, exactly: the same step, observation, cost, starts and horizon."""

import jax.numpy as jnp
from jax import Array

import dcontrol as dc

DT = 0.05


def step(x: Array, u: Array, p: dict[str, Array]) -> Array:
    angle, rate = x
    gravity = 3 * p["g"] / (2 * p["length"]) * jnp.sin(angle)
    rate = jnp.clip(rate + (gravity + 3 / (p["mass"] * p["length"] ** 2) * u[0]) * DT, -8.0, 8.0)
    return jnp.array([angle + rate * DT, rate])


def observation(x: Array, u: Array, p: dict[str, Array]) -> Array:
    return jnp.array([jnp.cos(x[0]), jnp.sin(x[0]), x[1]])


def cost(x: Array, u: Array) -> Array:
    angle = x[0] - 2 * jnp.pi * jnp.floor(x[0] / (2 * jnp.pi) + 0.5)
    return angle**2 + 0.1 * x[1] ** 2 + 0.001 * u[0] ** 2


def plant() -> dc.Plant:
    """The angle is in radians from upright, the torque in N m."""
    return dc.discrete(
        step,
        dt=DT,
        states=("angle", "rate"),
        inputs=("torque",),
        params={"g": 10.0, "mass": 1.0, "length": 1.0},
        output=observation,
        outputs=("cos", "sin", "rate"),
        input_limits=(-2.0, 2.0),
        angles=("angle",),
    )


def task() -> dc.Task:
    """Swing a torque-limited pendulum up and hold it (Gymnasium's Pendulum-v1)."""
    return dc.Task(plant(), cost=cost, start=dc.uniform([-jnp.pi, -1], [jnp.pi, 1]), horizon=200)
