"""Gymnasium's Pendulum-v1, seen only through a differentiable grey-scale picture."""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array

import dcontrol as dc

from . import pendulum

# Lengths are in halves of the picture's side.
LENGTH, THICKNESS, BLOB = 0.8, 0.07, 0.12
TURN, FADE, WANDER = 0.15, 0.98, 0.08
"""Each sample the distractor circles the pivot by TURN rad, falls towards it, and is jostled."""


def step(x: Array, u: Array, p: dict[str, Array]) -> Array:
    swung = pendulum.step(x[:2], u, p)
    if len(x) == 2:
        return swung
    cos, sin = FADE * np.cos(TURN), FADE * np.sin(TURN)
    return jnp.concatenate([swung, jnp.array([cos * x[2] - sin * x[3], sin * x[2] + cos * x[3]])])


def render(x: Array, u: Array, p: dict[str, Array], size: int = 32) -> Array:
    """The rows of the picture from the top, end to end. A pixel is from 0, black, to 1."""
    centres = (2 * np.arange(size) + 1) / size - 1
    right, up = np.tile(centres, size), np.repeat(-centres, size)
    sin, cos = jnp.sin(x[0]), jnp.cos(x[0])
    along, across = up * cos - right * sin, up * sin + right * cos
    beyond = along - jnp.clip(along, 0, LENGTH)
    rod = jnp.exp(-(across**2 + beyond**2) / (2 * THICKNESS**2))
    if len(x) == 2:
        return rod
    blob = jnp.exp(-((right - x[2]) ** 2 + (up - x[3]) ** 2) / (2 * BLOB**2))
    return rod + blob - rod * blob


def plant(noise: float = 0.0, distractor: bool = False, size: int = 32) -> dc.Plant:
    """`noise` is each pixel's standard deviation, and the picture has `size` pixels a side.

    The distractor is a blob, as bright as the rod and wider, that wanders across it. Its position
    is two more states, which neither the torque nor the cost has to do with.
    """
    bare = pendulum.plant()
    return dc.discrete(
        step,
        dt=bare.dt,
        states=bare.states + ("blob_right", "blob_up") * distractor,
        inputs=bare.inputs,
        params=bare.params,
        output=partial(render, size=size),
        input_limits=bare.input_limits,
        angles=("angle",),
        process_noise=[0, 0] + [WANDER] * 2 * distractor,
        sensor_noise=noise,
    )


def task(noise: float = 0.0, distractor: bool = False, size: int = 32) -> dc.Task:
    """Swing a pendulum up and hold it, from 32x32 pixels alone."""
    reach = np.array([np.pi, 1] + [0.7] * 2 * distractor)
    return dc.Task(
        plant(noise, distractor, size),
        cost=pendulum.cost,
        start=dc.uniform(-reach, reach),
        horizon=200,
        tolerance=[0.2, 0.8] + [np.inf] * 2 * distractor,
    )
