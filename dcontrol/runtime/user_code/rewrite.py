"""Two rewrites of a user's jaxpr, neither of which changes its values."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var


def _mapped(value: Any, edit: Callable[[JaxprEqn], JaxprEqn]) -> Any:
    """A jaxpr or a parameter, with `edit` applied at every depth and NumPy arrays copied."""
    if isinstance(value, tuple):
        parts = [_mapped(part, edit) for part in value]
        if all(new is old for new, old in zip(parts, value, strict=True)):
            return value
        return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
    if not isinstance(value, ClosedJaxpr | Jaxpr):
        return value
    jaxpr = value.jaxpr if isinstance(value, ClosedJaxpr) else value
    equations = [
        equation.replace(
            invars=[_own_atom(atom) for atom in equation.invars],
            params={name: _mapped(part, edit) for name, part in equation.params.items()},
        )
        for equation in jaxpr.eqns
    ]
    jaxpr = jaxpr.replace(
        eqns=[edit(equation) for equation in equations],
        outvars=[_own_atom(atom) for atom in jaxpr.outvars],
        debug_info=jaxpr.debug_info,
    )
    if isinstance(value, ClosedJaxpr):
        return ClosedJaxpr(jaxpr, list(map(_own_array, value.consts, value.jaxpr.constvars)))
    return jaxpr


def _dtype(atom: Var | Literal) -> np.dtype:
    return atom.aval.dtype  # pyright: ignore[reportAttributeAccessIssue]


def _own_atom(atom: Var | Literal) -> Var | Literal:
    if isinstance(atom, Literal) and isinstance(atom.val, np.ndarray):
        return Literal(np.array(atom.val, _dtype(atom))[()], atom.aval)
    return atom


def _own_array(array: object, variable: Var) -> object:
    if not isinstance(array, np.ndarray):
        return array
    with jax.core.eval_context(), jax.enable_x64(True):
        return jax.device_put(np.array(array, _dtype(variable)))


def numpy_constants(value: object) -> Iterator[np.ndarray]:
    """The floating-point NumPy arrays that a jaxpr holds, at every depth."""
    if isinstance(value, tuple):
        for part in value:
            yield from numpy_constants(part)
    elif isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.ndim:
        yield value
    elif isinstance(value, ClosedJaxpr | Jaxpr):
        yield from numpy_constants(tuple(getattr(value, "consts", ())))
        for equation in value.eqns:
            yield from numpy_constants(tuple(equation.params.values()))


def detached(closed: ClosedJaxpr) -> ClosedJaxpr:
    """The jaxpr with copies in place of the NumPy arrays that it holds.

    The user may change those. And JAX remembers the precision in which it first saw a NumPy array
    for as long as any jaxpr holds it, while we trace in both.
    """
    return _mapped(closed, lambda equation: equation)


def _flat_at_zero(root: Callable[[Array], Array]) -> Callable[[Array], Array]:
    def guarded(a: Array) -> Array:
        zero = a == 0
        return lax.select(zero, lax.stop_gradient(a), root(lax.select(zero, jnp.ones_like(a), a)))

    return guarded


def _power(a: Array, exponent: Array) -> Array:
    zero = (a == 0) & (exponent > 0) & (exponent < 1)
    return jnp.where(zero, 0, lax.pow(jnp.where(zero, 1, a), exponent))


def _angle(a: Array, b: Array) -> Array:
    zero = (a == 0) & (b == 0)
    fixed = lax.atan2(lax.stop_gradient(a), lax.stop_gradient(b))
    return jnp.where(zero, fixed, lax.atan2(a, jnp.where(zero, 1, b)))


_GUARDS = {
    "sqrt": jax.jit(_flat_at_zero(lax.sqrt)),
    "cbrt": jax.jit(_flat_at_zero(lax.cbrt)),
    "pow": jax.jit(_power),
    "atan2": jax.jit(_angle),
}

SINGULAR = frozenset(_GUARDS)
"""The operations that have a value but no finite slope at 0."""


def guarded(closed: ClosedJaxpr) -> ClosedJaxpr:
    """The jaxpr in which those operations have the slope 0 there.

    Otherwise `norm(v) * v` and `sqrt(max(h, 0))` get the derivative 0 * inf = NaN at rest, where
    they have a true one, or one from one side.
    """

    def edit(equation: JaxprEqn) -> JaxprEqn:
        guard = _GUARDS.get(equation.primitive.name)
        avals: list[Any] = [atom.aval for atom in (*equation.invars, *equation.outvars)]
        if guard is None or not jnp.issubdtype(avals[0].dtype, jnp.floating):
            return equation
        with jax.numpy_rank_promotion("allow"):
            (call,) = jax.make_jaxpr(guard)(*avals[:-1]).jaxpr.eqns
        if call.outvars[0].aval.dtype != avals[-1].dtype:
            return equation
        return call.replace(invars=equation.invars, outvars=equation.outvars)

    return _mapped(closed, edit)
