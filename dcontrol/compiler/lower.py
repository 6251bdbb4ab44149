"""Break a jaxpr into the scalar form. What has no rule here stays one whole operation."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import cast

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var
from numpy.typing import ArrayLike, DTypeLike

from . import layout
from .graph import CountedLoop, Graph, Node, Operation, in_order

SMALL = 12
"""Arrays of up to this many elements become scalars. Past it, one loop beats many kernels."""

_MOST_PRODUCTS = 48
_MOST_UNROLLED = 2

ELEMENTWISE = frozenset(
    """abs acos acosh add and asin asinh atan atan2 atanh cbrt ceil clamp convert_element_type copy
    cos cosh div eq erf erfc exp exp2 expm1 floor ge gt integer_pow is_finite le log log1p logistic
    lt max min mul ne neg nextafter not or pow rem round rsqrt select_n sign sin sinh sqrt square
    stop_gradient sub tan tanh xor add_any""".split()  # noqa: SIM905
)


Avals = list[ShapedArray]

_ADD = Operation(lax.add_p, {})
_MUL = jax.make_jaxpr(lax.mul)(1.0, 1.0).eqns[0]
# Maximum and minimum are absent: at a tie, a chain of them would share the derivative unevenly.
_REDUCTIONS = {
    "reduce_sum": _ADD,
    "reduce_and": Operation(lax.and_p, {}),
    "reduce_or": Operation(lax.or_p, {}),
}


def avals(atoms: Iterable[Var | Literal]) -> Avals:
    """The shapes and types of a jaxpr's values."""
    return [cast(ShapedArray, atom.aval) for atom in atoms]


def _is_scalarised(node: Node) -> bool:
    """Whether the node's scalars are at hand without slicing an array."""
    return node.kind in ("pack", "constant") or not node.shape


class Lowering:
    """Adds the equations of jaxprs to one graph."""

    def __init__(self, *, small: int = SMALL) -> None:
        self.graph = Graph()
        self._level, self._small = 1, small

    def _is_small(self, shape: Sequence[int]) -> bool:
        return 0 < math.prod(shape) <= self._small

    def input(self, shape: Sequence[int], dtype: DTypeLike, *, split: bool = True) -> Node:
        """A new argument: a pack of scalar inputs if it is small, else one input."""
        if not (split and self._is_small(shape)):
            return Node("input", (), tuple(shape), dtype, self._level)
        parts = [Node("input", (), (), dtype, self._level) for _ in range(math.prod(shape))]
        return self.graph.pack(parts, shape, dtype)

    def parts(self, node: Node, like: Node) -> list[Node]:
        """`node` cut up as the argument `like` is: into scalars, or not at all."""
        return list(self.graph.scalars(node).flat) if like.kind == "pack" else [node]

    def call(self, closed: ClosedJaxpr, args: Sequence[Node]) -> list[Node]:
        """The nodes for the results of a closed jaxpr."""
        jaxpr = closed.jaxpr
        env = dict(zip(jaxpr.invars, args, strict=True))
        for var, value in zip(jaxpr.constvars, closed.consts, strict=True):
            env[var] = self._known(value, var)

        def read(atom: Var | Literal) -> Node:
            return self._known(atom.val, atom) if isinstance(atom, Literal) else env[atom]

        for equation in jaxpr.eqns:
            results = self._equation(equation, [read(atom) for atom in equation.invars])
            env.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _known(self, value: ArrayLike, atom: Var | Literal) -> Node:
        (aval,) = avals([atom])
        if isinstance(value, jax.core.Tracer) or jnp.issubdtype(aval.dtype, jax.dtypes.extended):
            return self.graph.node("outer", (), aval.shape, aval.dtype, value, id(value))
        return self.graph.constant(value, aval.dtype)

    def _equation(self, equation: JaxprEqn, args: list[Node]) -> list[Node]:
        name, graph, outs = equation.primitive.name, self.graph, avals(equation.outvars)
        empty = name in ("dot_general", "reduce_sum") and not all(arg.size for arg in args)
        if outs and (empty or not any(math.prod(out.shape) for out in outs)):
            return [graph.constant(np.zeros(out.shape), out.dtype) for out in outs]
        if name == "jit":
            return self.call(equation.params["jaxpr"], args)
        if name == "iota":
            indices = np.indices(outs[0].shape)[equation.params["dimension"]]
            return [graph.constant(indices, outs[0].dtype)]
        if name in ELEMENTWISE:
            return [self._elementwise(equation, args, outs[0])]
        rule = {"dot_general": self._product, "scan": self._loop, "scatter-add": self._scatter_add}
        default = self._reduce if name in _REDUCTIONS else self._move
        if (results := rule.get(name, default)(equation, args, outs)) is not None:
            return results
        if not equation.primitive.multiple_results:
            return [graph.node("apply", args, outs[0].shape, outs[0].dtype, equation, object())]
        whole = graph.node("apply", args, (), None, equation, object())
        return [graph.node("result", [whole], o.shape, o.dtype, i, i) for i, o in enumerate(outs)]

    def _elementwise(
        self, equation: JaxprEqn | Operation, args: list[Node], out: ShapedArray
    ) -> Node:
        graph = self.graph
        top = max(arg.level for arg in args)
        if not self._is_small(out.shape) or not any(_is_scalarised(a) for a in _deepest(args, top)):
            return graph.elementwise(equation, args, out.shape, out.dtype)
        columns = [np.broadcast_to(graph.scalars(arg), out.shape).flat for arg in args]
        parts = [graph.elementwise(equation, p, (), out.dtype) for p in zip(*columns, strict=True)]
        return graph.pack(parts, out.shape, out.dtype)

    def _move(self, equation: JaxprEqn, args: list[Node], outs: Avals) -> list[Node] | None:
        moved = layout.data_arguments(equation.primitive.name, len(args))
        if moved is None or any(a.kind != "constant" for i, a in enumerate(args) if i not in moved):
            return None
        data = [args[i] for i in moved]
        constant = all(node.kind == "constant" for node in data)
        widest = max((out.size for out in outs), default=0)
        few = widest <= self._small and all(node.size <= 8 * self._small for node in data)
        if not (constant or few or (widest <= 4 * self._small and all(map(_is_scalarised, data)))):
            return None
        results = layout.origins(equation, args)
        if any((result < 0).any() for result in results):
            return None
        if constant:
            values = np.concatenate([node.data.ravel() for node in data])
            return [self.graph.constant(values[r], outs[0].dtype) for r in results]
        pool = np.concatenate([self.graph.scalars(node).ravel() for node in data])
        return [self.graph.pack(pool[r.ravel()], r.shape, outs[0].dtype) for r in results]

    def _scatter_add(self, equation: JaxprEqn, args: list[Node], outs: Avals) -> list[Node] | None:
        target, indices, updates = args
        is_fixed = indices.kind == "constant" and equation.params["unique_indices"]
        if not (is_fixed and self._is_small(target.shape)):
            return None
        labels = np.arange(1, updates.size + 1, dtype=np.int32).reshape(updates.shape)
        blank, numbers = np.zeros(target.shape, np.int32), equation.params["dimension_numbers"]
        with jax.core.eval_context():
            landed = lax.scatter(blank, indices.data, labels, numbers, mode=equation.params["mode"])
        zero = self.graph.constant(0, target.dtype)
        pool = np.array([zero, *self.graph.scalars(updates).flat], object)
        added = self.graph.pack(pool[np.asarray(landed).ravel()], target.shape, target.dtype)
        return [self._elementwise(_ADD, [target, added], outs[0])]

    def _combine(self, how: Operation, terms: Iterable[Node], dtype: DTypeLike) -> Node:
        return functools.reduce(lambda a, b: self.graph.elementwise(how, (a, b), (), dtype), terms)

    def _reduce(self, equation: JaxprEqn, args: list[Node], outs: Avals) -> list[Node] | None:
        (arg,), (out,) = args, outs
        if not (_is_scalarised(arg) and arg.size):
            return None
        axes = equation.params["axes"]
        scalars = np.moveaxis(self.graph.scalars(arg), axes, range(len(axes)))
        columns = scalars.reshape(-1, math.prod(out.shape)).T
        parts = [self._combine(_REDUCTIONS[equation.primitive.name], c, out.dtype) for c in columns]
        return [self.graph.pack(parts, out.shape, out.dtype)]

    def _product(self, equation: JaxprEqn, args: list[Node], outs: Avals) -> list[Node] | None:
        (out,), graph = outs, self.graph
        contracted, batch = equation.params["dimension_numbers"]
        top = max(arg.level for arg in args)
        if (
            batch[0]
            or not self._is_small(out.shape)
            or any(not 0 < a.size <= self._small**2 or a.dtype != out.dtype for a in args)
            or not any(a.kind == "pack" for a in _deepest(args, top))
        ):
            return None
        depth = math.prod(args[0].shape[axis] for axis in contracted[0])
        left, right = (
            np.moveaxis(graph.scalars(arg), axes, range(len(axes))).reshape(depth, -1).T
            for arg, axes in zip(args, contracted, strict=True)
        )
        sums = [
            [graph.elementwise(_MUL, pair, (), out.dtype) for pair in zip(a, b, strict=True)]
            for a in left
            for b in right
        ]
        if sum(not term.equals(0) for terms in sums for term in terms) > _MOST_PRODUCTS:
            return None
        parts = [self._combine(_ADD, terms, out.dtype) for terms in sums]
        return [graph.pack(parts, out.shape, out.dtype)]

    def _loop(self, equation: JaxprEqn, args: list[Node], outs: Avals) -> list[Node] | None:
        """A scan that only carries values, as the substeps of an integrator do."""
        body, length = equation.params["jaxpr"], equation.params["length"]
        inner = [atom.aval.shape for atom in (*body.jaxpr.invars, *body.jaxpr.outvars)]
        level = max((arg.level for arg in args), default=0)
        if not outs or not level or inner != [value.shape for value in (*args, *outs)]:
            return None
        fixed, start = args[: -len(outs)], args[-len(outs) :]
        if length <= _MOST_UNROLLED:
            for _ in range(length):
                start = self.call(body, [*fixed, *start])
            return start
        self._level += 1
        carried = [self.input(out.shape, out.dtype) for out in outs]
        updated = self.call(body, [*fixed, *carried])
        inside, self._level = self._level, self._level - 1

        def cut(nodes: Sequence[Node]) -> tuple[Node, ...]:
            pairs = zip(nodes, carried, strict=True)
            return tuple(part for node, like in pairs for part in self.parts(node, like))

        loop = CountedLoop(cut(carried), cut(updated), length)
        body_nodes = in_order(loop.updated, lambda node: node.level < inside)
        used = [*loop.updated, *(arg for node in body_nodes for arg in node.args)]
        captured = dict.fromkeys(node for node in used if node.level < inside)
        whole = Node("loop", (*cut(start), *captured), (), None, self._level, loop)
        results = iter(
            self.graph.node("result", [whole], part.shape, part.dtype, i, i)
            for i, part in enumerate(loop.carried)
        )
        return [
            self.graph.pack([next(results) for _ in c.args], c.shape, c.dtype)
            if c.kind == "pack"
            else next(results)
            for c in carried
        ]


def _deepest(args: Sequence[Node], level: int) -> list[Node]:
    """The operands that decide between scalars and a whole array: the widest that vary most."""
    deepest = [arg for arg in args if arg.level == level]
    return [arg for arg in deepest if arg.shape] or deepest


def product_labels(node: Node) -> tuple[list[str], list[str], list[str]]:
    """A letter for each axis of a matrix product's two factors and of its result, as in einsum."""
    (summed, partners), (shared, twins) = node.data.params["dimension_numbers"]
    left, right = node.args
    letters = iter("abdefghjklmnopqrstw")
    first = [next(letters) for _ in left.shape]
    paired = dict(zip((*partners, *twins), (*summed, *shared), strict=True))
    second = [first[paired[i]] if i in paired else next(letters) for i in range(len(right.shape))]
    alone = [label for label in first + second if (label in first) != (label in second)]
    return first, second, [first[axis] for axis in shared] + alone


def reaches(closed: ClosedJaxpr) -> np.ndarray:
    """For a closed jaxpr, entry (i, j) tells whether argument j can affect result i."""
    lowering = Lowering()
    args = [lowering.input(aval.shape, aval.dtype) for aval in avals(closed.jaxpr.invars)]
    needs = [set(in_order([result])) for result in lowering.call(closed, args)]
    table = [[not need.isdisjoint(lowering.parts(a, a)) for a in args] for need in needs]
    return np.array(table, bool).reshape(len(needs), len(args))
