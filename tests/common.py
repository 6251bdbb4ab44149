"""Small plants and checks that several test files use."""

import jax.numpy as jnp
import numpy as np

import dcontrol as dc


def swing(x, u, p):
    return jnp.array([x[1], 9.81 / p["length"] * jnp.sin(x[0]) + u[0] / p["inertia"]])


def pendulum(**options):
    defaults = {
        "dt": 0.02,
        "states": ("angle", "rate"),
        "inputs": ("torque",),
        "params": {"length": 1.0, "inertia": 1.0},
        "input_limits": (-6.0, 6.0),
        "angles": ("angle",),
    }
    return dc.continuous(swing, **defaults | options)


def quadratic(x, u):
    return x @ x + 0.1 * u @ u


def balancing(plant=None, **options):
    defaults = {"cost": quadratic, "start": dc.uniform([-0.3, -0.3], [0.3, 0.3]), "horizon": 150}
    return dc.Task(plant or pendulum(), **defaults | options)


def linear_plant(A, B, C=None, *, dt, discrete=False, **options):
    A, B = np.array(A, float), np.array(B, float)
    output = None if C is None else lambda x, u, p: np.array(C, float) @ x
    make = dc.discrete if discrete else dc.continuous
    sizes = {"states": len(A), "inputs": B.shape[1]}
    return make(lambda x, u, p: A @ x + B @ u, dt=dt, output=output, **sizes, **options)


def differences(function, at, step=1e-6):
    """The gradient of a scalar function, by central differences."""
    at = np.asarray(at, float)
    moves = np.eye(at.size).reshape(-1, *at.shape) * step
    return np.reshape([(function(at + d) - function(at - d)) / (2 * step) for d in moves], at.shape)


def regulator():
    trim = dc.trim(pendulum())
    return dc.lqg(
        dc.linearize(pendulum(), trim.x, trim.u), np.eye(2), 1, np.eye(2), np.eye(2)
    ).policy(trim)


POLICIES = {
    "static": lambda: dc.LatentLQR(balancing(), integral=True, hidden=(3,), latent=4),
    "window": lambda: dc.LatentLQR(
        balancing(), encoder=dc.encoders.Window(2), hidden=(3,), latent=3
    ),
    "observer": lambda: dc.LatentLQR(
        balancing(), encoder=dc.encoders.Observer(), hidden=(3,), latent=3
    ),
    "derivative": lambda: dc.WithDerivative(dc.MLP(balancing(), hidden=(3,)), [[1.0, 0]], dt=0.02),
    "pid": lambda: dc.PID([[20, 0]], 0, [[5, 0]], dt=0.02, limits=(-6, np.inf), filter=0.1),
    "lqg": regulator,
}
