"""A policy's `init` and `step` as the bodies of C functions."""

import inspect
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..compiler.c import Writer, c_type
from ..compiler.graph import Node, in_order
from ..compiler.lower import Lowering
from ..eager import cast
from ..model.signals import clip
from ..model.user_policy import as_given
from .interface import Interface


class Field(NamedTuple):
    """One array of the policy's state."""

    name: str
    kind: str
    size: int


class Program(NamedTuple):
    """`steps` has a body for each of: no extras; `applied`; `reference`; both."""

    fields: list[Field]
    constants: list[str]
    init: list[str]
    steps: list[list[str]]


def first_state(face: Interface, y: Any) -> Any:
    state = cast(face.policy, np.float32).init(y)
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.asarray(leaf).dtype), state)


def limited_step(face: Interface, state: Any, y: Any, reference: Any, applied: Any) -> Any:
    own = getattr(as_given(face.policy), "step", None)
    if own is None or "reference" not in inspect.signature(own).parameters:
        reference = None
    after, u = cast(face.policy, np.float32).step(state, y, reference, applied)
    after = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), after, state)
    return after, clip(jnp.asarray(u, np.float32).reshape(len(face.inputs)), face.low, face.high)


def program(face: Interface) -> Program:
    lowering, single = Lowering(values_only=True), np.dtype(np.float32)
    y, u = (jax.ShapeDtypeStruct((len(names),), single) for names in (face.outputs, face.inputs))
    starting, state = jax.make_jaxpr(lambda y: first_state(face, y), return_shape=True)(y)
    names: dict[Node, str] = {}

    def argument(name: str, like: Any) -> Node:
        node = lowering.input(like.shape, like.dtype)
        whole = node.kind == "input" and node.shape
        names.update(
            {p: name if whole else f"{name}[{i}]" for i, p in enumerate(lowering.parts(node, node))}
        )
        return node

    leaves = jax.tree.leaves(state)
    held = [argument(f"now->s{i}", leaf) for i, leaf in enumerate(leaves)]
    measured, reference, applied = (
        argument("y", y),
        argument("reference", y),
        argument("applied", u),
    )
    variants = []
    for extras in itertools.product((None, reference), (None, applied)):
        examples = [like if extra else None for extra, like in zip(extras, (y, u), strict=True)]
        closed = jax.make_jaxpr(lambda *args: limited_step(face, *args))(state, y, *examples)
        variants.append(lowering.call(closed, [*held, measured, *filter(None, extras)]))

    # State that never reaches the input, such as a static encoder's z, is left out.
    live: list[int] = []
    while True:
        needed = set(in_order(results[i] for results in variants for i in (*live, -1)))
        parts = (lowering.parts(node, node) for node in held)
        found = [i for i, own in enumerate(parts) if held[i].size and not needed.isdisjoint(own)]
        if found == live:
            break
        live = found

    writer = Writer()

    def body(results: list[Node], *more: tuple[str, Node]) -> list[str]:
        return writer.body(names, [*((f"next->s{i}", results[i]) for i in live), *more])

    init = body(lowering.call(starting, [measured]))
    steps = [body(results, ("u", results[-1])) for results in variants]
    fields = [Field(f"s{i}", c_type(leaves[i].dtype), math.prod(leaves[i].shape)) for i in live]
    return Program(fields, writer.constants("\n".join(itertools.chain(init, *steps))), init, steps)
