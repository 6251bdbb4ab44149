"""Take jaxprs apart and put them together."""

from collections.abc import Sequence

import jax
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Primitive, Var, jaxprs_in_params

from .kernel import kernel_p
from .lowering.lower import live_equations

Atom = Var | Literal


class Inlined:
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


def assembled(
    like: Jaxpr,
    inputs: Sequence[Var],
    outputs: Sequence[Atom],
    equations: Sequence[JaxprEqn],
    known: dict[Var, Array],
) -> ClosedJaxpr:
    """`known` holds the values of the constants that the equations may use."""
    used = reads(equations, outputs)
    constants = [var for var in known if var in used]
    info = like.debug_info.with_unknown_names()
    jaxpr = Jaxpr(constants, list(inputs), list(outputs), list(equations), like.effects, info)
    return ClosedJaxpr(jaxpr, [known[var] for var in constants])


def reads(equations: Sequence[JaxprEqn], outputs: Sequence[Atom] = ()) -> set[Var]:
    atoms = (*outputs, *(atom for equation in equations for atom in equation.invars))
    return {atom for atom in atoms if not isinstance(atom, Literal)}


def needed(equations: Sequence[JaxprEqn], wanted: set[Var]) -> list[JaxprEqn]:
    wanted, kept = set(wanted), []
    for equation in reversed(equations):
        if not wanted.isdisjoint(equation.outvars):
            wanted |= reads([equation])
            kept.append(equation)
    return kept[::-1]


def obstacle(jaxpr: Jaxpr) -> str | None:
    """What must run under plain `vmap`, just as it was written.

    Equinox's operations, in diffrax, optimistix and lineax too, act on what is batched and what
    is not. A callback or a print must not be moved or dropped.
    """
    if (device := jax.default_backend()) != "cpu":
        return f"a {device.upper()}"
    for equation in jaxpr.eqns:
        if _is_foreign(equation.primitive):
            return f"the operation `{equation.primitive.name}`"
        for inner in jaxprs_in_params(equation.params):
            if found := obstacle(inner):
                return found
    return "an operation with an effect" if jaxpr.effects else None


def _is_foreign(primitive: Primitive) -> bool:
    """JAX does not record who made a primitive, but its rules were written in some package."""
    rules = (primitive.impl, primitive.abstract_eval)
    packages = {getattr(rule, "__module__", "jax").partition(".")[0] for rule in rules}
    ours = primitive is kernel_p or packages <= {"jax", "functools"}
    return "callback" in primitive.name or not ours
