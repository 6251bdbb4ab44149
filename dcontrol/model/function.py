"""Users' code: checked once, and held so that JAX's transformations pass through it."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, Literal, jaxprs_in_params

from ..eager import is_eager
from ..errors import Error, InputError


@dataclass(frozen=True)
class _Hashable:
    """Compares by value where the value allows it, else by identity."""

    value: Any

    def _key(self) -> Any:
        try:
            hash(self.value)
        except TypeError:
            return id(self.value)
        return type(self.value), self.value

    def __hash__(self) -> int:
        return hash(self._key())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Hashable) and self._key() == other._key()


@dataclass(frozen=True)
class Code:
    """All of a pytree but its arrays. Compiled programs are cached by this."""

    structure: Any
    leaves: tuple[_Hashable | None, ...]
    fingerprint: Any

    def with_arrays(self, arrays: Sequence[Any]) -> Any:
        pairs = zip(arrays, self.leaves, strict=True)
        return self.structure.unflatten([a if b is None else b.value for a, b in pairs])


def split(tree: Any, fingerprint: Any = None) -> tuple[list[Any], Code]:
    leaves, structure = jax.tree.flatten(tree)
    others = tuple(None if eqx.is_array(leaf) else _Hashable(leaf) for leaf in leaves)
    return [a if eqx.is_array(a) else None for a in leaves], Code(structure, others, fingerprint)


def call(code: Code, arrays: list[Any], method: str, *args: Any, **keywords: Any) -> Any:
    """A method of the user's object, which is traced once for each kind of argument."""
    given, arguments = split((args, keywords))
    flat, structure = jax.tree.flatten((arrays, given))
    kinds = tuple(
        (np.shape(a), jax.dtypes.canonicalize_dtype(a.dtype, allow_extended_dtype=True))
        for a in flat
    )
    context = (jax.config.read("jax_enable_x64"), jax.sharding.get_abstract_mesh())
    flat = [a.view() if type(a) is np.ndarray else a for a in flat]
    return _traced(code, method, arguments, structure, kinds, context)(*flat)


@functools.lru_cache(maxsize=512)
def _traced(code: Code, method: str, arguments: Code, structure: Any, kinds: Any, _: Any) -> Any:
    def flat_call(*flat: Any) -> Any:
        arrays, given = structure.unflatten(flat)
        args, keywords = arguments.with_arrays(given)
        return getattr(code.with_arrays(arrays), method)(*args, **keywords)

    shapes = (jax.ShapeDtypeStruct(*kind) for kind in kinds)
    closed, results = jax.make_jaxpr(flat_call, return_shape=True)(*shapes)
    jaxpr, captured = _detached(closed)
    compiled = jax.jit(lambda *flat: jax.core.eval_jaxpr(jaxpr, [], *flat))
    return lambda *flat: jax.tree.structure(results).unflatten(compiled(*captured, *flat))


def _detached(closed: Any) -> tuple[Any, list[Any]]:
    """The jaxpr, taking copies of what it captured as its first arguments.

    JAX remembers the precision in which it first saw a NumPy array for as long as any jaxpr holds
    that array, and then fails in the other precision. We trace in both, so we must hold none.
    """

    def copy(value: Any, aval: Any) -> Any:
        return value if isinstance(value, jax.Array) else np.array(value, aval.dtype)

    def own(atom: Any) -> Any:
        holds_array = isinstance(getattr(atom, "val", None), np.ndarray)
        return Literal(np.array(atom.val, atom.aval.dtype)[()], atom.aval) if holds_array else atom

    jaxpr = closed.jaxpr
    captured = [copy(c, var.aval) for c, var in zip(closed.consts, jaxpr.constvars, strict=True)]
    equations = [e.replace(invars=[own(atom) for atom in e.invars]) for e in jaxpr.eqns]
    inputs, outputs = [*jaxpr.constvars, *jaxpr.invars], [own(atom) for atom in jaxpr.outvars]
    return Jaxpr(
        [], inputs, outputs, equations, jaxpr.effects, jaxpr.debug_info.with_unknown_names()
    ), captured


class UserFunction(eqx.Module):
    """A function or Equinox module that returns an array of a known shape."""

    arrays: list[Any]
    code: Code = eqx.field(static=True)
    shape: tuple[int, ...] = eqx.field(static=True)

    def __init__(
        self, function: Any, name: str, examples: Sequence[Any] | None, shape: Any = None
    ) -> None:
        """`name` is the argument to blame. With `shape` None, any vector is accepted.

        Without `examples` of its arguments, the function goes unchecked until it is called.
        """
        if not callable(function):
            raise InputError(f"`{name}` must be a function, not {function!r}.")
        if examples is None:
            self.shape, mark = shape or (-1,), object()
        else:
            closed = trace(lambda *args: jnp.asarray(function(*args)), name, examples)
            self.shape, mark = checked_shape(closed.out_avals[0], shape, name), fingerprint(closed)
        self.arrays, self.code = split(function, None if has_arrays(function) else mark)

    @property
    def function(self) -> Any:
        """What the user passed, with the arrays that this holds now."""
        return self.code.with_arrays(self.arrays)

    def __call__(self, *args: Any, dtype: Any) -> jax.Array:
        result = call(self.code, self.arrays, "__call__", *args)
        return jnp.asarray(result).astype(dtype).reshape(self.shape)


def has_arrays(tree: Any) -> bool:
    return any(map(eqx.is_array, jax.tree.leaves(tree)))


def checked_shape(result: Any, shape: tuple[int, ...] | None, name: str) -> tuple[int, ...]:
    shape = (max(result.size, 1),) if shape is None else shape
    if result.shape != shape and not (result.shape in ((), (1,)) and shape in ((), (1,))):
        wanted = f"a vector of shape {shape}" if shape else "one number"
        raise InputError(f"`{name}` must return {wanted}, but returns shape {result.shape}.")
    if jnp.issubdtype(result.dtype, jnp.complexfloating):
        raise InputError(f"`{name}` must return real numbers, but returns complex ones.")
    return shape


def fingerprint(closed: Any) -> Any:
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
