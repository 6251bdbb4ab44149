"""Two tanks in cascade, as in Schoukens and Noël's benchmark: a grey box for `identify`."""

import jax.numpy as jnp
from jax import Array

import dcontrol as dc

DT, FULL, SUBSTEPS = 4.0, 10.0, 4

GUESS = {
    "pump": 0.04,
    "dead_band": 0.1,
    "upper_outlet": 0.05,
    "upper_leak": 0.001,
    "transfer": 1.0,
    "lower_outlet": 0.05,
    "lower_leak": 0.001,
    "caught": 0.5,
    "lower_brim": 10.0,
    "offset": 0.1,
}


def step(x: Array, u: Array, p: dict[str, Array]) -> Array:
    """Torricelli's law and a linear term at each outlet. Some overflow falls in the lower tank."""
    upper, lower = x

    def drain(level: Array, tank: str) -> Array:
        return p[f"{tank}_outlet"] * jnp.sqrt(jnp.maximum(level, 1e-3)) + p[f"{tank}_leak"] * level

    for _ in range(SUBSTEPS):
        down = drain(upper, "upper") * DT / SUBSTEPS
        upper += p["pump"] * (u[0] - p["dead_band"]) * DT / SUBSTEPS - down
        spilled = jnp.maximum(upper - FULL, 0)
        lower += (
            p["transfer"] * (down + p["caught"] * spilled) - drain(lower, "lower") * DT / SUBSTEPS
        )
        upper, lower = upper - spilled, jnp.minimum(lower, p["lower_brim"])
    return jnp.array([upper, lower])


def sensor(x: Array, u: Array, p: dict[str, Array]) -> Array:
    return jnp.minimum(x[1:] + p["offset"], FULL)


def plant() -> dc.Plant:
    """The pump's drive and the levels are in volts. The parameters are only a first guess."""
    return dc.discrete(
        step,
        dt=DT,
        states=("upper", "lower"),
        inputs=("pump",),
        params=GUESS,
        output=sensor,
        outputs=("level",),
        input_limits=(0.0, 10.0),
    )


def output_cost(y: Array, u: Array, reference: Array) -> Array:
    return (y[0] - reference[0]) ** 2 + 0.05 * u[0] ** 2


def task() -> dc.Task:
    """Bring the lower of two cascaded tanks to a set point, measuring only its level."""
    start, references = dc.uniform([3, 3], [7, 7]), {"level": (4, 7)}
    return dc.Task(
        plant(), output_cost=output_cost, start=start, references=references, horizon=200
    )
