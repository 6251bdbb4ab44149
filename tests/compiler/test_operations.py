"""Every operation in every type: the LLVM back end against the table, and the table against JAX."""

import functools
from typing import NamedTuple

import jax
import numpy as np
import pytest
from jax import lax

from dcontrol.compiler import control
from dcontrol.compiler.backends.llvm import machine
from dcontrol.compiler.backends.llvm.module import module
from dcontrol.compiler.builder import Graph
from dcontrol.compiler.graph import Batched, Body
from dcontrol.compiler.operations import (
    ASSOCIATIVE,
    BOOL,
    DTYPES,
    OPERATIONS,
    evaluated,
    identity,
)
from tests.compiler import harness

TYPES = sorted(DTYPES, key=str)
types = pytest.mark.parametrize("dtype", TYPES, ids=str)

ROUNDED = {name for name, op in OPERATIONS.items() if op.kinds == "f"}
ROUNDED -= {"floor", "ceil", "round", "round_even", "sqrt", "fma"}
"""These may be a few units in the last place off. All others must be exact."""

COLUMNS = 19
"""The length of an array: more than a register holds of float32, with some left over."""


class Case(NamedTuple):
    """Each operand is the name of an argument, or a constant."""

    op: str
    operands: tuple
    result: np.dtype


def edges(dtype):
    if dtype == BOOL:
        return np.array([False, True])
    if dtype.kind == "f":
        info = np.finfo(dtype)
        halves = [np.nextafter(dtype.type(0.5), 0), 0.5, 1.5, 2.5, 2.0**info.nmant - 0.5]
        least = 4 * info.tiny  # XLA's `asin` halves its argument, which must not underflow.
        ends = [2.0**bits for bits in (7, 8, 15, 16, 31, 32, 63, 64)]
        sizes = np.array([0, 1, 2, 3, *halves, *ends, least, info.max, np.inf, np.nan], dtype)
        return np.concatenate([sizes, -sizes])
    info = np.iinfo(dtype)
    small = np.array([0, 1, 2, 3, 7, info.bits - 1, info.bits, info.bits + 1, -1, -2, -7])
    ends = [info.min, info.min + 1, info.max // 2, info.max // 2 + 1, info.max - 1, info.max]
    return np.concatenate([small.astype(dtype), np.array(ends, dtype)])


@functools.cache
def arguments(dtype):
    """All pairs of edge values, and then random ones of all sizes, in a multiple of `COLUMNS`."""
    rng, pairs = np.random.default_rng(0), np.meshgrid(edges(dtype), edges(dtype))
    count = 20 * COLUMNS - pairs[0].size % COLUMNS

    def drawn():
        if dtype.kind == "f":
            return rng.normal(size=count) * 2.0 ** rng.choice([0, 0, 3, 7, 20, 33, 62, -20], count)
        bits = rng.integers(-(2**63), 2**63, count) >> rng.integers(64, size=count)
        return bits % 2 if dtype == BOOL else bits

    a, b = (np.concatenate([grid.ravel(), drawn().astype(dtype)]) for grid in pairs)
    return {"a": a, "b": b, "c": rng.permutation(a), "condition": rng.random(len(a)) < 0.5}


def plain_cases(dtype):
    for name, op in OPERATIONS.items():
        results = {"same": [dtype], "bool": [BOOL], "any": TYPES}[op.result]
        if name == "bitcast":
            results = [t for t in TYPES if t.itemsize == dtype.itemsize and t != BOOL]
        three = ("condition" if name == "select" else "c", "a", "b")
        operands = three if op.arity == 3 else ("a", "b")[: op.arity]
        for result in results if dtype.kind in op.kinds else ():
            if op.result != "any" or result != dtype:
                yield Case(name, operands, result)


def constant_cases(dtype):
    """A known operand takes a shorter way through some operations, so those get more of them."""
    if dtype.kind == "f":
        many = np.array([2, -2.5, 0, -0.0, np.inf, np.nan], dtype)
    else:
        many = np.array([3, 0, -1, 8 * dtype.itemsize, 1 << 8 * dtype.itemsize - 1], object)
        many = np.unique((many % 2**64).astype("u8").astype(dtype))[::-1]
    for case in plain_cases(dtype):
        if case.operands[-2:] == ("a", "b"):
            shorter = case.op in ("max", "min", "div", "rem", "pow") or "shift" in case.op
            for number in many if shorter else many[:1]:
                yield case._replace(operands=(*case.operands[:-1], number))
            for number in many if case.op in ("max", "min") else many[:1]:
                yield case._replace(operands=(*case.operands[:-2], number, "b"))


def nodes(graph, cases, given):
    """Made directly, so that the builder folds none of them away."""

    def node(case):
        args = [given.get(a) or graph.constant(a, a.dtype) for a in case.operands]
        return graph.node(case.op, args, given["a"].shape, case.result)

    return [node(case) for case in cases]


def program(form, dtype):
    """The cases, their graph, and the shape of its arguments, whose first axis is the batch."""
    cases = list(constant_cases(dtype) if form == "constant" else plain_cases(dtype))
    size, graph = len(arguments(dtype)["a"]), Graph()
    shape = {"alone": (1, size), "array": (1, size), "arrays": (size // COLUMNS, COLUMNS)}
    shape = shape.get(form, (size,))
    given = {name: graph.input(shape[1:], arg.dtype) for name, arg in arguments(dtype).items()}

    def step(index, _):
        return [], nodes(graph, cases, {name: graph.row(a, index) for name, a in given.items()})

    outputs = control.scan(graph, step, [], size)[1] if form == "alone" else None
    body = Body(tuple(given.values()), tuple(outputs or nodes(graph, cases, given)))
    return cases, Batched(body, (True,) * len(given)), shape


def assert_agrees(case, dtype, got, units):
    """A kernel flushes denormal results to zero, and NumPy does not."""
    args = np.broadcast_arrays(*(arguments(dtype).get(a, a) for a in case.operands))
    want, got = evaluated(case.op, args, case.result), np.ravel(got)
    assert got.dtype == want.dtype
    right = got == want
    if want.dtype.kind == "f":
        info = np.finfo(want.dtype)
        with np.errstate(all="ignore"):
            right |= np.abs(got / want - 1) <= (units * info.eps if case.op in ROUNDED else -1)
            right |= (np.abs(want) < info.tiny) & (got == 0)
        right = (right & (np.signbit(got) == np.signbit(want))) | (np.isnan(got) & np.isnan(want))
    assert right.all(), (case, [values[~right][:4] for values in (*args, got, want)])


def test_no_operation_or_type_is_left_out():
    for cases, arities in ((plain_cases, (1, 2, 3)), (constant_cases, (2, 3))):
        assert {(case.op, dtype) for dtype in DTYPES for case in cases(dtype)} == {
            (name, dtype)
            for name, op in OPERATIONS.items()
            for dtype in DTYPES
            if dtype.kind in op.kinds and op.arity in arities
        }


def check(form, dtype):
    cases, batched, shape = program(form, dtype)
    args = [arg.reshape(shape) for arg in arguments(dtype).values()]
    for case, got in zip(cases, harness.natively(batched, args, shape[0]), strict=True):
        assert_agrees(case, dtype, got, units=5)


@types
@pytest.mark.parametrize("form", ["lanes", "alone", "constant", "array", "arrays"])
def test_the_back_end_gives_each_operation_its_meaning(form, dtype):
    """On scalars with lanes and without, with a constant, and on arrays without lanes and with."""
    check(form, dtype)


@types
@pytest.mark.skipif(
    not machine.host().has("avx512f"), reason="AVX2 is at most what is tested above"
)
def test_it_does_so_with_avx2_alone(dtype):
    with harness.on(harness.AVX2):
        check("lanes", dtype)


@types
@pytest.mark.parametrize(("form", "lanes"), [("lanes", 4), ("alone", 1)])
def test_each_operation_compiles_for_aarch64(form, lanes, dtype):
    text = module(program(form, dtype)[1], lanes, harness.AARCH64).text
    assert machine.object_code(text, harness.AARCH64).startswith(b"\x7fELF")


IN_JAX = {
    **{name: getattr(lax, f"bitwise_{name}") for name in ("and", "or", "xor", "not")},
    "round_even": lambda x: lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN),
    "convert": lax.convert_element_type,
    "bitcast": lax.bitcast_convert_type,
}


@types
def test_the_meanings_are_those_of_jax(dtype):
    cases = [case for case in plain_cases(dtype) if case.op != "fma"]  # JAX has none.

    def primitive(case, given):
        function = IN_JAX.get(case.op) or getattr(lax, case.op)
        more = [case.result] * (OPERATIONS[case.op].result == "any")
        return function(*(given[name] for name in case.operands), *more)

    with jax.enable_x64(True):
        found = jax.jit(lambda given: [primitive(c, given) for c in cases])(arguments(dtype))
    for case, got in zip(cases, found, strict=True):
        # XLA's `erfc` is exp(-x²) times a ratio, and the rounding of x² is magnified x² times.
        assert_agrees(case, dtype, np.asarray(got), units=750 if case.op == "erfc" else 16)


@types
def test_the_identity_of_an_associative_operation_changes_nothing(dtype):
    for name in ASSOCIATIVE:
        if dtype.kind in OPERATIONS[name].kinds:
            found = evaluated(name, [identity(name, dtype), edges(dtype)], dtype)
            np.testing.assert_array_equal(found, edges(dtype))
