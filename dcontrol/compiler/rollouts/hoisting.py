"""Take out of a step the heavy work that all episodes share, such as solving for a policy's gain.

JAX then does that work once, and differentiates it once. It may use anything that JAX has.
"""

from collections.abc import Sequence

import jax
import jax.core
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from ..builder import SMALL
from ..lowering import elementwise, layout
from ..lowering.lower import live_equations

Atom = Var | Literal

_LIGHT = frozenset({*elementwise.RULES, *layout.MOVES, "reduce_sum", "stop_gradient", "copy"})


def _is_heavy(equation: JaxprEqn) -> bool:
    name = equation.primitive.name
    large = any(getattr(var.aval, "size", 0) > SMALL for var in equation.outvars)
    return name not in _LIGHT or (large and name != "broadcast_in_dim")


class _Inlined:
    """The equations of a jaxpr and of the `jit` calls in it, in one list."""

    def __init__(self) -> None:
        self.equations: list[JaxprEqn] = []
        self.constants: dict[Var, Array] = {}

    def call(self, closed: ClosedJaxpr, args: Sequence[Atom]) -> list[Atom]:
        jaxpr = closed.jaxpr
        names = dict(zip(jaxpr.invars, args, strict=True))
        for var, value in zip(jaxpr.constvars, closed.consts, strict=True):
            names[var] = new = Var(var.aval)
            self.constants[new] = value

        def read(atoms: Sequence[Atom]) -> list[Atom]:
            return [atom if isinstance(atom, Literal) else names[atom] for atom in atoms]

        for equation in live_equations(jaxpr):
            if equation.primitive.name == "jit":
                results = self.call(equation.params["jaxpr"], read(equation.invars))
            else:
                results = [Var(var.aval) for var in equation.outvars]
                self.equations.append(
                    equation.replace(invars=read(equation.invars), outvars=results)
                )
            names.update(zip(equation.outvars, results, strict=True))
        return read(jaxpr.outvars)


def _closed(
    like: Jaxpr,
    inputs: Sequence[Var],
    outputs: Sequence[Atom],
    equations: Sequence[JaxprEqn],
    known: dict[Var, Array],
) -> ClosedJaxpr:
    """`known` holds the values of the constants that the equations may use."""
    used = _reads(equations, outputs)
    constants = [var for var in known if var in used]
    info = like.debug_info.with_unknown_names()
    jaxpr = Jaxpr(constants, list(inputs), list(outputs), list(equations), like.effects, info)
    return ClosedJaxpr(jaxpr, [known[var] for var in constants])


def _reads(equations: Sequence[JaxprEqn], outputs: Sequence[Atom] = ()) -> set[Var]:
    atoms = (*outputs, *(atom for equation in equations for atom in equation.invars))
    return {atom for atom in atoms if not isinstance(atom, Literal)}


def _needed(equations: Sequence[JaxprEqn], wanted: set[Var]) -> list[JaxprEqn]:
    wanted, kept = set(wanted), []
    for equation in reversed(equations):
        if not wanted.isdisjoint(equation.outvars):
            wanted |= _reads([equation])
            kept.append(equation)
    return kept[::-1]


def hoisted(closed: ClosedJaxpr) -> tuple[ClosedJaxpr, list[Array]]:
    """A jaxpr that holds no tracer, and the shared values that are its first arguments.

    Those are the tracers that `closed` captured, and the results of the heavy work on them.
    """
    inlined, inputs = _Inlined(), [Var(var.aval) for var in closed.jaxpr.invars]
    outputs = inlined.call(closed, inputs)
    traced = {var: a for var, a in inlined.constants.items() if isinstance(a, jax.core.Tracer)}
    known = {var: a for var, a in inlined.constants.items() if var not in traced}
    varying, shared, heavy = set(inputs), set(traced), set[Var]()
    for equation in inlined.equations:
        reads = _reads([equation])
        if not varying.isdisjoint(reads):
            varying.update(equation.outvars)
        elif not shared.isdisjoint(reads):
            shared.update(equation.outvars)
            heavy.update(equation.outvars if _is_heavy(equation) else ())
    rest = [e for e in inlined.equations if heavy.isdisjoint(e.outvars)]
    rest = _needed(rest, _reads((), outputs))
    used = _reads(rest, outputs)
    made = [var for e in inlined.equations for var in e.outvars if var in heavy and var in used]
    early = _closed(closed.jaxpr, list(traced), made, _needed(inlined.equations, set(made)), known)
    values = jax.core.eval_jaxpr(early.jaxpr, early.consts, *traced.values())
    given = {var: a for var, a in traced.items() if var in used} | dict(
        zip(made, values, strict=True)
    )
    return _closed(closed.jaxpr, [*given, *inputs], outputs, rest, known), list(given.values())
