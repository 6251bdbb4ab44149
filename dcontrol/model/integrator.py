"""Integrate over one sample, with a fixed number of substeps or as many as accuracy needs.

The adaptive mode doubles the substeps until the result stops changing (Richardson extrapolation),
and treats derivatives the same way. diffrax's step-size controller would not do: at an equilibrium
it sees no error, takes one long step, and so gives a wrong Jacobian just where stability is judged.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from ..runtime.arrays import Array, Scalar
from ..runtime.closures import closure_convert
from ..runtime.registry import stored
from .schemes import RK4, TSIT5, Field, Rosenbrock, Scheme

Run = Callable[..., Array]
"""(scheme, substeps, *arrays) -> the change in x over the sample, or a derivative of that."""


@stored("Integrator")
@dataclass(frozen=True)
class Integrator:
    """`substeps=None` is adaptive.

    `scheme=None` is then Tsit5, or RK4 in float32, and a Rosenbrock method if stiff; else RK4.
    """

    scheme: Scheme | None = None
    substeps: int | None = None

    def advance(self, field: Field, x: Array, dt: float) -> Array:
        """The state after `dt`."""
        if self.substeps is not None:
            return x + change(self.scheme or RK4, self.substeps, field, x, dt)
        captured, structure = jax.tree.flatten(closure_convert(field, x))

        def run(scheme: Scheme, substeps: int | jax.Array, x: Array, *captured: Array) -> Array:
            return change(scheme, substeps, structure.unflatten(captured), x, dt)

        # The higher order pays only for the tolerance of float64.
        explicit = TSIT5 if x.dtype == jnp.float64 else RK4
        schemes = (explicit, Rosenbrock()) if self.scheme is None else (self.scheme,)
        return x + _converged(run, schemes, jnp.asarray)(x, *captured)


def change(scheme: Scheme, substeps: int | Array, field: Field, x: Array, dt: float) -> Array:
    """The change in x over `dt`. It is summed apart from x, which may be far larger."""
    x = jnp.asarray(x)

    def step(total: jax.Array, h: Scalar) -> jax.Array:
        return total + scheme.change(field, x + total, h)

    if not isinstance(substeps, int):
        h = dt / substeps.astype(x.dtype)
        return lax.fori_loop(0, substeps, lambda _, total: step(total, h), jnp.zeros_like(x))
    if substeps == 1:
        return scheme.change(field, x, dt)
    h = dt / substeps
    return lax.scan(lambda total, _: (step(total, h), None), jnp.zeros_like(x), length=substeps)[0]


def _converged(run: Run, schemes: tuple[Scheme, ...], base: Callable[[Array], Scalar]) -> Run:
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

    def jvp(args: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
        moving = [i for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)]
        moving = [i for i in moving if jnp.issubdtype(tangents[i].dtype, jnp.floating)]

        def sensitivity(scheme: Scheme, substeps: int | jax.Array, *args: Array) -> Array:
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
    run: Run, scheme: Scheme, args: Sequence[Array], like: Array, base: Scalar, skip: Array
) -> tuple[Array, ...]:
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
    start = (jnp.array(1), unknown, unknown, inf, inf)
    return lax.while_loop(lambda s: ~hopeless & (s[0] <= most) & (s[4] > 1), double, start)[2:]
