"""A DC motor. It is stiff: the current settles in 0.1 ms, and the samples are 10 ms apart."""

import jax.numpy as jnp
from jax import Array

import dcontrol as dc


def dynamics(x: Array, u: Array, p: dict[str, Array]) -> Array:
    speed, current = x
    torque = p["constant"] * current - p["friction"] * speed - p["load"]
    voltage = u[0] - p["resistance"] * current - p["constant"] * speed
    return jnp.array([torque / p["inertia"], voltage / p["inductance"]])


def cost(y: Array, u: Array, reference: Array) -> Array:
    return ((y[0] - reference[0]) / 100) ** 2 + 1e-3 * u[0] ** 2


def plant() -> dc.Plant:
    """In SI units. Only the speed is measured."""
    return dc.continuous(
        dynamics,
        dt=0.01,
        states=("speed", "current"),
        inputs=("voltage",),
        outputs=("speed",),
        params={
            "resistance": 2.0,
            "inductance": 2e-4,
            "constant": 0.05,
            "inertia": 1e-4,
            "friction": 2e-5,
            "load": 0.02,
        },
        input_limits=(-24.0, 24.0),
    )


def task() -> dc.Task:
    """Run a stiff DC motor at a set speed, under an unknown load."""
    return dc.Task(
        plant(),
        output_cost=cost,
        start=dc.uniform([-50.0, 0.0], [50.0, 0.0]),
        references=([50.0], [300.0]),
        vary={"load": (0.0, 0.04)},
        horizon=100,
    )
