"""Every operation that C has a form for, against JAX, on the values where languages differ."""

import itertools
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import dcontrol as dc
from dcontrol.compiler.c_operations import OPERATIONS, PAIR_OPERATIONS
from dcontrol.compiler.lower import Lowering
from dcontrol.compiler.xla import BatchEvaluator
from tests.export.harness import any_plant, build, needs_cc, replayed

pytestmark = needs_cc

INTEGERS = [np.int32, np.uint32, np.int16, np.uint16, np.int8, np.uint8]
TYPES = [np.float32, np.bool_, *INTEGERS]


def edges(dtype):
    if dtype is np.bool_:
        return np.array([False, True])
    if dtype is np.float32:
        sizes = [0, 1e-20, 1e-4, 0.25, 0.49999997, 0.5, 1, 1.5, 2.5, 3, 100, 128, 256, 4e4, 65536]
        sizes += [2**23 + 1, 2**31, 2**32, 3e38, np.inf]
        return np.float32([*sizes, *np.negative(np.float32(sizes)), np.nan])
    info = np.iinfo(dtype)
    values = [0, 1, 2, 3, 7, 8, 15, 16, 31, 32, 33, -1, -2, -7, info.min, info.min + 1, info.max]
    return np.unique(np.array(values).astype(dtype))


def named(text, arguments):
    """JAX's own functions, where this version has them."""
    return {
        name: lambda *args, name=name: getattr(lax, name)(*args[:arguments])
        for name in text.split()
        if hasattr(lax, name)
    }


def bound(text):
    primitives = {name: getattr(lax, f"{name}_p") for name in text.split()}
    return {name: lambda a, b, p=p: p.bind(a, b) for name, p in primitives.items()}


def spread(a, b):
    """Large enough to stay a whole array."""
    return jnp.where(np.arange(14) == 9, b, a)


ALL = named("eq ne lt le gt ge max min", 2) | bound("eq_to lt_to le_to")
ALL |= {f"to {t.__name__}": lambda a, b, t=t: lax.convert_element_type(a, t) for t in TYPES}
ALL |= {f.__name__: lambda a, b, f=f: f(spread(a, b)) for f in (jnp.argmax, jnp.argmin)}
ALL |= {"greatest": lambda a, b: spread(a, b).max(), "least": lambda a, b: spread(a, b).min()}
ALL |= {"where": lambda a, b: jnp.where(a > b, a, b)}
NUMBERS = named("add sub mul div rem", 2) | named("neg sign square", 1)
NUMBERS |= {f"power {n}": lambda a, b, n=n: lax.integer_pow(a, n) for n in (0, 1, 2, 3, 6)}
NUMBERS |= {
    "abs": lambda a, b: jnp.abs(a),
    "clamp": lambda a, b: lax.clamp(a, b, jnp.ones_like(a)),
    "clamp above": lambda a, b: lax.clamp(jnp.ones_like(a), a, b),
    "mod": jnp.mod,
    "times zero": lambda a, b: a * np.zeros((), a.dtype),
    "untaken": lambda a, b: lax.cond(b == 0, lambda: a, lambda: lax.div(a, b)),
}
BITS = bound("and or xor") | {
    "not": lambda a, b: ~a,
    "sum": lambda a, b: spread(a, b).sum(),
    "dot": lambda a, b: spread(a, b) @ spread(b, a),
    "all": lambda a, b: jnp.bitwise_and.reduce(spread(a, b)),
    "any": lambda a, b: jnp.bitwise_or.reduce(spread(a, b)),
    "parity": lambda a, b: jnp.bitwise_xor.reduce(spread(a, b)),
}
TABLE = jnp.arange(100.0, dtype=np.float32) ** 2
INTEGER = named("shift_left shift_right_logical shift_right_arithmetic", 2) | {
    "floor_divide": jnp.floor_divide,
    "select_n": lambda a, b: lax.select_n(a, *np.int32([5, 6, 7])),
    "switch": lambda a, b: lax.switch(a, [lambda: a, lambda: b, lambda: a + b]),
    "index": lambda a, b: TABLE[a],
    "take": lambda a, b: jnp.take(TABLE, a),
    "set": lambda a, b: spread(a, a).at[b].set(5).sum(),
    "bitcast": lambda a, b: a.view(f"u{a.itemsize}"),
}
FLOAT = named("atan2 pow nextafter", 2) | named(
    """acos acosh asin asinh atan atanh cbrt ceil cos cosh erf erfc exp exp2 expm1 floor is_finite
    log log1p logistic round rsqrt sin sinh sqrt tan tanh stop_gradient one_minus_square""",
    1,
)
FLOAT |= {f.__name__: lambda a, b, f=f: f(a) for f in (jnp.log2, jnp.log10, jnp.rint, jnp.trunc)}
FLOAT |= {f.__name__: lambda a, b, f=f: f(a) for f in (jnp.signbit, jnp.nan_to_num, jnp.isinf)}
FLOAT |= {f.__name__: f for f in (jnp.copysign, jnp.hypot, jnp.fmax, jnp.heaviside)}
FLOAT |= {f"power {n}": lambda a, b, n=n: lax.integer_pow(a, n) for n in (-1, -3)}
FLOAT |= {
    "to a whole power": lambda a, b: a ** jnp.clip(b, -3, 3).astype(np.int32),
    "zero in a product": lambda a, b: np.float32([0, 1]) @ jnp.stack([a, b]) + 7,
    "searchsorted": lambda a, b: jnp.searchsorted(TABLE, a),
    "interp": lambda a, b: jnp.interp(a, TABLE, TABLE[::-1]),
}
if hasattr(lax, "fma"):
    FLOAT["fma"] = lambda a, b: lax.fma(a, b, a)


def cases(dtype):
    kinds = {np.float32: NUMBERS | FLOAT, np.bool_: BITS}
    found = ALL | kinds.get(dtype, NUMBERS | BITS | INTEGER)
    return {name: f for name, f in found.items() if dtype is not np.bool_ or "_to" not in name}


def halves(value):
    """A value's bits as two small floats, which pass the exported step's check for faults."""
    bits = value.view(np.uint32) if value.dtype == np.float32 else value.astype(np.uint32)
    return jnp.stack([bits >> 16, bits & 0xFFFF], -1).astype(np.float32)


def whole(parts, dtype):
    bits = parts[..., 0].astype(np.uint32) << 16 | parts[..., 1].astype(np.uint32)
    return bits.view(np.float32) if dtype == np.float32 else bits.astype(dtype)


def differences(name, found, wanted, operands):
    same = found == wanted
    if wanted.dtype == np.float32:
        # XLA flushes subnormal results to zero, and its exp2 is exp of a rounded product.
        rtol = 0 if name in ("nextafter", "round", "rint", "floor", "ceil") else 1e-5
        same = np.isclose(found, wanted, rtol=rtol, atol=1.2e-38, equal_nan=True)
        same &= (found != 0) | (wanted != 0) | (np.signbit(found) == np.signbit(wanted))
    return [
        f"{name}{tuple(operands[i].tolist())} is {found[i]}, not {wanted[i]}"
        for i in np.flatnonzero(~same)[:3]
    ]


class Accumulating:
    """The same results, each of which also leads into a sum, so that it is computed as a pair."""

    def __init__(self, results):
        self.results = results

    def init(self, y):
        return jnp.zeros(())

    def step(self, total, y):
        results = self.results(y)
        total += sum(jnp.where(jnp.abs(r) < 1, r, 0) for r in results)
        return total, jnp.where(total > 1e30, 0, jnp.concatenate(list(map(halves, results))))


def check(functions, dtype, folder, *flags, in_pairs=False):
    def results(y):
        a, b = whole(y.reshape(2, 2), dtype)
        return [f(a, b) for f in functions.values()]

    law = lambda y: jnp.concatenate(list(map(halves, results(y))))
    policy = Accumulating(results) if in_pairs else law
    dc.export_c(policy, folder, plant=any_plant(4, 2 * len(functions)))
    operands = np.array(list(itertools.product(edges(dtype), repeat=2)))
    ys = np.reshape(halves(operands), (-1, 4))
    found = replayed(folder, ys, *flags).reshape(len(ys), -1, 2)
    wanted = map(np.asarray, jax.jit(lambda ys: lax.map(results, ys))(ys))
    wrong = [
        line
        for i, (name, values) in enumerate(zip(functions, wanted, strict=True))
        for line in differences(name, whole(found[:, i], values.dtype), values, operands)
    ]
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize("dtype", TYPES)
def test_each_operation_agrees_with_jax(dtype, tmp_path):
    check(cases(dtype), dtype, tmp_path)
    if shutil.which("avr-gcc"):
        build(tmp_path, "-mmcu=atmega2560", "-O0", "-c", "controller.c", compiler="avr-gcc")


def test_the_table_leaves_no_operation_out():
    def names(jaxpr):
        inner = (name for sub in jax.extend.core.subjaxprs(jaxpr) for name in names(sub))
        return {equation.primitive.name for equation in jaxpr.eqns}.union(inner)

    tested = set()
    for dtype in (np.float32, np.int32):
        every = lambda a, b, dtype=dtype: [f(a, b) for f in cases(dtype).values()]
        tested |= names(jax.make_jaxpr(every)(dtype(1), dtype(1)).jaxpr)
    assert {name for name in OPERATIONS if hasattr(lax, f"{name}_p")} <= tested


def test_pairs_agree_too(tmp_path):
    names = [*sorted(PAIR_OPERATIONS - {"select_n"}), "where", "clamp", "greatest"]
    # A product is a pair, whereas a mere copy of a measurement is not. The barrier keeps XLA
    # from moving the factor past the operation.
    doubled = lambda a, b: lax.optimization_barrier((2 * a, 2 * b))
    functions = {n: lambda a, b, n=n: (ALL | NUMBERS)[n](*doubled(a, b)) for n in names}
    check(functions, np.float32, tmp_path, in_pairs=True)
    source = (tmp_path / "controller.c").read_text()
    assert all(f"pair_{name}(" in source for name in PAIR_OPERATIONS - {"select_n", "sub"})


def test_the_functions_that_stand_in_for_those_avr_libc_lacks(tmp_path):
    names = ("acosh", "asinh", "atanh", "erf", "erfc", "expm1", "log1p", "log2")
    check({name: FLOAT[name] for name in names}, np.float32, tmp_path, "-D__AVR__")


@pytest.mark.parametrize("dtype", [np.float32, np.int32, np.bool_])
def test_constants_fold_to_what_jax_computes(dtype):
    names = "add sub mul neg max min lt eq select_n".split()  # noqa: SIM905
    functions = {n: f for n, f in cases(dtype).items() if n in names or n[3:] in np.sctypeDict}
    operands = np.array(list(itertools.product(edges(dtype), repeat=2)))
    for name, function in functions.items():
        if name == "select_n":
            function = lambda a, b: lax.select_n(a, b, b + 1, b + 2)
        lowering = Lowering()
        args = [lowering.graph.constant(column, dtype) for column in operands.T]
        (node,) = lowering.call(jax.make_jaxpr(function)(*operands.T), args)
        wanted = np.asarray(function(*map(jnp.asarray, operands.T)))
        assert not differences(name, BatchEvaluator(1).value(node), wanted, operands)
