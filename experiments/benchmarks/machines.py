"""Plants for timing rollouts, written as users write them. Each has an equilibrium at zero."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Machine(NamedTuple):
    dynamics: Callable[[jax.Array, jax.Array], jax.Array]
    states: int
    inputs: int
    dt: float


def _duffing(x: jax.Array, u: jax.Array) -> jax.Array:
    return jnp.array([x[1], x[0] - x[0] ** 3 - 0.3 * x[1] + u[0]])


def _arm(x: jax.Array, u: jax.Array) -> jax.Array:
    """Two links, upright, with a mass matrix to solve."""
    c, s = jnp.cos(x[1]), jnp.sin(x[1])
    mass = jnp.array([[1.7 + c, 0.35 + 0.5 * c], [0.35 + 0.5 * c, 0.35]])
    coriolis = 0.5 * s * jnp.array([-x[3] * (2 * x[2] + x[3]), x[2] ** 2])
    tip = 4.9 * jnp.sin(x[0] + x[1])
    weight = jnp.array([14.7 * jnp.sin(x[0]) + tip, tip])
    return jnp.concatenate([x[2:], jnp.linalg.solve(mass, u + weight - coriolis - 0.1 * x[2:])])


def _car(x: jax.Array, u: jax.Array) -> jax.Array:
    """A single-track model with Pacejka's tyres, about 15 m/s."""
    _, heading, faster, sideways, turning, steer = x
    speed = 15 + faster
    slips = (steer - jnp.arctan2(sideways + 1.2 * turning, speed),)
    slips += (-jnp.arctan2(sideways - 1.5 * turning, speed),)
    front, rear = (4.5 * jnp.sin(1.4 * jnp.arctan(8 * slip)) for slip in slips)
    return jnp.array(
        [
            speed * jnp.sin(heading) + sideways * jnp.cos(heading),
            turning,
            u[0] - front * jnp.sin(steer) + sideways * turning - 0.02 * faster,
            front * jnp.cos(steer) + rear - speed * turning,
            (1.2 * front * jnp.cos(steer) - 1.5 * rear) / 1.8,
            5 * (0.1 * u[1] - steer),
        ]
    )


def _drone(x: jax.Array, u: jax.Array) -> jax.Array:
    """A rigid body in three dimensions, with Euler angles."""
    velocity, angles, spin = x[3:6], x[6:9], x[9:]
    (sr, sp, sy), (cr, cp, cy) = jnp.sin(angles), jnp.cos(angles)
    up = jnp.array([cy * sp * cr + sy * sr, sy * sp * cr - cy * sr, cp * cr])
    turn = jnp.array([[1, sr * sp / cp, cr * sp / cp], [0, cr, -sr], [0, sr / cp, cr / cp]])
    inertia = np.float32([0.2, 0.25, 0.4])
    push = (9.81 + u[0]) * up - np.float32([0, 0, 9.81]) - 0.1 * velocity
    torque = u[1:] - jnp.cross(spin, inertia * spin)
    return jnp.concatenate([velocity, push, turn @ spin, torque / inertia])


def _pendulums(x: jax.Array, u: jax.Array) -> jax.Array:
    """A chain of them on springs, driven at both ends."""
    angle, rate = jnp.split(x, 2)
    pull = jnp.zeros_like(angle).at[1:].add(angle[:-1] - angle[1:])
    pull = pull.at[:-1].add(angle[1:] - angle[:-1]).at[0].add(u[0]).at[-1].add(u[1])
    return jnp.concatenate([rate, 4 * pull - 9.81 * jnp.sin(angle) - 0.2 * rate])


def _tube(x: jax.Array, u: jax.Array) -> jax.Array:
    """Temperatures along a reactor: flow, diffusion, and heat that grows as Arrhenius says."""
    padded = jnp.concatenate([u[:1], x, x[-1:]])
    spread = 3 * (padded[2:] - 2 * x + padded[:-2]) - 2 * (x - padded[:-2])
    return spread + 0.5 * jnp.expm1(x / (1 + x / 20)) - 0.8 * (x - u[1])


MACHINES = {
    "Duffing": Machine(_duffing, 2, 1, 0.02),
    "arm": Machine(_arm, 4, 2, 0.01),
    "car": Machine(_car, 6, 2, 0.02),
    "drone": Machine(_drone, 12, 4, 0.02),
    "pendulums": Machine(_pendulums, 24, 2, 0.02),
    "tube": Machine(_tube, 48, 2, 0.02),
}
