"""Integrate over one sample, with a fixed number of substeps or as many as accuracy needs.

The adaptive mode doubles the substeps until the result stops changing, and treats derivatives the
same way. An ordinary step-size controller would not do: at an equilibrium it sees no error, takes
one long step, and so gives a wrong Jacobian just where stability is judged.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from ..runtime.arrays import Array
from ..runtime.registry import stored
from .schemes import RK4, Field, Rosenbrock, Scheme

Run = Callable[..., Array]
"""(scheme, substeps, *arrays) -> the change in x over the sample, or a derivative of that."""


@stored("Integrator")
@dataclass(frozen=True)
class Integrator:
    """`scheme=None` is RK4, or a Rosenbrock method if stiff. `substeps=None` is adaptive."""

    scheme: Scheme | None = None
    substeps: int | None = None

    def advance(self, field: Field, x: Array, dt: float) -> Array:
        """The state after `dt`."""
        if self.substeps is not None:
            return x + change(self.scheme or RK4, self.substeps, field, x, dt)
        closed = jax.make_jaxpr(lambda x: field(x))(x)

        def run(scheme: Scheme, substeps: Any, x: Array, *captured: Array) -> Array:
            def explicit_field(x: Array) -> Array:
                return jax.core.eval_jaxpr(closed.jaxpr, captured, x)[0]

            return change(scheme, substeps, explicit_field, x, dt)

        schemes = (RK4, Rosenbrock()) if self.scheme is None else (self.scheme,)
        return x + _converged(run, schemes, jnp.asarray)(x, *closed.consts)


def change(scheme: Scheme, substeps: Any, field: Field, x: Array, dt: float) -> Array:
    """The change in x over `dt`. It is summed apart from x, which may be far larger."""
    if isinstance(substeps, int):
        h = dt / substeps
        if substeps == 1:
            return scheme.change(field, x, h)
        return lax.scan(
            lambda total, _: (total + scheme.change(field, x + total, h), None),
            jnp.zeros_like(x),
            length=substeps,
        )[0]
    step = dt / substeps.astype(x.dtype)
    return lax.fori_loop(
        0,
        substeps,
        lambda _, total: total + scheme.change(field, x + total, step),
        jnp.zeros_like(x),
    )


def _converged(run: Run, schemes: tuple[Scheme, ...], base: Callable[[Array], Any]) -> Run:
    """The limit of `run` for many substeps. The result gets added to `base(x)`."""

    @jax.custom_jvp
    def limit(*args: Array) -> Array:
        like = jax.eval_shape(lambda *args: run(RK4, 1, *args), *args)
        best = jnp.full(like.shape, jnp.nan, like.dtype)
        error, done = jnp.array(jnp.inf, like.dtype), jnp.array(False)
        for scheme in schemes:
            # A failed last resort must not pass for a result; a kink merely slows convergence.
            slack = 1e3 if scheme is not schemes[0] else jnp.inf
            value, change, excess = _refine(run, scheme, args, best, base(args[0]), done)
            better = ~done & (change < error) & (excess < slack)
            best, error = jnp.where(better, value, best), jnp.where(better, change, error)
            done |= excess <= 1
        return best

    def jvp(args: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
        moving = [i for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)]
        moving = [i for i in moving if jnp.issubdtype(tangents[i].dtype, jnp.floating)]

        def sensitivity(scheme: Scheme, substeps: Any, *args: Array) -> Array:
            def of(*args: Array) -> Array:
                return run(scheme, substeps, *args).ravel()

            blocks = jax.jacfwd(of, tuple(moving))(*args)
            return jnp.concatenate([block.reshape(len(block), -1) for block in blocks], 1)

        value = limit(*args)
        jacobian = _converged(sensitivity, schemes, lambda _: 0.0)(*args).astype(value.dtype)
        direction = jnp.concatenate([tangents[i].ravel().astype(value.dtype) for i in moving])
        return value, jnp.matmul(jacobian, direction, precision="highest").reshape(value.shape)

    limit.defjvp(jvp, symbolic_zeros=True)
    return limit


def _refine(
    run: Run, scheme: Scheme, args: tuple[Array, ...], like: Array, base: Any, skip: Array
) -> tuple[Array, Array, Array]:
    """The extrapolated result, its last change, and that change over the tolerance."""
    eps = float(jnp.finfo(like.dtype).eps)
    relative, floor = max(1e-7, 100 * eps), max(1e-13, eps)
    most = 256 if scheme.order > 2 else 4096

    def double(state: tuple[Array, ...]) -> tuple[Array, ...]:
        substeps, old, *_ = state
        new = run(scheme, substeps, *args).astype(like.dtype)
        size = jnp.abs(new) + jnp.abs(base)
        # Hard steps get a looser tolerance, so that rounding and kinks do not run up the count.
        effort = (substeps.astype(like.dtype) / 16) ** 2
        tolerance = relative * jnp.maximum(effort, 1) * jnp.abs(new)
        tolerance += 4 * eps * size + floor * effort * size.max() + jnp.finfo(like.dtype).tiny
        moved = jnp.nan_to_num(jnp.abs(new - old), nan=jnp.inf, posinf=jnp.inf)
        excess = jnp.nan_to_num(moved / tolerance, nan=jnp.inf, posinf=jnp.inf).max()
        return 2 * substeps, new, new + (new - old) / (2**scheme.order - 1), moved.max(), excess

    unknown, inf = jnp.full_like(like, jnp.nan), jnp.array(jnp.inf, like.dtype)
    hopeless = skip | ~jnp.isfinite(args[0]).all()
    return lax.while_loop(
        lambda state: ~hopeless & (state[0] <= most) & (state[4] > 1),
        double,
        (jnp.array(1), unknown, unknown, inf, inf),
    )[2:]
