"""Lower a jaxpr to the graph, or raise `Unsupported` with the name of what it cannot hold.

Nothing here will be differentiated, so custom derivative rules are dropped. A derivative is lowered
from the jaxpr that JAX has made of it, in which those rules are already applied.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import cast

import jax
import jax.core
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var
from jaxtyping import PyTree
from numpy.typing import ArrayLike

from .. import control
from ..builder import Graph, counting, is_constant, value_of
from ..graph import Node, Shape, Unsupported
from ..operations import DTYPES
from . import elementwise, indexing, keys, layout, linalg, ordering
from .convolution import convolution

Nodes = list[Node]

_CALLS = {"jit": "jaxpr", "remat2": "jaxpr", "custom_vmap_call": "call"}
_CALLS |= dict.fromkeys(
    ("custom_jvp_call", "custom_vjp_call", "closed_call", "eval_jaxpr"), "call_jaxpr"
)
_COPIES = frozenset(
    "copy stop_gradient optimization_barrier name device_put sharding_constraint pvary".split()  # noqa: SIM905
)
_UNDEFINED = frozenset({"empty", "empty2"})
_REDUCTIONS = {f"reduce_{name}": name for name in ("max", "min", "and", "or", "xor")}
_REDUCTIONS |= {"reduce_sum": "add", "reduce_prod": "mul"}
_SCATTERS = {f"scatter-{name}": name for name in ("add", "sub", "mul", "max", "min")}
_SCATTERS |= {"scatter": None}
_KEY_MOVES = frozenset({"select_n", "gather", "scatter", "dynamic_slice", "dynamic_update_slice"})
_RULES: dict[str, Callable[..., Nodes]] = {**linalg.RULES, **ordering.RULES}


def avals(atoms: Iterable[Var | Literal]) -> list[ShapedArray]:
    """The shapes and types of a jaxpr's values."""
    return [cast(ShapedArray, atom.aval) for atom in atoms]


def layout_of(aval: ShapedArray) -> tuple[Shape, np.dtype]:
    """The shape and type of the node that holds such a value."""
    if not isinstance(aval, ShapedArray):
        raise Unsupported(f"values of type {aval}")
    if keys.is_key(aval):
        return (*aval.shape, 2), keys.WORD
    if aval.dtype not in DTYPES:
        raise Unsupported(f"values of type {aval.dtype}")
    return aval.shape, aval.dtype


class Lowering:
    """Adds the equations of jaxprs to a graph."""

    unrolled = 2
    """A scan of up to this many passes is written out."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def call(self, function: ClosedJaxpr | Jaxpr, args: Sequence[Node]) -> Nodes:
        """The nodes for the results of a jaxpr."""
        jaxpr = cast(Jaxpr, getattr(function, "jaxpr", function))
        values = dict(zip(jaxpr.invars, args, strict=True))
        for var, value in zip(jaxpr.constvars, getattr(function, "consts", ()), strict=True):
            values[var] = self.known(value, var)

        def read(atom: Var | Literal) -> Node:
            return self.known(atom.val, atom) if isinstance(atom, Literal) else values[atom]

        for equation in live_equations(jaxpr):
            results = self.equation(equation, [read(atom) for atom in equation.invars])
            values.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def traced(
        self,
        function: Callable[..., PyTree],
        args: Sequence[Node],
        likes: Sequence[ShapedArray | jax.ShapeDtypeStruct] = (),
    ) -> Nodes:
        """The nodes for the results of a JAX function, which sees its arguments as `likes`."""
        likes = likes or [jax.ShapeDtypeStruct(arg.shape, arg.dtype) for arg in args]
        wide = jax.config.read("jax_enable_x64") or any(arg.dtype.itemsize == 8 for arg in args)
        with jax.enable_x64(wide):
            return self.call(jax.make_jaxpr(function)(*likes), args)

    def known(self, value: ArrayLike, atom: Var | Literal) -> Node:
        if isinstance(value, jax.core.Tracer):
            raise Unsupported("a traced value that an inner function closed over")
        (aval,) = avals([atom])
        dtype = layout_of(aval)[1]
        if keys.is_key(aval):
            with jax.core.eval_context():
                value = jax.random.key_data(cast(jax.Array, value))
        return self.graph.constant(value, dtype)

    def equation(self, equation: JaxprEqn, args: Nodes) -> Nodes:
        try:
            return self._by_rule(equation, args)
        except TypeError as error:  # A later JAX may give a primitive another parameter.
            _, found, parameter = str(error).partition("unexpected keyword argument ")
            if not found:
                raise
            name = equation.primitive.name
            raise Unsupported(f"the operation `{name}` with the parameter {parameter}") from error

    def _by_rule(self, equation: JaxprEqn, args: Nodes) -> Nodes:
        name, params, graph = equation.primitive.name, equation.params, self.graph
        if name in _CALLS:
            if "error_if" in params.get("name", ""):
                raise Unsupported("`eqx.error_if`")
            return self.call(params[_CALLS[name]], args)
        if equation.effects and name not in _CONTROL:
            raise Unsupported(f"the operation `{name}`, which has an effect")
        outs = [layout_of(aval) for aval in avals(equation.outvars)]
        if name in _UNDEFINED or not (equation.effects or any(math.prod(s) for s, _ in outs)):
            return [graph.zeros(*out) for out in outs]
        if name in _COPIES:
            return args
        if name in _CONTROL:
            return getattr(self, _CONTROL[name])(equation, args)
        if name in keys.RULES:
            return keys.RULES[name](graph, *args, **params)
        if any(map(keys.is_key, avals([*equation.invars, *equation.outvars]))):
            return self._on_keys(equation, args)
        if name in _RULES:
            return _RULES[name](graph, *args, **params)
        return self._on_numbers(equation, args, *outs[0])

    def _on_numbers(self, equation: JaxprEqn, args: Nodes, shape: Shape, dtype: np.dtype) -> Nodes:
        name, graph = equation.primitive.name, self.graph
        if name in elementwise.RULES:
            return [
                graph.broadcast(elementwise.RULES[name](graph, *args, **equation.params), shape)
            ]
        if name in layout.MOVES:
            return layout.moved(graph, equation, args)
        found = self._on_arrays(equation, args, shape, dtype)
        return self.unknown(equation, args) if found is None else [found]

    def _on_keys(self, equation: JaxprEqn, args: Nodes) -> Nodes:
        """What moves keys moves each of their two words alike."""
        name, graph = equation.primitive.name, self.graph
        if name not in layout.MOVES and name not in _KEY_MOVES:
            raise Unsupported(f"the operation `{name}` on random keys")
        pairs = zip(args, avals(equation.invars), strict=True)
        words = [keys.words(graph, arg) if keys.is_key(aval) else [arg, arg] for arg, aval in pairs]
        if equation.params.get("fill_value") is not None:
            fill = np.iinfo(keys.WORD).max
            equation = equation.replace(params=equation.params | {"fill_value": fill})
        shape = avals(equation.outvars)[0].shape
        moved = (
            self._on_numbers(equation, list(a), shape, keys.WORD) for a in zip(*words, strict=True)
        )
        return [graph.stacked(pair, -1) for pair in zip(*moved, strict=True)]

    def _on_arrays(
        self, equation: JaxprEqn, args: Nodes, shape: Shape, dtype: np.dtype
    ) -> Node | None:
        name, params, graph = equation.primitive.name, equation.params, self.graph
        if name in _REDUCTIONS:
            (array,), axes = args, params["axes"]
            order = [*(i for i in range(len(array.shape)) if i not in axes), *axes]
            rows = graph.transpose(array, order, (*shape, array.size // math.prod(shape)))
            return graph.reduce(elementwise.for_type(_REDUCTIONS[name], dtype), rows)
        if name in _SCATTERS:
            op = _SCATTERS[name]
            return indexing.scatter(op and elementwise.for_type(op, dtype), graph, *args, **params)
        match name:
            case "iota":
                return graph.constant(np.indices(shape)[params["dimension"]], dtype)
            case "dot_general":
                left, right = (graph.convert(arg, dtype) for arg in args)
                return graph.reshape(
                    self._product(left, right, *params["dimension_numbers"]), shape
                )
            case "conv_general_dilated":
                return convolution(graph, *(graph.convert(arg, dtype) for arg in args), **params)
            case "gather":
                return indexing.gather(graph, *args, shape=shape, **params)
            case "dynamic_slice":
                return indexing.dynamic_slice(graph, *args, **params)
            case "dynamic_update_slice":
                return indexing.dynamic_update_slice(graph, *args)
        return None

    def unknown(self, equation: JaxprEqn, args: Nodes) -> Nodes:
        """A primitive with no rule. JAX computes it, if its operands are constants."""
        primitive = equation.primitive
        if not (args and all(map(is_constant, args))) or "callback" in primitive.name:
            raise Unsupported(f"the operation `{primitive.name}`")
        return self.computed(equation, [value_of(arg) for arg in args])

    def computed(self, equation: JaxprEqn, values: Sequence[np.ndarray]) -> Nodes:
        primitive, outs = equation.primitive, avals(equation.outvars)
        wide = any(a.dtype in _WIDE for a in (*values, *outs))
        with jax.core.eval_context(), jax.enable_x64(wide):
            results = primitive.bind(*values, **primitive.get_bind_params(equation.params))
        results = results if primitive.multiple_results else [results]
        return [self.known(*pair) for pair in zip(results, equation.outvars, strict=True)]

    def _product(self, a: Node, b: Node, summed: Sequence[Shape], batch: Sequence[Shape]) -> Node:
        def arranged(node: Node, side: int) -> Node:
            free = [i for i in range(len(node.shape)) if i not in (*summed[side], *batch[side])]
            groups = (
                (batch[side], summed[side], free) if side else (batch[side], free, summed[side])
            )
            shape = tuple(math.prod(node.shape[i] for i in group) for group in groups)
            return self.graph.transpose(node, [i for group in groups for i in group], shape)

        a, b = arranged(a, 0), arranged(b, 1)
        if a.dtype.kind != "b":
            return self.graph.product(a, b)
        counts = self.graph.product(*(self.graph.convert(m, np.int32) for m in (a, b)))
        return self.graph.convert(counts, bool)

    def scan(self, equation: JaxprEqn, args: Nodes) -> Nodes:
        graph, outs = self.graph, avals(equation.outvars)
        body, length, reverse = (equation.params[key] for key in ("jaxpr", "length", "reverse"))
        # What is scanned over, and what is stacked, has one axis more outside the body.
        whole = sum(
            a.ndim == b.ndim for a, b in zip(avals(equation.invars), body.in_avals, strict=True)
        )
        count = sum(a.ndim == b.ndim for a, b in zip(outs, body.out_avals, strict=True))
        fixed, carried, scanned = args[: whole - count], args[whole - count : whole], args[whole:]

        def step(index: Node, carried: Nodes) -> tuple[Nodes, Nodes]:
            results = self.call(body, [*fixed, *carried, *(graph.row(a, index) for a in scanned)])
            return results[:count], results[count:]

        if length > self.unrolled:
            last, stacked = control.scan(graph, step, carried, length, reverse=reverse)
            return last + stacked
        rows: dict[int, Nodes] = {}
        for k in range(length)[:: -1 if reverse else 1]:
            carried, rows[k] = step(graph.constant(k, np.int32), carried)
        return carried + [
            graph.rearranged([rows[k][i] for k in range(length)], counting(shape))
            if math.prod(shape)
            else graph.zeros(shape, dtype)
            for i, (shape, dtype) in enumerate(map(layout_of, outs[count:]))
        ]

    def while_loop(self, equation: JaxprEqn, args: Nodes) -> Nodes:
        params = equation.params
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

        def tests(carried: Nodes) -> Node:
            return self.call(params["cond_jaxpr"], [*args[:first], *carried])[0]

        def goes_on(carried: Nodes) -> Node:
            flags = tests(carried)
            return self.graph.reduce("or", self.graph.reshape(flags, (flags.size,)))

        def step(carried: Nodes) -> Nodes:
            after = self.call(params["body_jaxpr"], [*args[first:second], *carried])
            if not params["cond_jaxpr"].out_avals[0].shape:
                return after
            # Under `vmap`, the test has a flag for each of the leading entries of the values.
            flags = tests(carried)
            spread = (flags.shape + (1,) * (len(a.shape) - len(flags.shape)) for a in after)
            masks = (self.graph.reshape(flags, shape) for shape in spread)
            return [
                self.graph.apply("select", *row) for row in zip(masks, after, carried, strict=True)
            ]

        return control.while_loop(self.graph, goes_on, step, args[second:])

    def conditional(self, equation: JaxprEqn, args: Nodes) -> Nodes:
        (which, *operands), branches = args, equation.params["branches"]
        if platforms := equation.params.get("branches_platforms"):
            ours = next(i for i, names in enumerate(platforms) if names is None or "cpu" in names)
            return self.call(branches[ours], operands)
        index = indexing.clamped(self.graph, which, len(branches) - 1)[0]
        return self.choice(index, [functools.partial(self.call, b) for b in branches], operands)

    def choice(
        self, index: Node, cases: Sequence[Callable[[Nodes], Nodes]], operands: Nodes
    ) -> Nodes:
        return control.branch(self.graph, index, cases, operands)

    def _linear_solve(self, equation: JaxprEqn, args: Nodes) -> Nodes:
        lengths = equation.params["const_lengths"]
        start = lengths.matvec + lengths.vecmat
        own = args[start : start + lengths.solve]
        return self.call(equation.params["jaxprs"].solve, own + args[sum(lengths) :])

    def _expanded(self, equation: JaxprEqn, args: Nodes) -> Nodes:
        """A primitive that says itself what it stands for, as `searchsorted` does in JAX 0.12."""
        expand = functools.partial(equation.primitive.to_lojax, **equation.params)
        return self.traced(expand, args, avals(equation.invars))

    def _platform(self, equation: JaxprEqn, args: Nodes) -> Nodes:
        return [self.graph.constant(0, np.int32)]  # Only `conditional` reads it, and knows better.

    def _kernel(self, equation: JaxprEqn, args: Nodes) -> Nodes:
        return self.call(equation.params["kernel"].jaxpr, args)


_CONTROL = {
    "scan": "scan",
    "while": "while_loop",
    "cond": "conditional",
    "custom_linear_solve": "_linear_solve",
    "call_hi_primitive": "_expanded",
    "platform_index": "_platform",
    "dcontrol_kernel": "_kernel",
}


_WIDE = tuple(map(np.dtype, ("float64", "int64", "uint64", "complex128")))

_OTHERS = ("iota", "dot_general", "conv_general_dilated", "gather")
_OTHERS += ("dynamic_slice", "dynamic_update_slice")
_KNOWN = frozenset().union(
    *(_CALLS, _COPIES, _UNDEFINED, _REDUCTIONS, _SCATTERS, _RULES, _CONTROL, _OTHERS),
    *(keys.RULES, elementwise.RULES, layout.MOVES),
)


def has_rule(equation: JaxprEqn) -> bool:
    """Whether the primitive and the types are known. The rule itself may still refuse."""
    return equation.primitive.name in _KNOWN and all(
        keys.is_key(aval) or getattr(aval, "dtype", None) in DTYPES
        for aval in avals((*equation.invars, *equation.outvars))
    )


def live_equations(jaxpr: Jaxpr) -> list[JaxprEqn]:
    """Those that a result needs, or that have an effect."""
    needed, live = {atom for atom in jaxpr.outvars if not isinstance(atom, Literal)}, []
    for equation in reversed(jaxpr.eqns):
        if equation.effects or not needed.isdisjoint(equation.outvars):
            needed.update(atom for atom in equation.invars if not isinstance(atom, Literal))
            live.append(equation)
    return live[::-1]
