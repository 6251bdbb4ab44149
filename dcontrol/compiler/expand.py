"""Lower a jaxpr to straight-line code, which is all that the C back end takes.

Nothing here will be differentiated, so custom derivative rules are dropped. A conditional becomes
a choice between the results of all its branches, a loop is unrolled, and a compound primitive is
rewritten in terms of simpler ones.
"""

import functools
import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from ..errors import InputError
from . import indexing
from .c_operations import OPERATIONS, unsupported
from .graph import Graph, Node
from .lower import Lowering, avals
from .xla import BatchEvaluator

_MOST_PASSES = 1000
"""Of one loop and those inside it. Each pass is written out, and so takes flash."""

Rule = Callable[..., Array | Sequence[Array]]


def _first_extreme(extreme: Rule, x: Array, *, axes: Sequence[int], index_dtype: np.dtype) -> Array:
    """argmax or argmin. The first NaN wins."""
    (axis,) = axes
    best = (x == extreme(x, axis, keepdims=True)) | jnp.isnan(x)
    places = lax.broadcasted_iota(index_dtype, x.shape, axis)
    return jnp.min(jnp.where(best, places, x.shape[axis] - 1), axis)


def _cumulative(combine: Rule, x: Array, *, axis: int, reverse: bool) -> Array:
    order = slice(None, None, -1 if reverse else 1)
    totals = list(itertools.accumulate(jnp.unstack(x, axis=axis)[order], combine))
    return jnp.stack(totals[order], axis)  # pyright: ignore[reportArgumentType]


def _polynomial(x: Array, *coefficients: Array, **_: object) -> Array:
    return functools.reduce(lambda total, c: total * x + c, coefficients[::-1]) + jnp.zeros_like(x)


def _copy(*args: Array, **_: object) -> Sequence[Array]:
    return args


_CALLS = {"custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
_CALLS |= {"closed_call": "call_jaxpr"}
_COPIES = ("stop_gradient", "optimization_barrier", "name", "device_put", "sharding_constraint")
_RULES: dict[str, Rule] = {
    **dict.fromkeys(_COPIES, _copy),
    "add_any": lax.add,
    "clamp": lambda low, x, high: lax.min(lax.max(x, low), high),
    "fmuladd": lambda a, b, c: a * b + c,
    "one_minus_square": lambda x, **_: (1 - x) * (1 + x),
    "polynomial": _polynomial,
    "argmax": functools.partial(_first_extreme, jnp.max),
    "argmin": functools.partial(_first_extreme, jnp.min),
    "cumsum": functools.partial(_cumulative, lax.add),
    "cumprod": functools.partial(_cumulative, lax.mul),
    "cummax": functools.partial(_cumulative, lax.max),
    "cummin": functools.partial(_cumulative, lax.min),
    "gather": indexing.gather,
    "dynamic_slice": indexing.dynamic_slice,
    "dynamic_update_slice": indexing.dynamic_update_slice,
    "scatter": functools.partial(indexing.scatter, lambda _, new: new),
    "scatter-add": functools.partial(indexing.scatter, jnp.add),
    "scatter-sub": functools.partial(indexing.scatter, jnp.subtract),
    "scatter-mul": functools.partial(indexing.scatter, jnp.multiply),
    "scatter-max": functools.partial(indexing.scatter, jnp.maximum),
    "scatter-min": functools.partial(indexing.scatter, jnp.minimum),
}


class Expansion(Lowering):
    """A lowering to the operations that have a form in C. Others stay, for the writer to refuse."""

    def __init__(self) -> None:
        super().__init__()
        self.graph, self._passes = Graph(simplify_floats=False), 1

    def _traced(self, function: Rule, args: Sequence[Node]) -> list[Node]:
        likes = (jax.ShapeDtypeStruct(arg.shape, arg.dtype) for arg in args)
        return self.call(jax.make_jaxpr(function)(*likes), args)

    def _equation(self, equation: JaxprEqn, args: list[Node]) -> list[Node]:
        name, params = equation.primitive.name, equation.params
        outs = avals(equation.outvars)
        if name == "jit" and "error_if" in params["name"]:
            raise InputError(
                "The policy uses `eqx.error_if`, which cannot be exported: C cannot raise. Return "
                "NaN with jnp.where instead: the step then holds its input and counts a fault."
            )
        if name in _CALLS:
            return self.call(params[_CALLS[name]], args)
        if name == "remat2":
            return self.call(ClosedJaxpr(params["jaxpr"], []), args)
        if name == "call_hi_primitive":  # Such as searchsorted, in later versions of JAX.
            return self._traced(functools.partial(equation.primitive.to_lojax, **params), args)
        if name == "cond":
            return self._choice(equation, args)
        if not any(arg.level for arg in args) or not any(out.size for out in outs):
            return super()._equation(equation, args)
        if name == "scan":
            return self._unrolled(equation, args)
        if name == "scatter" and params["update_jaxpr"] is not None:
            raise unsupported("at[...].apply")
        if name == "dot_general" and any(arg.dtype != outs[0].dtype for arg in args):
            args = self._traced(lambda *both: [a.astype(outs[0].dtype) for a in both], args)
        if name in OPERATIONS and all(len(arg.shape) in (0, outs[0].ndim) for arg in args):
            return [self._elementwise(equation, args, outs[0])]
        if name == "lookup" and self._is_small(outs[0].shape):
            return [self._lookups(equation, *args)]
        if name in _RULES and not self._is_fixed_write(name, args):
            rule = functools.partial(_RULES[name], **params)
            if name.startswith("scatter") and not args[1].level:
                indices = BatchEvaluator(1).value(args[1])
                return self._traced(lambda array, updates: rule(array, indices, updates), args[::2])
            return self._move(equation, args, outs) or self._traced(rule, args)
        return super()._equation(equation, args)

    @staticmethod
    def _is_fixed_write(name: str, args: Sequence[Node]) -> bool:
        """These only move elements, which the writer does in one loop."""
        indices = {"scatter": args[1:2], "dynamic_update_slice": args[2:]}.get(name)
        return indices is not None and not any(index.level for index in indices)

    def _lookups(self, equation: JaxprEqn, array: Node, index: Node) -> Node:
        parts = [
            self.graph.node("apply", (array, one), (), array.dtype, equation, "lookup")
            for one in self.graph.scalars(index).flat
        ]
        return self.graph.pack(parts, index.shape, array.dtype)

    def _choice(self, equation: JaxprEqn, args: list[Node]) -> list[Node]:
        (which, *given), branches = args, equation.params["branches"]
        if platforms := equation.params.get("branches_platforms"):
            ours = next(i for i, names in enumerate(platforms) if names is None or "cpu" in names)
            return self.call(branches[ours], given)
        results = zip(*(self.call(branch, given) for branch in branches), strict=True)
        return [self._traced(lax.select_n, [which, *cases])[0] for cases in results]

    def _unrolled(self, equation: JaxprEqn, args: list[Node]) -> list[Node]:
        body, length = equation.params["jaxpr"], equation.params["length"]
        outer, self._passes = self._passes, self._passes * length
        if self._passes > _MOST_PASSES:
            raise InputError(
                f"The policy has a loop (`scan`) of {self._passes} passes. Each would be written "
                f"out in C, so at most {_MOST_PASSES} can be exported."
            )
        # What is scanned over, and what is stacked, has one axis more outside the body.
        outs = avals(equation.outvars)
        whole = sum(a.shape == b.shape for a, b in zip(args, body.in_avals, strict=True))
        count = sum(a.shape == b.shape for a, b in zip(outs, body.out_avals, strict=True))
        fixed, carried = args[: whole - count], args[whole - count : whole]
        rows = [self._traced(jnp.unstack, [array]) for array in args[whole:]]
        emitted: dict[int, list[Node]] = {}
        for k in range(length)[:: -1 if equation.params["reverse"] else 1]:
            results = self.call(body, [*fixed, *carried, *(row[k] for row in rows)])
            carried, emitted[k] = results[:count], results[count:]
        self._passes = outer
        stacked = [
            self._traced(lambda *parts: jnp.stack(parts), [emitted[k][i] for k in range(length)])[0]
            if out.size
            else self.graph.constant(np.zeros(out.shape), out.dtype)
            for i, out in enumerate(outs[count:])
        ]
        return [*carried, *stacked]
