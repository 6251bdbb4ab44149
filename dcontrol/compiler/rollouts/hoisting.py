"""Take out of a step the heavy work that all episodes share, such as solving for a policy's gain.

JAX then does that work once, and differentiates it once. It may use anything that JAX has.
"""

import jax
import jax.core
from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from ..builder import SMALL
from ..jaxprs import Inlined, assembled, needed, reads
from ..lowering import elementwise, layout

_LIGHT = frozenset({*elementwise.RULES, *layout.MOVES, "reduce_sum", "stop_gradient", "copy"})


def _is_heavy(equation: JaxprEqn) -> bool:
    name = equation.primitive.name
    large = any(getattr(var.aval, "size", 0) > SMALL for var in equation.outvars)
    return name not in _LIGHT or (large and name != "broadcast_in_dim")


def hoisted(closed: ClosedJaxpr) -> tuple[ClosedJaxpr, list[Array]]:
    """A jaxpr that holds no tracer, and the shared values that are its first arguments.

    Those are the tracers that `closed` captured, and the results of the heavy work on them.
    """
    inlined, inputs = Inlined(), [Var(var.aval) for var in closed.jaxpr.invars]
    outputs = inlined.call(closed, inputs)
    traced = {var: a for var, a in inlined.constants.items() if isinstance(a, jax.core.Tracer)}
    known = {var: a for var, a in inlined.constants.items() if var not in traced}
    varying, shared, heavy = set(inputs), set(traced), set[Var]()
    for equation in inlined.equations:
        sources = reads([equation])
        if not varying.isdisjoint(sources):
            varying.update(equation.outvars)
        elif not shared.isdisjoint(sources):
            shared.update(equation.outvars)
            heavy.update(equation.outvars if _is_heavy(equation) else ())
    rest = [e for e in inlined.equations if heavy.isdisjoint(e.outvars)]
    rest = needed(rest, reads((), outputs))
    used = reads(rest, outputs)
    made = [var for e in inlined.equations for var in e.outvars if var in heavy and var in used]
    early = assembled(closed.jaxpr, list(traced), made, needed(inlined.equations, set(made)), known)
    values = jax.core.eval_jaxpr(early.jaxpr, early.consts, *traced.values())
    given = {var: a for var, a in traced.items() if var in used} | dict(
        zip(made, values, strict=True)
    )
    return assembled(closed.jaxpr, [*given, *inputs], outputs, rest, known), list(given.values())
