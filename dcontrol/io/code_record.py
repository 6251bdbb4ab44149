"""What an archive records of a user's function, to tell on loading whether it is given the same.

An archive cannot hold code, nor the numbers that code reads from closures, globals and plain
attributes. It holds the numbers in the function's trace, and its results on seeded arguments.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from ..model.faults import control_law
from ..model.policy import Policy
from ..model.user_policy import as_given, keywords_of
from ..runtime.jit import jit
from ..runtime.registry import stored
from ..runtime.user_code.fingerprint import UNPREDICTABLE, Fingerprint
from ..runtime.user_code.function import UserFunction

_SIZES = np.geomspace(1e-6, 1e6, 25)


@stored("CodeRecord")
@dataclass(frozen=True)
class CodeRecord:
    """`constants` are sorted. They and `digest` can be compared under one version of JAX only."""

    examples: tuple[PyTree, ...]
    jax_version: str
    constants: np.ndarray
    digest: str
    results: np.ndarray | None

    @staticmethod
    def of(function: UserFunction) -> "CodeRecord":
        snapshot = function.snapshot
        assert snapshot is not None
        with jax.enable_x64(True):
            trace, slots = snapshot.trace(float), snapshot.signature.in_precision()
            examples = snapshot.signature.with_arrays([np.zeros(a.shape, a.dtype) for a in slots])
            mark = Fingerprint(trace.closed)
            results = None
            if not mark.operations & UNPREDICTABLE:
                results = np.asarray(_results(function, *_probes(examples[1:])))
        constants = np.unique(np.concatenate([[], *(np.real(a).ravel() for a in mark.constants)]))
        return CodeRecord(examples[1:], jax.__version__, constants, mark.digest.hex(), results)

    def difference(self, now: "CodeRecord") -> str | None:
        """How the function that is given now differs from the saved one; None if it does not."""
        if self.jax_version == now.jax_version:
            saved, given = (w.constants[~np.isnan(w.constants)] for w in (self, now))
            if not np.array_equal(saved, given):
                lost, new = (
                    np.setdiff1d(a, b)[:4].tolist() for a, b in ((saved, given), (given, saved))
                )
                return f"the saved one has the numbers {lost} in it, where this one has {new}"
            if (self.results is None or now.results is None) and self.digest != now.digest:
                return "it has other operations"
        if self.results is None or now.results is None:
            return None
        if self.results.shape == now.results.shape:
            size = np.nan_to_num(np.abs(self.results), posinf=0).max(1, keepdims=True, initial=0)
            close = np.isclose(
                now.results, self.results, 1e-7, 1e-10 * size + 1e-13, equal_nan=True
            )
            if close.all():
                return None
        return "it gives other results"


def _probes(examples: Sequence[PyTree]) -> tuple[PyTree, PyTree]:
    """Rows of arguments of every size and sign, with parameters near 1; and what does not vary.

    They are part of the format, so they come from a formula and not from a library's generator.
    """
    count = iter(range(1, 10**9))

    def rows(example: np.ndarray, is_signal: bool) -> np.ndarray | None:
        if not (isinstance(example, np.ndarray) and np.issubdtype(example.dtype, np.floating)):
            return None
        index = np.arange(2 * len(_SIZES) * example.size, dtype=np.int64) + 7919 * next(count)
        unit = (index**2 % 1_000_003 * 48271 % 1009 / 1009).reshape(2, len(_SIZES), example.size)
        signal = np.stack([2 * unit[0] - 1, unit[1]]) * _SIZES[:, None]
        return (signal if is_signal else unit + 0.5).reshape(2 * len(_SIZES), *example.shape)

    varied = tuple(
        jax.tree.map(lambda a, own=example: rows(a, a is own), example) for example in examples
    )
    return varied, tuple(examples)


@jit(brief=True)
def _results(function: UserFunction, varied: PyTree, fixed: PyTree) -> Array:
    def one(varied: PyTree) -> Array:
        args = jax.tree.map(lambda a, b: a if b is None else b, fixed, varied)
        return function(*args, dtype=float).ravel()

    return jax.vmap(one)(varied)


def exercised(policy: Policy, examples: Sequence[np.ndarray]) -> UserFunction:
    """A user's policy as one function of three outputs, which uses all the ways to step it."""
    follows = "reference" in keywords_of(as_given(policy))

    def steps(own: Policy, first: Array, second: Array, reference: Array) -> Array:
        state, inputs = own.init(first), []
        for y in (first, second, first + second, second):
            wanted = reference if follows and len(inputs) > 1 else None
            applied = inputs[-1] / 2 if len(inputs) % 2 else None
            state, u = control_law(own)(state, y, wanted, applied)
            inputs.append(jnp.ravel(jnp.asarray(u)))
        return jnp.concatenate(inputs)

    return UserFunction.of(jax.tree_util.Partial(steps, policy.prepared()), "policy", examples)
