"""Users' functions: checked once, and held so that JAX's transformations pass through them."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from ..eager import is_eager
from ..errors import Error, InputError


@dataclass(frozen=True)
class _Code:
    """All of a function but its arrays. Compiled programs are cached by this."""

    structure: Any
    leaves: tuple[Any, ...]
    fingerprint: Any


class UserFunction(eqx.Module):
    """A function or Equinox module that returns an array of a known shape."""

    arrays: list[Any]
    code: _Code = eqx.field(static=True)
    shape: tuple[int, ...] = eqx.field(static=True)

    def __init__(
        self, function: Any, name: str, examples: Sequence[Any] | None, shape: Any = None
    ) -> None:
        """`name` is the argument to blame. With `shape` None, any vector is accepted.

        Without `examples` of its arguments, the function goes unchecked until it is called.
        """
        if not callable(function):
            raise InputError(f"`{name}` must be a function, not {function!r}.")
        leaves, structure = jax.tree.flatten(function)
        self.arrays = [leaf if eqx.is_array(leaf) else None for leaf in leaves]
        others = tuple(None if eqx.is_array(leaf) else _Hashable(leaf) for leaf in leaves)
        plain = all(array is None for array in self.arrays)
        if examples is None:
            self.shape, self.code = shape or (-1,), _Code(structure, others, object() if plain else None)
            return
        closed = trace(lambda *args: jnp.asarray(function(*args)), name, examples)
        self.shape = _checked_shape(closed.out_avals[0], shape, name)
        self.code = _Code(structure, others, _fingerprint(closed) if plain else None)

    @property
    def function(self) -> Any:
        """What the user passed, with the arrays that this holds now."""
        pairs = zip(self.arrays, self.code.leaves, strict=True)
        return self.code.structure.unflatten([a if b is None else b.value for a, b in pairs])

    def __call__(self, *args: Any, dtype: Any) -> jax.Array:
        return jnp.asarray(self.function(*args)).astype(dtype).reshape(self.shape)


def _checked_shape(result: Any, shape: tuple[int, ...] | None, name: str) -> tuple[int, ...]:
    shape = (max(result.size, 1),) if shape is None else shape
    if result.shape != shape and not (result.shape in ((), (1,)) and shape in ((), (1,))):
        wanted = f"a vector of shape {shape}" if shape else "one number"
        raise InputError(f"`{name}` must return {wanted}, but returns shape {result.shape}.")
    if jnp.issubdtype(result.dtype, jnp.complexfloating):
        raise InputError(f"`{name}` must return real numbers, but returns complex ones.")
    return shape


@dataclass(frozen=True)
class _Hashable:
    """Compares by value where the value allows it, else by identity."""

    value: Any

    def _key(self) -> Any:
        try:
            hash(self.value)
        except TypeError:
            return id(self.value)
        return self.value

    def __hash__(self) -> int:
        return hash(self._key())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Hashable) and self._key() == other._key()


def _fingerprint(closed: Any) -> Any:
    """Changes when a global or a captured array has, so that stale compiled code is not reused."""
    digest = hashlib.sha256()
    values, pending = list(closed.consts), [closed.jaxpr]
    while pending:
        jaxpr = pending.pop()
        for equation in jaxpr.eqns:
            simple = [v for v in equation.params.values() if isinstance(v, int | float | str)]
            digest.update(f"{equation.primitive.name}{simple}".encode())
            digest.update(str(equation.params.get("start_indices")).encode())
            values += [atom.val for atom in equation.invars if isinstance(atom, Literal)]
            pending += jaxprs_in_params(equation.params)
        values += [atom.val for atom in jaxpr.outvars if isinstance(atom, Literal)]
    for value in values:
        if isinstance(value, jax.core.Tracer):
            return object()
        if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            value = jax.random.key_data(value)
        digest.update(np.asarray(value).tobytes())
    return digest.digest()


def trace(function: Callable[..., Any], name: str, examples: Sequence[Any]) -> Any:
    """The closed jaxpr of a user's function, or an error that says why it cannot be traced."""
    arrays, rest = eqx.partition(tuple(examples), eqx.is_array)
    try:
        with jax.enable_x64(is_eager() or jax.config.read("jax_enable_x64")):
            closed = jax.make_jaxpr(lambda arrays: function(*eqx.combine(arrays, rest)))(arrays)
            _check_indices(function, examples)
        return closed
    except Error:
        raise
    except jax.errors.TracerArrayConversionError as error:
        raise InputError(
            f"`{name}` passes a traced value to NumPy. Use jax.numpy in its place: "
            "jnp.sin for np.sin, jnp.array for np.array."
        ) from error
    except jax.errors.TracerBoolConversionError as error:
        raise InputError(
            f"`{name}` uses a Python `if`, `while`, `min` or `max` on a traced value. "
            "Use jnp.where(condition, a, b), jnp.minimum or jnp.maximum."
        ) from error
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerIntegerConversionError) as error:
        raise InputError(
            f"`{name}` needs a plain number where it has a traced value, as float(), range() and "
            "the math module do. Use jax.numpy, and keep sizes out of `params`."
        ) from error
    except Exception as error:
        shapes = ", ".join(str(e.shape) for e in examples if eqx.is_array(e))
        raise InputError(
            f"`{name}` failed when called with {len(examples)} argument(s), the arrays among them "
            f"of shape {shapes}: {type(error).__name__}: {error}"
        ) from error


def _check_indices(function: Callable[..., Any], examples: Sequence[Any]) -> None:
    """JAX reads the last element for an index that is out of range. NumPy arrays object."""
    try:
        with np.errstate(all="ignore"):
            jax.eval_shape(lambda: function(*examples))
    except IndexError:
        raise
    except Exception:  # Such as `x.at[...]`, which NumPy arrays lack.
        return
