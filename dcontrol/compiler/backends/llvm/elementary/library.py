"""Calls of the C library: for rare arguments, and for the functions that have no vector form."""

import weakref
from collections.abc import Callable, Sequence

from ..code import Code, Index, Value, Values, long, type_of
from .term import Term

Formula = Callable[..., Sequence[Term]]

# A call that may overwrite vector registers makes the code around it keep its values in memory.
# Only x86 has this attribute. The convention `preserve_allcc` is no substitute: it saves half of a
# 512-bit register, and LLVM 22 aborts on it for AArch64.
_SAVES_ALL = ""

_BRANCHES = weakref.WeakKeyDictionary[Code, dict[tuple[Value, ...], list[Value]]]()


def shared(name: str, formula: Formula, *args: Term) -> list[Term]:
    """`formula(*args)`, as a call of a function that the module holds once for these types."""
    code = args[0].code
    values = code.alike(*(arg.value for arg in args))
    dtype, lanes = values[0].dtype, values[0].lanes
    name = f"@{name}.{dtype.name}.{lanes}"
    if name not in code.declarations:
        code.declarations |= _definitions(name, formula, values)
    kind = code.declarations[name].split(f" {name}(")[0].removeprefix("define internal ")
    call = code.pure(f"call {kind} {name}({', '.join(map(str, values))}) {_SAVES_ALL}")
    parts = (f"extractvalue {kind} {call}, {i}" for i in range(kind.count(",") + 1))
    return [Term(code, code.value(part, dtype, lanes)) for part in parts]


def _definitions(name: str, formula: Formula, likes: Values) -> dict[str, str]:
    code = Code()
    parameters = [Value(f"%x{i}", like.dtype, like.lanes) for i, like in enumerate(likes)]
    results = [term.value for term in formula(*(Term(code, value) for value in parameters))]
    kind, whole = f"{{{', '.join(result.type for result in results)}}}", "poison"
    for i, result in enumerate(results):
        whole = code.pure(f"insertvalue {kind} {whole}, {result}, {i}")
    code.lines.append(f"ret {kind} {whole}")
    head = f"internal {kind} {name}({', '.join(map(str, parameters))}) {_SAVES_ALL}"
    return code.declarations | {name: code.function(head)}


def each_lane(function: str, *args: Term) -> Term:
    """A loop that calls the C library's function on one lane at a time."""
    code, first = args[0].code, args[0].value
    kind, name = type_of(first.dtype), function + "f" * (first.dtype.itemsize == 4)
    code.declarations[name] = f"declare {kind} @{name}({', '.join([kind] * len(args))}) nounwind"

    def step(i: Index, carried: Values) -> Values:
        if first.lanes == 1:
            scalars = [arg.value.text for arg in args]
        else:
            scalars = [code.pure(f"extractelement {arg.value}, {long(i)}") for arg in args]
        found = f"call {kind} @{name}({', '.join(f'{kind} {scalar}' for scalar in scalars)})"
        if first.lanes > 1:
            found = f"insertelement {carried[0]}, {kind} {code.pure(found)}, {long(i)}"
        return [code.value(found, first.dtype, first.lanes)]

    return Term(code, code.loop(first.lanes, step, [first])[0])


def call(function: str, *args: Term) -> Term:
    return shared(function, lambda *given: [each_lane(function, *given)], *args)[0]


def if_any(rare: Term, then: Callable[[], Sequence[Term]], usual: Sequence[Term]) -> list[Term]:
    """`then()` if any lane is rare. It must give the other lanes their usual values.

    A sine and a cosine share one branch. `Code` gives the usual values the names that they had
    before only while they are in scope, and then so is the branch that followed them.
    """
    code, otherwise = rare.code, tuple(term.value for term in usual)
    branches, key = _BRANCHES.setdefault(code, {}), (rare.value, *otherwise)
    if key not in branches:
        condition = code.across("or", rare.value)
        branches[key] = code.when(condition, lambda: [t.value for t in then()], otherwise, True)
    return [Term(code, value) for value in branches[key]]
