"""A pole on a cart, with Raiko and Tornio's masses, lengths, force limit and sample time."""

import jax.numpy as jnp
from jax import Array

import dcontrol as dc

STATES = ("position", "angle", "velocity", "rate")


def dynamics(x: Array, u: Array, p: dict[str, Array]) -> Array:
    _, angle, velocity, rate = x
    sin, cos = jnp.sin(angle), jnp.cos(angle)
    total, lever = p["cart_mass"] + p["pole_mass"], p["pole_mass"] * p["half_length"]
    push = (u[0] + lever * rate**2 * sin - p["cart_friction"] * velocity) / total
    turn = (p["g"] * sin - cos * push - p["pole_friction"] / lever * rate) / (
        p["half_length"] * (4 / 3 - p["pole_mass"] / total * cos**2)
    )
    return jnp.array([velocity, rate, push - lever / total * turn * cos, turn])


def cost(x: Array, u: Array) -> Array:
    position, angle, velocity, rate = x
    upright = 2 * (1 - jnp.cos(angle))
    return upright + 0.5 * position**2 + 0.05 * velocity**2 + 0.02 * rate**2 + 0.005 * u[0] ** 2


def plant(measured: tuple[str, ...] = STATES) -> dc.Plant:
    """In SI units, with the angle zero upright.

    The cart's friction is viscous. Coulomb friction has no linearisation at rest.
    """
    return dc.continuous(
        dynamics,
        dt=0.05,
        states=STATES,
        inputs=("force",),
        outputs=measured,
        params={
            "cart_mass": 1.0,
            "pole_mass": 0.1,
            "half_length": 0.5,
            "g": 9.8,
            "cart_friction": 0.05,
            "pole_friction": 0.01,
        },
        input_limits=(-10.0, 10.0),
        angles=("angle",),
    )


def task(measured: tuple[str, ...] = STATES) -> dc.Task:
    """Swing a pole on a cart up from hanging, and balance it at the centre."""
    start = dc.uniform([-0.2, jnp.pi - 0.2, -0.2, -0.2], [0.2, jnp.pi + 0.2, 0.2, 0.2])
    return dc.Task(plant(measured), cost=cost, start=start, horizon=120)


def positions_task() -> dc.Task:
    """The cart-pole swing-up with only position and angle measured."""
    return task(measured=("position", "angle"))
