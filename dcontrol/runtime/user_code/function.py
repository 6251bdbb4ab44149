"""Users' functions: checked, traced once, and held so that JAX's transformations pass through."""

import contextlib
import copy
import secrets
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import cloudpickle
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr
from jaxtyping import PyTree

from ...errors import Error, InputError
from ..arrays import is_eager
from ..jit import jit
from ..registry import is_self_contained
from .snapshot import Signature, Snapshot


def split(tree: PyTree) -> tuple[list[Array], Signature]:
    """A user's object as its arrays, which are copied if they can change, and all the rest."""
    arrays = filter(eqx.is_array, jax.tree.leaves(tree))
    copies: list[PyTree] = [a.copy() if isinstance(a, np.ndarray) else a for a in arrays]
    return copies, Signature.of(tree)


@dataclass(frozen=True)
class Code:
    """A function without its arrays. Its snapshot takes (those arrays, the arguments).

    There is no snapshot of a `self_contained` function, nor of a policy between two calls of the
    library.
    """

    outline: Signature
    snapshot: "Snapshot | FirstUse | None" = None

    def __deepcopy__(self, memo: dict[int, object]) -> "Code":
        return Code(copy.deepcopy(self.outline, memo)) if self.snapshot is None else self

    def __reduce__(self) -> tuple[Callable[..., "Code"], tuple[object, ...]]:
        """A jaxpr cannot be pickled. The function is, with what tells whether it is the same."""
        snapshot, token = self.snapshot, secrets.token_bytes(16)
        snapshot = snapshot.taken if isinstance(snapshot, FirstUse) else snapshot
        if self.snapshot is not None:
            _PICKLED[token] = self
        taken = snapshot and (snapshot.signature, snapshot.digest)
        return _unpickled, (token, cloudpickle.dumps((self.outline, taken)), bool(self.snapshot))


_PICKLED: "weakref.WeakValueDictionary[bytes, Code]" = weakref.WeakValueDictionary()


def _unpickled(token: bytes, source: bytes, has_snapshot: bool) -> Code:
    if (code := _PICKLED.get(token)) is not None:
        return code
    outline, taken = cloudpickle.loads(source)
    if taken is None:
        return Code(outline, FirstUse() if has_snapshot else None)
    snapshot = Snapshot.of(_caller(outline), taken[0])
    if snapshot.digest == taken[1]:
        return Code(outline, snapshot)
    # Raised at first use: an error during unpickling would hang a pool of workers.
    error = InputError(
        "A function of this unpickled object no longer does what it did when the object was made: "
        "a variable that it reads has another value here, or JAX another version. Make the "
        "object again here, or keep such numbers in `params`."
    )
    return Code(outline, Snapshot(taken[0], error, error))


def _caller(outline: Signature) -> Callable[..., Array]:
    return lambda arrays, *args: jnp.asarray(outline.with_arrays(arrays)(*args))


class FirstUse:
    """A snapshot that waits for its first arguments, as an archive of format 1 records none."""

    taken: Snapshot | None = None


class UserFunction(eqx.Module):
    """A function or Equinox module that returns an array of a known shape."""

    arrays: list[Array]
    code: Code = eqx.field(static=True)
    shape: tuple[int, ...] = eqx.field(static=True)

    @staticmethod
    def of(
        function: object,
        name: str,
        examples: Sequence[PyTree],
        shape: tuple[int, ...] | None = None,
    ) -> "UserFunction":
        """`function` as it is now, for arguments like `examples`.

        `name` is the argument to blame. With `shape` None, any vector is accepted.
        """
        if not callable(function):
            raise InputError(f"`{name}` must be a function, not {function!r}.")
        arrays, outline = split(function)
        if is_self_contained(function):
            result = trace(function, name, examples).out_avals[0]
            return UserFunction(arrays, Code(outline), checked_shape(result, shape, name))
        signature = Signature.of((arrays, *examples))
        snapshot = Snapshot.of(_caller(outline), signature)
        with explained(name, examples):
            result = snapshot.trace(float).results
            check_indices(function, examples)
        return UserFunction(arrays, Code(outline, snapshot), checked_shape(result, shape, name))

    @staticmethod
    def untraced(
        function: object, shape: tuple[int, ...] = (-1,), snapshot: FirstUse | None = None
    ) -> "UserFunction":
        """`function` with no check, for where its arguments are not known."""
        arrays, outline = split(function)
        return UserFunction(arrays, Code(outline, snapshot), shape)

    @property
    def function(self) -> Any:
        """What the user passed, with the arrays that this holds now."""
        return self.code.outline.with_arrays(self.arrays)

    @property
    def snapshot(self) -> Snapshot | None:
        snapshot = self.code.snapshot
        return snapshot.taken if isinstance(snapshot, FirstUse) else snapshot

    def for_arguments(self, name: str, examples: Sequence[PyTree]) -> "UserFunction":
        """The same function for arguments whose shapes or settings may be new."""
        old = self.snapshot
        if old is None or old.signature.arrays_of((self.arrays, *examples)) is not None:
            return self
        if Snapshot.of(_caller(self.code.outline), old.signature).digest != old.digest:
            raise InputError(
                f"`{name}` must be read again for parameters of new shapes or settings, but it "
                "has changed since the plant was made. Make the plant again."
            )
        return UserFunction.of(self.function, name, examples, self.shape)

    def __call__(self, *args: PyTree, dtype: np.dtype | type) -> Array:
        code = self.code
        if isinstance(code.snapshot, FirstUse) and code.snapshot.taken is None:
            signature = Signature.of((self.arrays, *args))
            code.snapshot.taken = Snapshot.of(_caller(code.outline), signature)
        if (snapshot := self.snapshot) is not None:
            result = snapshot(self.arrays, *args, dtype=dtype)
        elif is_self_contained(self.function):
            result = _call_self_contained(self.function, *args)
        else:
            result = self.function(*args)
        return jnp.asarray(result).astype(dtype).reshape(self.shape)


@jit
def _call_self_contained(function: Callable[..., Array], *args: PyTree) -> Array:
    return function(*args)


def checked_shape(
    result: jax.ShapeDtypeStruct | ShapedArray, shape: tuple[int, ...] | None, name: str
) -> tuple[int, ...]:
    shape = (max(result.size, 1),) if shape is None else shape
    if result.shape != shape and not (result.shape in ((), (1,)) and shape in ((), (1,))):
        wanted = f"a vector of shape {shape}" if shape else "one number"
        raise InputError(f"`{name}` must return {wanted}, but returns shape {result.shape}.")
    if jnp.issubdtype(result.dtype, jnp.complexfloating):
        raise InputError(f"`{name}` must return real numbers, but returns complex ones.")
    return shape


def trace(function: Callable[..., PyTree], name: str, examples: Sequence[PyTree]) -> ClosedJaxpr:
    """The jaxpr of a function, or an error that says why it cannot be traced."""
    arrays, rest = eqx.partition(tuple(examples), eqx.is_array)
    with explained(name, examples):
        closed = jax.make_jaxpr(lambda arrays: function(*eqx.combine(arrays, rest)))(arrays)
        check_indices(function, examples)
    return closed


@contextlib.contextmanager
def explained(name: str, examples: Sequence[PyTree]) -> Iterator[None]:
    """Say why tracing the user's argument `name` failed. At the top level, float64 is enabled."""
    try:
        with jax.enable_x64(is_eager() or jax.config.read("jax_enable_x64")):
            yield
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


def check_indices(function: Callable[..., PyTree], examples: Sequence[PyTree]) -> None:
    """JAX reads the last element for an index that is out of range. NumPy arrays object."""
    try:
        with np.errstate(all="ignore"):
            jax.eval_shape(lambda: function(*examples))
    except IndexError:
        raise
    except Exception:  # Such as `x.at[...]`, which NumPy arrays lack.
        return
