"""Masses in a row, joined by springs that stiffen, with the first one tied to a wall."""

import jax.numpy as jnp
from jax import Array

import dcontrol as dc


def dynamics(x: Array, u: Array, p: dict[str, Array]) -> Array:
    position, velocity = jnp.split(x, 2)
    stretch = jnp.diff(position, prepend=0.0)
    tension = p["stiffness"] * stretch + p["hardening"] * stretch**3
    force = jnp.diff(tension, append=u) - p["damping"] * velocity
    return jnp.concatenate([velocity, force / p["mass"]])


def cost(x: Array, u: Array) -> Array:
    position, velocity = jnp.split(x, 2)
    return position @ position + 0.1 * velocity @ velocity + 0.01 * u @ u


def plant(masses: int = 4) -> dc.Plant:
    """In SI units. The force acts on the last mass."""
    numbers = range(1, masses + 1)
    return dc.continuous(
        dynamics,
        dt=0.05,
        states=[f"position{i}" for i in numbers] + [f"velocity{i}" for i in numbers],
        inputs=("force",),
        params={"mass": 1.0, "stiffness": 10.0, "hardening": 2.0, "damping": 0.3},
        input_limits=(-10.0, 10.0),
    )


def task(masses: int = 4) -> dc.Task:
    """Calm a chain of masses and springs with one force at its free end."""
    reach = jnp.full(2 * masses, 0.5)
    return dc.Task(
        plant(masses),
        cost=cost,
        start=dc.uniform(-reach, reach),
        horizon=min(160 + 40 * masses, 640),
    )
