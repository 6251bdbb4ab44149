"""A quadrotor in a vertical plane. Its two thrusts can only push."""

import jax.numpy as jnp
from jax import Array

import dcontrol as dc

PARAMS = {"mass": 0.5, "inertia": 0.004, "arm": 0.15, "g": 9.81}
HOVER = PARAMS["mass"] * PARAMS["g"] / 2


def dynamics(x: Array, u: Array, p: dict[str, Array]) -> Array:
    _, _, tilt, vx, vz, rate = x
    lift = (u[0] + u[1]) / p["mass"]
    turn = p["arm"] * (u[1] - u[0]) / p["inertia"]
    return jnp.array([vx, vz, rate, -lift * jnp.sin(tilt), lift * jnp.cos(tilt) - p["g"], turn])


def cost(x: Array, u: Array) -> Array:
    away = x[0] ** 2 + x[1] ** 2 + 2 * (1 - jnp.cos(x[2]))
    return away + 0.1 * (x[3] ** 2 + x[4] ** 2) + 0.02 * x[5] ** 2 + 0.1 * jnp.sum((u - HOVER) ** 2)


def plant() -> dc.Plant:
    """In SI units."""
    return dc.continuous(
        dynamics,
        dt=0.025,
        states=("x", "z", "tilt", "vx", "vz", "rate"),
        inputs=("left", "right"),
        params=PARAMS,
        input_limits=(0.0, 6.0),
        angles=("tilt",),
    )


def task() -> dc.Task:
    """Bring a planar quadrotor to a hover from up to 2 m away and 60 degrees of tilt."""
    reach = jnp.array([2.0, 2.0, 1.05, 1.0, 1.0, 2.0])
    return dc.Task(plant(), cost=cost, start=dc.uniform(-reach, reach), horizon=160)
