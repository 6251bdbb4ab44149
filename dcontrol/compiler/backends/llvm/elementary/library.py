"""Calls of the C library: for rare arguments, and for the functions that have no vector form."""

import weakref
from collections.abc import Callable, Sequence

from ..code import Code, Index, Value, Values, long, type_of
from .term import Term

Formula = Callable[..., Sequence[Term]]

# A call that may overwrite vector registers makes the code around it keep its values in memory.
# Only x86 has this attribute. The convention `preserve_allcc` is no substitute: it saves half of a
# 512-bit register, and LLVM 22 aborts on it for AArch64.
_SAVES_ALL = '"no_caller_saved_registers"'

# Unless a function returns a wide register, LLVM ends it with `vzeroupper`, which would clear most
# of what it has just restored. So each returns one, unused, and all else passes through memory.
_WIDE = "<8 x float>"

_BRANCHES = weakref.WeakKeyDictionary[Code, dict[tuple[Value, ...], list[Value]]]()


def shared(name: str, formula: Formula, count: int, *args: Term) -> list[Term]:
    """`formula(*args)`, as a call of a function that the module holds once for these types.

    It has `count` results, each of the arguments' type.
    """
    code = args[0].code
    values = code.alike(*(arg.value for arg in args))
    like = values[0]
    name = f"{name}.{like.dtype.name}.{like.lanes}"
    if name not in code.declarations:
        code.declarations |= _definitions(name, formula, like, len(args))
        # Room on the stack is free only if the entry block claims it.
        room = f"%{name} = alloca {like.type}, i64 {max(count, len(args))}, align 4"
        code.lines[:1] = ["\n".join([room, *code.lines[:1]])]
    _store(code, f"%{name}", values)
    code.impure(f"call {_WIDE} @{name}(ptr %{name}) {_SAVES_ALL}")
    return _load(code, f"%{name}", like, count)


def _definitions(name: str, formula: Formula, like: Value, arity: int) -> dict[str, str]:
    code = Code()
    _store(code, "%room", [term.value for term in formula(*_load(code, "%room", like, arity))])
    code.lines.append(f"ret {_WIDE} zeroinitializer")
    head = f"internal {_WIDE} @{name}(ptr %room) {_SAVES_ALL}"
    return code.declarations | {name: code.function(head)}


def _place(code: Code, room: str, like: Value, i: int) -> str:
    return f"ptr {code.pure(f'getelementptr {like.type}, ptr {room}, i64 {i}') if i else room}"


def _store(code: Code, room: str, values: Values) -> None:
    for i, value in enumerate(values):
        code.lines.append(f"store {value}, {_place(code, room, value, i)}, align 4")


def _load(code: Code, room: str, like: Value, count: int) -> list[Term]:
    loads = (f"load {like.type}, {_place(code, room, like, i)}, align 4" for i in range(count))
    return [Term(code, Value(code.impure(load), like.dtype, like.lanes)) for load in loads]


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
    return shared(function, lambda *given: [each_lane(function, *given)], 1, *args)[0]


def cbrt(x: Term) -> Term:
    """The C library's result for a denormal number is wrong while those are read as zero."""
    return call("cbrt", x).unless(x.equals(0), x)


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


def pinned(term: Term) -> Term:
    """The term, computed here.

    LLVM would move each of its instructions down past the branches that follow, towards its use.
    A row of sines then runs out of registers.
    """
    term.code.declarations["llvm.fake.use"] = "declare void @llvm.fake.use(...)"
    term.code.lines.append(f"call void (...) @llvm.fake.use({term.value})")
    return term
