"""A policy's `init` and `step` as the bodies of C functions."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jaxtyping import PyTree

from ..compiler.backends.c.compensation import compensated
from ..compiler.backends.c.constants import refined
from ..compiler.backends.c.expressions import PAIR, c_type, library
from ..compiler.backends.c.fixed import FixedValues
from ..compiler.backends.c.straight_line import StraightLine
from ..compiler.backends.c.writer import Output, Writer
from ..compiler.graph import Node, in_order
from ..errors import InputError
from ..model.faults import control_law
from ..model.policy_snapshot import source_of
from ..model.signals import clip
from ..model.user_policy import keywords_of
from ..runtime.arrays import Array, cast
from .interface import Exported


class Field(NamedTuple):
    """One array of the policy's state."""

    name: str
    kind: str
    size: int


class CFunctions(NamedTuple):
    """`steps` has a body for each of: no extras; `applied`; `reference`; both."""

    fields: list[Field]
    definitions: list[str]
    init: list[str]
    steps: list[list[str]]


class Memory(NamedTuple):
    state: PyTree
    sent: Array


def first_memory(exported: Exported, y: Array) -> Memory:
    """The memory before the first step, in the precision of `y`."""

    def strong(leaf: Array) -> Array:
        dtype = jnp.asarray(leaf).dtype
        return jnp.asarray(leaf, y.dtype if dtype == np.float32 else dtype)

    state = cast(exported.policy, y.dtype).init(y)
    return Memory(jax.tree.map(strong, state), jnp.asarray(exported.u.astype(y.dtype)))


def limited_step(
    exported: Exported, memory: Memory, y: Array, reference: Array | None, applied: Array | None
) -> tuple[Memory, Array]:
    if "reference" not in keywords_of(source_of(exported.policy)):
        reference = None
    if applied is not None:
        # This gives an input that was applied as sent its low word back. Anti-windup would
        # otherwise take the rounding for an override, and undo each small step of an integral.
        applied = jnp.where(applied == memory.sent, memory.sent, applied)
    after, u = control_law(cast(exported.policy, y.dtype))(memory.state, y, reference, applied)
    after = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), after, memory.state)
    u = clip(jnp.asarray(u, y.dtype).reshape(len(exported.inputs)), exported.low, exported.high)
    return Memory(after, u), u


def finest_precision(exported: Exported) -> type:
    """float64, unless the policy insists on a state in float32."""
    y = jax.ShapeDtypeStruct((len(exported.outputs),), np.float64)
    try:
        with jax.enable_x64(True):
            jax.eval_shape(
                lambda y: limited_step(exported, first_memory(exported, y), y, None, None), y
            )
    except (TypeError, InputError):
        return np.float32
    return np.float64


class _Lowered(NamedTuple):
    """`results` has the next memory from `init`, then that and u from each kind of step."""

    names: dict[Node, str]
    held: list[Node]
    results: list[list[Node]]


def _parts(argument: Node) -> Sequence[Node]:
    return argument.args or [argument]


def _lowered(exported: Exported, dtype: type, lowering: StraightLine) -> _Lowered:
    y, u = (
        jax.ShapeDtypeStruct((len(names),), dtype) for names in (exported.outputs, exported.inputs)
    )
    starting, memory = jax.make_jaxpr(lambda y: first_memory(exported, y), return_shape=True)(y)
    names: dict[Node, str] = {}

    def argument(name: str, like: jax.ShapeDtypeStruct) -> Node:
        node = lowering.argument(ShapedArray(like.shape, like.dtype))
        names.update({p: name if p.shape else f"{name}[{i}]" for i, p in enumerate(_parts(node))})
        return node

    held = [argument(f"now->s{i}", leaf) for i, leaf in enumerate(jax.tree.leaves(memory))]
    measured, reference, applied = map(argument, ("y", "reference", "applied"), (y, y, u))
    results = [lowering.call(starting, [measured])]
    for extras in itertools.product((None, reference), (None, applied)):
        examples = [like if extra else None for extra, like in zip(extras, (y, u), strict=True)]
        closed = jax.make_jaxpr(lambda *args: limited_step(exported, *args))(memory, y, *examples)
        results.append(lowering.call(closed, [*held, measured, *filter(None, extras)]))
    return _Lowered(names, held, results)


def _live(held: Sequence[Node], steps: Sequence[Sequence[Node]]) -> list[int]:
    """The state that reaches the input. A static encoder's z, for one, does not."""
    live: list[int] = []
    while True:
        needed = set(in_order(results[i] for results in steps for i in (*live, -1)))
        found = [i for i, n in enumerate(held) if n.size and not needed.isdisjoint(_parts(n))]
        if found == live:
            return live
        live = found


def program(exported: Exported) -> CFunctions:
    finest, fixed = finest_precision(exported), FixedValues()
    with jax.enable_x64(finest is np.float64):
        twins = _lowered(exported, finest, StraightLine(fixed)).results
    with jax.enable_x64(False):
        lowering = StraightLine(fixed)
        names, held, results = _lowered(exported, np.float32, lowering)
        live = _live(held, results[1:])
        # Each body's results: the live state, and for a step the input.
        picks = [live, *[[*live, -1]] * (len(results) - 1)]
        single, double = (
            [nodes[i] for nodes, pick in zip(graph, picks, strict=True) for i in pick]
            for graph in (results, twins)
        )
        lowering.check(single)
        nodes = iter(refined(single, double, fixed))
        bodies = [{i: next(nodes) for i in pick} for pick in picks]

        paired = compensated(
            {p: [body[i] for body in bodies] for i in live for p in _parts(held[i])}
        )
        in_pairs = {i for i in live if not paired.isdisjoint(_parts(held[i]))}
        writer = Writer(paired.union(*(_parts(held[i]) for i in in_pairs)))
        init, *steps = (
            writer.body(
                names,
                [
                    Output("u" if i < 0 else f"next->s{i}", n, i in in_pairs)
                    for i, n in body.items()
                ],
            )
            for body in bodies
        )
    fields = [
        Field(f"s{i}", PAIR if i in in_pairs else c_type(held[i].dtype), held[i].size) for i in live
    ]
    code = "\n".join(itertools.chain(init, *steps))
    return CFunctions(fields, [*library(code), *writer.constants(code)], init, steps)
