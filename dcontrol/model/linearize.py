"""Jacobians of a plant, by autodiff. Input limits play no part in them."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float

from ..compiler.scalar import native
from ..errors import InputError, SolveError
from ..linear.systems.statespace import StateSpace
from ..runtime import checks
from ..runtime.arrays import Array, ArrayLike, Scalar, is_eager
from ..runtime.jit import jit
from ..runtime.precision import precise
from ..runtime.user_code.fingerprint import operations
from ..runtime.user_code.rewrite import SINGULAR
from ..runtime.user_code.snapshot import UNGUARDED
from ..solvers import roots
from . import sampled
from .integrator import Integrator
from .plant import Plant
from .schemes import Exponential


def exact_at_equilibria(plant: Plant, differentiable: bool = False) -> Plant:
    """The plant with an integrator whose Jacobian at an equilibrium has no error.

    Integration that the user has pinned with `substeps` is part of the plant, and stays.
    """
    if plant.integrator is None or plant.integrator.substeps is not None:
        return plant
    return plant.with_integrator(Integrator(Exponential(differentiable=differentiable), 1))


def _one_if_smooth(plant: Plant, x: Array, u: Array) -> Array:
    """1; or NaN where a root at 0 leaves the plant with no slope, though it is given one."""
    both, point = plant.f_and_y, lax.stop_gradient(jnp.concatenate([x, u]))
    if not operations(both, point) & SINGULAR:
        return jnp.ones((), x.dtype)
    with UNGUARDED(True):
        plain = jax.jacfwd(both)(point)
    # A true slope is the limit of those around it.
    direction = np.random.default_rng(0).uniform(0.5, 1, len(point)).astype(x.dtype)
    moves = np.array([0, 1e-3, -1e-3, 1e-6, -1e-6], x.dtype)[:, None] * direction[None]
    J = jax.vmap(jax.jacfwd(both))(point[None] + moves * (jnp.abs(point) + 1e-2)[None])
    far, near = jnp.abs(J[1:3] - J[:1]).max(0), jnp.abs(J[3:] - J[:1]).max(0)
    is_limit = near <= 0.3 * far + 1e-5 * jnp.abs(J[0])
    return jnp.where((jnp.isfinite(plain) | is_limit).all(), 1, jnp.nan).astype(x.dtype)


@jit(brief=True)
@native
def _sampled(plant: Plant, x: Array, u: Array) -> tuple[Array, ...]:
    def advance(z: Array, u: Array) -> Array:
        return sampled.advance(plant, sampled.from_vector(plant, z), u).vector

    state = sampled.steady(plant, x, u).vector
    C = jax.jacfwd(lambda z: sampled.measure(plant, sampled.from_vector(plant, z)))(state)
    A, B = jax.jacfwd(advance, (0, 1))(state, u)
    return A * _one_if_smooth(plant, x, u), B, C, jnp.zeros((len(C), len(u)), C.dtype)


@jit(brief=True)
def _continuous(plant: Plant, x: Array, u: Array) -> tuple[tuple[Array, ...], Scalar]:
    """(A, B, C, D) of dx/dt, and whether the point is an equilibrium."""
    A, B = jax.jacfwd(plant.drift, (0, 1))(x, u)
    still = roots.is_root(plant.drift(x, u), jnp.hstack([A, B]), jnp.concatenate([x, u]))
    C, D = jax.jacfwd(plant.measure, (0, 1))(x, u)
    return (A * _one_if_smooth(plant, x, u), B, C, D), still.all()


@precise
def linearize(plant: Plant, x: ArrayLike, u: ArrayLike, continuous: bool = False) -> StateSpace:
    """The linear model of deviations from (x, u): the sampled plant's, or the ODE's.

    The sampled model has D = 0: inputs that a delay or the output still holds are extra states.
    """
    x, u = plant.point(x, u)
    names = {"inputs": plant.inputs, "outputs": plant.outputs}
    if continuous and plant.integrator is None:
        raise InputError("`continuous=True` needs a plant that was made by dc.continuous.")
    if continuous:
        matrices, _ = _continuous(plant, x, u)
    elif is_eager() and plant.integrator is not None and _continuous(plant, x, u)[1]:
        matrices = _sampled(exact_at_equilibria(plant), x, u)
    else:
        matrices = _sampled(plant, x, u)
    if is_eager() and not all(np.isfinite(matrix).all() for matrix in matrices):
        raise SolveError(
            f"The plant has no finite Jacobian at x = {x}, u = {u}. Look in `f` and `output` for "
            "a division by zero, or a square root or norm at zero."
        )
    if continuous:
        return StateSpace(*matrices, delay=plant.delay, states=plant.states, **names)
    return StateSpace(*matrices, dt=plant.dt, states=sampled.state_names(plant), **names)


class LocalJacobians(eqx.Module):
    """`B` = d(dx/dt)/du and `C` = dy/dx. For a discrete plant, `B` = (dx_next/du) / dt."""

    B: Float[Array, "*points n m"]
    C: Float[Array, "*points p n"]


@jit
def _local(plant: Plant, x: Array, u: Array) -> LocalJacobians:
    def one(x: Array, u: Array) -> tuple[Array, Array]:
        return jax.jacfwd(plant.drift, 1)(x, u), jax.jacfwd(plant.measure)(x, u)

    return LocalJacobians(*jnp.vectorize(one, signature="(n),(m)->(n,m),(p,n)")(x, u))


@precise
def local_jacobians(plant: Plant, x: ArrayLike, u: ArrayLike) -> LocalJacobians:
    """The continuous-time `B` and `C` at one point, or along leading axes of `x` and `u`.

    `x` may have one more row than `u`, as a simulation's has. That last state is left out.
    """
    x, u = checks.real(x, "x"), checks.real(u, "u")
    if x.ndim < 2:
        return _local(plant, *plant.point(x, u))
    if u.ndim == x.ndim and x.shape[-2] == u.shape[-2] + 1:
        x = x[..., :-1, :]
    wanted = (*x.shape[:-1], len(plant.inputs))
    if x.shape[-1] != len(plant.states) or u.shape not in (wanted, wanted[-1:]):
        raise InputError(
            f"`x` and `u` must have shapes (..., {len(plant.states)}) and (..., {wanted[-1]}) with "
            f"the same leading axes, but have {x.shape} and {u.shape}."
        )
    return _local(plant, x, (np if is_eager() else jnp).broadcast_to(u, wanted))
