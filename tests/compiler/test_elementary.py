"""The vector elementary functions, against mpmath and against float64."""

import ctypes
import functools
import itertools

import mpmath
import numpy as np
import pytest

from dcontrol.compiler.backends.llvm import elementary, machine
from dcontrol.compiler.backends.llvm.code import Code, Value
from dcontrol.compiler.builder import Graph
from dcontrol.compiler.graph import Batched, Body
from dcontrol.compiler.operations import OPERATIONS, evaluated
from tests.compiler import harness

F32, F64 = np.dtype("f4"), np.dtype("f8")

# The largest error allowed, in units in the last place. The C library computes the last two.
BOUNDS = {
    "rem": 0,
    **dict.fromkeys(["exp", "log", "log1p", "acos", "pow"], 1.5),
    **dict.fromkeys(["expm1", "cosh", "sinh", "asinh", "erf"], 2),
    **dict.fromkeys(["sin", "cos", "tanh", "asin", "atan", "atan2", "acosh", "atanh"], 3),
    "tan": 4.5,
    **dict.fromkeys(["cbrt", "erfc"], 5),
}

needs_avx2 = pytest.mark.skipif(
    not (machine.host().has("avx2") and machine.host().has("fma")), reason="needs AVX2"
)
targets = pytest.mark.parametrize(
    "target",
    [pytest.param(None, id="host"), pytest.param(harness.AVX2, id="avx2", marks=needs_avx2)],
)
floats = pytest.mark.parametrize("dtype", [F32, F64], ids=str)


def run(build, args, target=None):
    graph = Graph()
    inputs = [graph.input((), arg.dtype) for arg in args]
    batched = Batched(Body(tuple(inputs), tuple(build(graph, *inputs))), (True,) * len(args))
    with harness.on(target):
        return harness.natively(batched, args, len(args[0]))


def with_neighbours(x, reach=1):
    bits = x.view(f"i{x.itemsize}")
    return (bits[:, None] + np.arange(-reach, reach + 1, dtype=bits.dtype)).ravel().view(x.dtype)


def specials(dtype):
    info = np.finfo(dtype)
    sizes = np.array([0, 0.5, 1, 2, 3, 2**24 - 1, 1e20, info.tiny, info.max, np.inf, np.nan], dtype)
    return np.concatenate([sizes, -sizes])


def hard_cases(dtype):
    """Where a formula changes or leaves the range, and the floats nearest to multiples of π/2."""
    info = np.finfo(dtype)
    ends = [np.log(info.max), np.log(info.max) + np.log(2), -np.log(info.tiny)]
    seams = [0.5, 0.5**0.5, 1, 2**0.5, 4, 6, 20, 2**30, np.log(2) / 4, np.log(2) / 2]
    turns = np.array([0.5, 1, 2, 3, 29, 161, 204551, 2**16 - 0.5, 2**30 - 0.5]) * np.pi / 2
    nearest = [16367173 * 2.0**72, 52516.434]
    sizes = with_neighbours(np.array([*ends, *seams, *turns, *nearest], dtype))
    return np.concatenate([sizes, -sizes])


def draws(rng, dtype, count):
    info, uniform = np.finfo(dtype), functools.partial(rng.uniform, size=count)
    sizes = [
        uniform(0, 1.2),
        uniform(0, 8),
        uniform(0, 1.03 * np.log(info.max)),
        2 ** uniform(-12, 34),
        2 ** uniform(info.minexp, info.maxexp - 0.01),
        1 + rng.choice([-1, 1], count) * 2 ** uniform(-info.nmant, -1),
        np.round(2 ** uniform(0, 34)) * np.pi / 2,
    ]
    return (np.concatenate(sizes) * rng.choice([-1, 1], count * len(sizes))).astype(dtype)


@functools.cache
def arguments(dtype):
    """x, and a second operand that often takes a power of x to anywhere in the range."""
    rng, count = np.random.default_rng(0), 10_000 if dtype == F32 else 150
    x = np.concatenate([draws(rng, dtype, count), hard_cases(dtype)])
    with np.errstate(all="ignore"):
        powers = rng.uniform(-1, 1, len(x)) * np.log(np.finfo(dtype).max) / np.log(np.abs(x))
    y = np.choose(rng.integers(3, size=len(x)), [rng.permutation(x), powers, np.round(powers)])
    pairs = np.array(list(itertools.product(specials(dtype), repeat=2)))
    return np.append(x, pairs[:, 0]), np.append(y.astype(dtype), pairs[:, 1])


@functools.cache
def truth(op, dtype):
    """The rounded results, and what rounding took from each, in units in the last place."""
    args = arguments(dtype)[: OPERATIONS[op].arity]
    wide, info = evaluated(op, [arg.astype(F64) for arg in args], F64), np.finfo(dtype)
    with np.errstate(all="ignore"):
        rounded = wide.astype(dtype)
        unit = np.spacing(np.minimum(np.abs(rounded), info.max / 1.5)).astype(F64)
        rest = (wide - rounded) / unit
    if dtype == F64 and op != "rem":
        real_root = lambda x: mpmath.sign(x) * mpmath.cbrt(abs(x))
        function = {"pow": mpmath.power, "cbrt": real_root}.get(op) or getattr(mpmath, op)
        plain = np.all([np.isfinite(a) & (a != 0) for a in (*args, wide)], axis=0)
        plain &= (np.abs(wide) != 1) & (wide != 2)  # Saturated, and so exact enough.
        with mpmath.workprec(160):  # A power loses as many bits as its exponent has.
            for i in np.flatnonzero(plain):
                rest[i] = (function(*(mpmath.mpf(a[i]) for a in args)).real - wide[i]) / unit[i]
    return rounded, rest, unit


def all_functions(graph, *args):
    return [graph.apply(op, *args[: OPERATIONS[op].arity]) for op in BOUNDS]


@functools.cache
def results(dtype, target):
    return dict(zip(BOUNDS, run(all_functions, arguments(dtype), target), strict=True))


def errors(op, dtype, target):
    """Infinite for a wrong sign, NaN or infinity. What is denormal may be flushed to zero."""
    got, (want, rest, unit), tiny = (
        results(dtype, target)[op],
        truth(op, dtype),
        np.finfo(dtype).tiny,
    )
    with np.errstate(all="ignore"):
        found = np.abs((got.astype(F64) - want) / unit - rest)
    found[(np.isinf(want) & (got == want)) | ((np.abs(want) < tiny) & (got == 0))] = 0
    found[np.isnan(found) | (np.signbit(got) != np.signbit(want))] = np.inf
    return np.where(np.isnan(got) & np.isnan(want), 0, found)


def test_each_elementary_function_has_a_bound():
    smooth = {name for name, op in OPERATIONS.items() if op.kinds == "f"}
    assert smooth - {"floor", "ceil", "round", "round_even", "sqrt", "fma"} == set(BOUNDS) - {"rem"}


@targets
@floats
@pytest.mark.parametrize("op", BOUNDS)
def test_the_error_is_within_its_bound_over_the_whole_range(op, dtype, target):
    found = errors(op, dtype, target)
    assert found.max() <= BOUNDS[op], [arg[found.argmax()] for arg in arguments(dtype)]


@floats
def test_bounded_functions_stay_in_range_and_plain_values_are_exact(dtype):
    (x, y), found = arguments(dtype), results(dtype, None)
    for op in ("sin", "cos", "tanh", "erf"):
        assert np.nanmax(np.abs(found[op])) == 1
    for op in ("cos", "exp", "cosh"):
        assert (found[op][x == 0] == 1).all()
    assert (found["tanh"][x > 20] == 1).all()
    whole = np.isin(np.abs(x), [1, 2, 3]) & np.isin(y, [1, 2, 3])
    np.testing.assert_array_equal(found["pow"][whole], x[whole] ** y[whole])


@floats
def test_a_denormal_argument_counts_as_zero(dtype):
    tiny = np.finfo(dtype).tiny
    x = np.array([[tiny / 64, -tiny / 64], [0, -0.0]], dtype).ravel()
    for op, got in zip(BOUNDS, run(all_functions, [x, np.full(4, 3, dtype)]), strict=True):
        np.testing.assert_allclose(got[:2], got[2:], rtol=0, atol=tiny, err_msg=op)


@targets
@floats
def test_the_remainder_by_a_constant_is_exact(dtype, target):
    rng, info = np.random.default_rng(1), np.finfo(dtype)
    divisors = np.array([2 * np.pi, -360, 1, 0.1, 3, 3 * info.tiny, info.max / 3, 0, np.inf], dtype)
    counts = np.round(2 ** rng.uniform(0, info.nmant + 3, (500, 1)))
    multiples = with_neighbours((counts * divisors[:6]).astype(dtype).ravel(), 2)
    x = np.concatenate([multiples, -multiples, draws(rng, dtype, 100), specials(dtype)])

    def build(graph, x):
        return [graph.apply("rem", x, graph.constant(y, dtype)) for y in divisors]

    for y, got in zip(divisors, run(build, [x], target), strict=True):
        want = evaluated("rem", [x, y], dtype)
        flushed = (np.abs(want) < info.tiny) & (got == 0)
        np.testing.assert_array_equal(got[~flushed], want[~flushed], f"by {y}")


def module_text(code):
    """A function of two pointers."""
    code.lines.append("ret void")
    function = code.function("void @run(ptr %given, ptr %found)")
    attributes = 'attributes #0 = { nounwind "min-legal-vector-width"="512" }'
    return "\n".join([*code.declarations.values(), function, attributes])


def call(code, given, found, target):
    text = module_text(code)
    with machine.linked(machine.object_code(text, target or machine.host()), "run") as library:
        function = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(library["run"])
        function(given.ctypes.data, found.ctypes.data)
    return found


def place(code, array, like, offset):
    pointer = code.pure(f"getelementptr {like._replace(lanes=1).type}, ptr {array}, {offset}")
    return f"ptr {pointer}, align 4"


def load(code, dtype, lanes, offset):
    like = Value("", dtype, lanes)
    text = f"load volatile {like.type}, {place(code, '%given', like, offset)}"
    return like._replace(text=code.impure(text))


def store(code, value, offset):
    code.lines.append(f"store volatile {value}, {place(code, '%found', value, offset)}")


CALLING = ("sin", "cos", "rem", "cbrt")


def sweep(dtype, lanes, size):
    """The functions that may call the C library, on an array of x and then of y."""
    code = Code()

    def step(i, _):
        args = [load(code, dtype, lanes, code.times(i, lanes, k * size)) for k in range(2)]
        for k, op in enumerate(CALLING):
            result = elementary.apply(code, op, *args[: OPERATIONS[op].arity])
            store(code, result, code.times(i, lanes, k * size))

    code.loop(size // lanes, step)
    return code


@targets
@floats
def test_a_result_depends_on_neither_the_number_of_lanes_nor_the_other_lanes(dtype, target):
    rng, size = np.random.default_rng(2), 480
    given = rng.uniform(-9, 9, (2, size)).astype(dtype)
    given[0, rng.choice(size, 30, replace=False)] = [
        *(10 ** rng.uniform(4, 30, 28)),
        np.inf,
        np.nan,
    ]
    one, *others = (
        call(sweep(dtype, lanes, size), given, np.zeros((len(CALLING), size), dtype), target)
        for lanes in (1, 2, 5, 12, 32)
    )
    for op, got in zip(CALLING, one, strict=True):
        want = evaluated(op, given[: OPERATIONS[op].arity], dtype)
        np.testing.assert_allclose(got, want, rtol=5 * np.finfo(dtype).eps)
    for other in others:
        np.testing.assert_array_equal(other, one)


@floats
@pytest.mark.parametrize("lanes", [1, 2, 3, 5, 12, 32])
def test_any_number_of_lanes_compiles_for_aarch64(dtype, lanes):
    code = machine.object_code(module_text(sweep(dtype, lanes, 480)), harness.AARCH64)
    assert code.startswith(b"\x7fELF")


@targets
@pytest.mark.parametrize("lanes", [1, 4, 16, 32])
def test_a_call_for_a_huge_angle_leaves_every_register_as_it_was(lanes, target):
    code, given = Code(), np.arange(1, 1 + 32 * 16, dtype=F32) * 2**30
    held = [load(code, F32, 16, f"i64 {i}") for i in range(0, len(given), 16)]
    sine = elementary.apply(code, "sin", load(code, F32, lanes, "i64 0"))
    for i, value in enumerate([*held, sine]):
        store(code, value, f"i64 {16 * i}")
    found = call(code, given, np.zeros(len(given) + lanes, F32), target)
    np.testing.assert_array_equal(found[: len(given)], given)
    np.testing.assert_allclose(found[len(given) :], np.sin(given[:lanes].astype(F64)), rtol=1e-6)


def test_a_sine_and_a_cosine_share_their_work_but_only_within_a_scope():
    x, code = Value("%x", F32, 8), Code()
    code.when(Value("%on", np.dtype(bool)), lambda: [elementary.apply(code, "sin", x)], [x])
    lengths = [len(code.lines)]
    for op in ("sin", "cos"):
        elementary.apply(code, op, x)
        lengths.append(len(code.lines))
    assert sum("@reduce" in line for line in code.lines) == 2
    assert lengths[2] - lengths[1] < (lengths[1] - lengths[0]) / 4
