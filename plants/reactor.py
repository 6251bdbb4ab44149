"""An exothermic stirred-tank reactor, with the constants of Henson and Seborg's example.

Its steady state at 350 K is unstable: left alone, the reactor runs away or dies out.
"""

import jax.numpy as jnp
from jax import Array

import dcontrol as dc


def dynamics(x: Array, u: Array, p: dict[str, Array]) -> Array:
    concentration, temperature = x
    reaction = p["rate"] * jnp.exp(-p["activation"] / temperature) * concentration
    heating = p["heat"] * reaction + p["cooling"] * (u[0] - temperature)
    return jnp.array(
        [
            p["dilution"] * (p["feed_concentration"] - concentration) - reaction,
            p["dilution"] * (p["feed_temperature"] - temperature) + heating,
        ]
    )


def cost(x: Array, u: Array) -> Array:
    return ((x[0] - 0.5) / 0.1) ** 2 + ((x[1] - 350) / 5) ** 2 + ((u[0] - 300) / 30) ** 2


def plant() -> dc.Plant:
    """The concentration is in mol/L, temperatures in kelvin, time in seconds."""
    return dc.continuous(
        dynamics,
        dt=3.0,
        states=("concentration", "temperature"),
        inputs=("coolant",),
        params={
            "rate": 7.2e10 / 60,
            "activation": 8750.0,
            "heat": 5e4 / 239,
            "cooling": 5e4 / (100 * 239) / 60,
            "dilution": 1 / 60,
            "feed_concentration": 1.0,
            "feed_temperature": 350.0,
        },
        input_limits=(250.0, 350.0),
    )


def task() -> dc.Task:
    """Hold a stirred-tank reactor at its unstable steady state of 350 K."""
    return dc.Task(
        plant(),
        cost=cost,
        start=dc.uniform([0.3, 330.0], [0.7, 358.0]),
        goal={"temperature": 350.0},
        horizon=100,
    )
