"""A function as it was at one moment: its jaxprs, which are then all that ever runs.

Python code can read anything, so no look at the code can tell whether it has changed. Its trace
can. A snapshot is equal to another only if their traces are, and compiled code is cached by it.
"""

import contextlib
import functools
import gc
import itertools
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr
from jaxtyping import ArrayLike, PyTree

from ...errors import InputError
from ..arrays import is_eager
from ..precision import default_float, full_precision
from ..trees import ByValue
from . import jacobians
from .fingerprint import Fingerprint
from .rewrite import SINGULAR, detached, guarded, numpy_constants

UNGUARDED = jax.make_user_context(False)
"""Where this is true, users' roots have their infinite slope at 0: see `rewrite.guarded`."""

_MOMENT = jax.make_user_context()
"""Under a new value, JAX traces afresh what it would take from a cache: the `jit` functions and
the bodies of loops inside a user's function."""

_MOMENTS = itertools.count()

_HAVE_RULES = frozenset({"custom_jvp_call", "custom_vjp_call", "pure_callback", "io_callback"})


class Mode(NamedTuple):
    """How to take a snapshot.

    Attributes:
        only: trace in this precision alone.
        afresh: take nothing from JAX's caches, which takes about twice as long.
        reverse: it will only be differentiated in reverse mode, so `custom_vjp` rules can stay.
    """

    only: np.dtype | None = None
    afresh: bool = False
    reverse: bool = False


@dataclass(frozen=True)
class Signature:
    """All of some arguments but the values and the precision of their arrays."""

    structure: Any
    """A `PyTreeDef`, which the type checker cannot name."""
    leaves: tuple[jax.ShapeDtypeStruct | ByValue, ...]

    @staticmethod
    def of(args: PyTree) -> "Signature":
        leaves, structure = jax.tree.flatten(args)
        return Signature(structure, tuple(map(_slot, leaves)))

    def __reduce__(self) -> tuple[Callable[[PyTree], "Signature"], tuple[PyTree]]:
        """As the tree itself: the structure of an Equinox module does not survive pickling."""
        slots = [leaf for leaf in self.leaves if not isinstance(leaf, ByValue)]
        return Signature.of, (self.with_arrays(slots),)

    def in_precision(self) -> list[jax.ShapeDtypeStruct]:
        """The arrays, with the types that JAX gives such numbers now."""

        def typed(dtype: np.dtype) -> object:
            dtype = np.dtype(float) if jnp.issubdtype(dtype, jnp.floating) else dtype
            return jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)

        arrays = (leaf for leaf in self.leaves if not isinstance(leaf, ByValue))
        return [jax.ShapeDtypeStruct(array.shape, typed(array.dtype)) for array in arrays]

    def with_arrays(self, arrays: Sequence[object]) -> PyTree:
        given = iter(arrays)
        leaves = (a.value if isinstance(a, ByValue) else next(given) for a in self.leaves)
        return self.structure.unflatten(leaves)

    def arrays_of(self, args: PyTree) -> list[Array] | None:
        """What `args` has in place of the arrays; None if it differs in anything else."""
        leaves, structure = jax.tree.flatten(args)
        if structure != self.structure or not all(map(_fits, leaves, self.leaves)):
            return None
        return [a for a, b in zip(leaves, self.leaves, strict=True) if not isinstance(b, ByValue)]


def _slot(leaf: Any) -> jax.ShapeDtypeStruct | ByValue:
    if not (eqx.is_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)):
        return ByValue(leaf)
    return _array_slot(leaf.shape, leaf.dtype)


@functools.lru_cache(maxsize=1024)
def _array_slot(shape: tuple[int, ...], dtype: np.dtype) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, np.float32 if jnp.issubdtype(dtype, jnp.floating) else dtype)


def _fits(leaf: Any, slot: jax.ShapeDtypeStruct | ByValue) -> bool:
    if isinstance(slot, ByValue):
        return ByValue(leaf) == slot
    if not ((eqx.is_array(leaf) or isinstance(leaf, int | float)) and np.shape(leaf) == slot.shape):
        return False
    whole = not (isinstance(leaf, float) or eqx.is_inexact_array(leaf))
    return whole or jnp.issubdtype(slot.dtype, jnp.inexact)


class Trace:
    """One jaxpr, with copies of all that it captured. Equal ones are one object."""

    def __init__(
        self, closed: ClosedJaxpr, run: jacobians.FlatFunction, results: PyTree, digest: bytes
    ) -> None:
        self.closed, self.results, self.digest = closed, results, digest
        self._run, self._unguarded = jax.jit(run), jax.jit(_evaluator(closed))

    @staticmethod
    def of(function: Callable[..., PyTree], signature: Signature, reverse: bool) -> "Trace":
        """`function` in the precision that JAX is set to."""
        closed, results = _traced(function, signature)
        mark, structure = Fingerprint(closed), jax.tree.structure(results)
        has_rules = bool(mark.operations & _HAVE_RULES)
        if not has_rules and (known := _TRACES.get((mark.key, structure))) is not None:
            return known
        closed = detached(closed)
        run = _evaluator(guarded(closed) if mark.operations & SINGULAR else closed)
        if has_rules:
            run = _differentiable(run, signature.in_precision(), mark, reverse)
        trace = Trace(closed, run, results, mark.digest)
        # A rule that stays is Python code that no fingerprint covers.
        return trace if reverse else _TRACES.setdefault((mark.key, structure), trace)

    def __call__(self, arrays: Sequence[Array]) -> PyTree:
        run = self._unguarded if UNGUARDED.value and self._is_plain else self._run
        typed = map(_typed, arrays, self.closed.in_avals)
        return jax.tree.structure(self.results).unflatten(run(*typed))

    @functools.cached_property
    def _is_plain(self) -> bool:
        return not Fingerprint(self.closed).operations & (_HAVE_RULES - {"custom_jvp_call"})


_TRACES: "weakref.WeakValueDictionary[Hashable, Trace]" = weakref.WeakValueDictionary()


def _traced(function: Callable[..., PyTree], signature: Signature) -> tuple[ClosedJaxpr, PyTree]:
    """The jaxpr, and the shapes of the results.

    For as long as one of its caches holds a NumPy array, JAX gives out that array as it was then:
    in that precision, and with those values. Only emptying the caches helps.
    """

    def attempt() -> tuple[ClosedJaxpr, PyTree]:
        return jax.make_jaxpr(
            lambda *arrays: function(*signature.with_arrays(arrays)), return_shape=True
        )(*signature.in_precision())

    closed, results = attempt()
    others = [weakref.ref(a) for a in numpy_constants(closed) if a.dtype != default_float()]
    if others:
        closed = detached(closed)
    for release in (gc.collect, jax.clear_caches):
        if all(array() is None for array in others):
            return closed, results
        release()
    gc.collect()
    return attempt()


def _typed(array: ArrayLike, aval: jax.core.ShapedArray) -> Array:
    if isinstance(array, jax.Array):
        return array if array.dtype == aval.dtype else array.astype(aval.dtype)
    return np.array(array, aval.dtype)  # pyright: ignore[reportReturnType]


def _evaluator(closed: ClosedJaxpr) -> jacobians.FlatFunction:
    return lambda *arrays: jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *arrays)


def _differentiable(
    run: jacobians.FlatFunction,
    shapes: list[jax.ShapeDtypeStruct],
    mark: Fingerprint,
    reverse: bool,
) -> jacobians.FlatFunction:
    """`run`, with its custom derivative rules traced now and added to `mark`.

    JAX would call them only when it differentiates, and keeps what a forward rule first gave.
    """

    def forward(*point: Array) -> PyTree:
        restricted, floats = jacobians.of_floats(run, point)
        return jax.jvp(restricted, floats, floats)

    try:
        derivative = jax.make_jaxpr(forward)(*shapes)
    except Exception:  # JAX has no one type for "this operation has no derivative".
        if not mark.operations & {"pure_callback", "io_callback"}:
            return run
        return jacobians.with_jacobians(run, lambda point: jacobians.by_differences(run, point))
    mark.add(derivative)
    if reverse or "custom_lin" not in mark.operations:
        return run
    closed, blocks = jax.make_jaxpr(
        lambda *point: jacobians.by_reverse_mode(run, point), return_shape=True
    )(*shapes)
    closed, structure = detached(closed), jax.tree.structure(blocks)
    mark.add(closed)
    return jacobians.with_jacobians(run, lambda at: structure.unflatten(_evaluator(closed)(*at)))


@contextlib.contextmanager
def _quietly(double: bool) -> Iterator[None]:
    """A function may close over a float64 tracer. That it is cut to float32 here is no news."""
    if double or is_eager():
        yield
        return
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Explicitly requested dtype.*float64")
        yield


@dataclass(frozen=True)
class Snapshot:
    """A function's traces for one signature, in float64 and in float32.

    Where tracing failed there is the error, which is raised if that precision is ever needed.
    """

    signature: Signature
    double: Trace | Exception | None
    single: Trace | Exception | None

    @staticmethod
    def of(
        function: Callable[..., PyTree], signature: Signature, mode: Mode = Mode(afresh=True)
    ) -> "Snapshot":
        def traced(double: bool) -> Trace | Exception | None:
            if mode.only is not None and double != (mode.only == np.float64):
                return None
            moment = next(_MOMENTS) if mode.afresh else _MOMENT.value
            try:
                with jax.enable_x64(double), full_precision(), _MOMENT(moment), _quietly(double):
                    return Trace.of(function, signature, mode.reverse)
            except Exception as error:
                return error

        return Snapshot(signature, traced(True), traced(False))

    @property
    def digest(self) -> bytes:
        traces = (self.double, self.single)
        return b"".join(trace.digest for trace in traces if isinstance(trace, Trace))

    @property
    def results(self) -> PyTree:
        """Their shapes, from the finest precision in which the function works."""
        traces = (self.double, self.single)
        if found := next((trace for trace in traces if isinstance(trace, Trace)), None):
            return found.results
        raise next(trace for trace in traces if isinstance(trace, Exception))

    def trace(self, dtype: np.dtype | type) -> Trace:
        double = jax.dtypes.canonicalize_dtype(dtype) == np.float64
        trace = self.double if double else self.single
        if isinstance(trace, Exception):
            raise trace
        assert trace is not None, "The snapshot was taken for the other precision."
        return trace

    def __call__(self, *args: PyTree, dtype: np.dtype | type) -> PyTree:
        arrays = self.signature.arrays_of(args)
        if arrays is None:
            raise InputError(
                "Your function is called with other shapes or settings than it was first given. "
                "Change a plant's parameters with plant.replace(params=...), and keep the "
                "structure of a policy's state the same at each step."
            )
        return self.trace(dtype)(arrays)
