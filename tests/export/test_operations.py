"""Every operation in C, against the graph's meaning and against JAX, where languages differ."""

import itertools
import shutil
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from dcontrol.compiler.backends.c.expressions import PAIR_OPERATIONS, c_type, library
from dcontrol.compiler.backends.c.writer import Output, Writer
from dcontrol.compiler.backends.reference import Interpreter
from dcontrol.compiler.builder import Graph, counting
from dcontrol.compiler.graph import Body, in_order
from dcontrol.compiler.operations import ASSOCIATIVE, BOOL, INDEX, OPERATIONS
from tests.export.harness import SANITIZERS, any_plant, build, export_law, needs_cc, replayed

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
if hasattr(lax, "log2"):
    FLOAT["octave"] = lambda a, b: jnp.floor(jnp.log2(jnp.minimum(a, 8192)))
if hasattr(lax, "fma") and "fma" in OPERATIONS:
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


def agreeing(found, wanted, **tolerances):
    if wanted.dtype != np.float32:
        return found == wanted
    same_zeros = (found != 0) | (wanted != 0) | (np.signbit(found) == np.signbit(wanted))
    return np.isclose(found, wanted, equal_nan=True, **tolerances) & same_zeros


def differences(name, found, wanted, operands):
    # XLA flushes subnormal results to zero, and its exp2 is exp of a rounded product.
    rtol = 0 if name in ("nextafter", "round", "rint", "floor", "ceil") else 1e-5
    same = agreeing(found, wanted, rtol=rtol, atol=1.2e-38)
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
    export_law(policy, folder, plant=any_plant(4, 2 * len(functions)))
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


def test_pairs_agree_too(tmp_path):
    names = [*sorted(PAIR_OPERATIONS - {"select"}), "where", "clamp", "greatest"]
    # A product is a pair, whereas a mere copy of a measurement is not. The barrier keeps XLA
    # from moving the factor past the operation.
    doubled = lambda a, b: lax.optimization_barrier((2 * a, 2 * b))
    functions = {n: lambda a, b, n=n: (ALL | NUMBERS)[n](*doubled(a, b)) for n in names}
    check(functions, np.float32, tmp_path, in_pairs=True)
    source = (tmp_path / "controller.c").read_text()
    assert all(f"pair_{name}(" in source for name in PAIR_OPERATIONS - {"select", "sub"})


def test_the_functions_that_stand_in_for_those_avr_libc_lacks(tmp_path):
    names = ("acosh", "asinh", "atanh", "erf", "erfc", "expm1", "log1p")
    check({name: FLOAT[name] for name in names}, np.float32, tmp_path, "-D__AVR__")


def check_graph(outputs, given, folder, paired=False):
    """`outputs` are named nodes, and `given` has an array for each input."""
    nodes = in_order(outputs.values())
    writer = Writer({n for n in nodes if paired and n.dtype == np.float32 and n.args})
    names = {node: f"in{i}" for i, node in enumerate(given)}
    targets = [Output(f"out{i}", node) for i, node in enumerate(outputs.values())]
    code = "\n".join(writer.body(names, targets))
    arrays = [*((name, node) for node, name in names.items()), *(t[:2] for t in targets)]
    lines = [
        *(f"#include <{name}.h>" for name in ("math", "stdint", "stdio")),
        "typedef struct { float hi, lo; } pair;",
        *library(code),
        *writer.constants(code),
        *(f"static {c_type(node.dtype)} {name}[{node.size}];" for name, node in arrays),
        "int main(void) {",
        *(f"if (!fread({name}, sizeof {name}, 1, stdin)) return 1;" for name in names.values()),
        code,
        *(f"fwrite({t.target}, sizeof {t.target}, 1, stdout);" for t in targets),
        "}\n",
    ]
    (folder / "graph.c").write_text("\n".join(lines))
    build(folder, "-O0", *SANITIZERS, "graph.c", "-o", "graph", "-lm")
    sent = b"".join(array.tobytes() for array in given.values())
    done = subprocess.run([folder / "graph"], input=sent, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[:2000]
    wanted = Interpreter().run(Body(tuple(given), tuple(outputs.values())), list(given.values()))
    wrong, start = [], 0
    for name, values in zip(outputs, wanted, strict=True):
        found, start = (
            np.frombuffer(done.stdout, values.dtype, values.size, start),
            start + values.nbytes,
        )
        # Only libm's elementary functions may be inexact.
        is_inexact = name[0] in OPERATIONS and OPERATIONS[name[0]].cost >= 20 and name[0] != "rem"
        same = agreeing(found, values.ravel(), rtol=4e-7 * is_inexact, atol=0)
        wrong += [
            f"{name}[{i}] is {found[i]}, not {values.flat[i]}" for i in np.flatnonzero(~same)[:3]
        ]
    assert not wrong, "\n".join(wrong)


def test_every_operation_on_every_type_has_its_meaning(tmp_path):
    graph, given, outputs = Graph(small=0), {}, {}
    types = list(map(np.dtype, TYPES))
    for dtype in types:
        columns = np.array(list(itertools.product(edges(dtype.type), repeat=2))).T
        a, b = (graph.input(column.shape, dtype) for column in columns)
        given |= {a: columns[0], b: columns[1]}
        for name, operation in OPERATIONS.items():
            if dtype.kind not in operation.kinds:
                continue
            args = (
                (graph.apply("lt", a, b), a, b)
                if name == "select"
                else (a, b, a)[: operation.arity]
            )
            results = {"same": [dtype], "bool": [BOOL], "any": types}[operation.result]
            if name == "bitcast":
                results = [t for t in types if t.itemsize == dtype.itemsize and t != BOOL]
            for result in results:
                outputs[name, dtype.name, result.name] = graph.node(name, args, a.shape, result)
    assert {key[0] for key in outputs} == set(OPERATIONS)
    check_graph(outputs, given, tmp_path)


@pytest.mark.parametrize(
    ("dtype", "paired"), [("f4", False), ("f4", True), ("i1", False), ("?", False)]
)
def test_every_node_on_arrays_has_its_meaning(dtype, paired, tmp_path):
    rng, graph, dtype = np.random.default_rng(0), Graph(small=0), np.dtype(dtype)
    # Small whole numbers, so that the order of a sum does not matter.
    draw = lambda *shape: rng.choice([-2, -1, 1, 2, 3] if dtype != BOOL else [0, 1], shape).astype(
        dtype
    )
    x, places, table = graph.input((2, 3, 4), dtype), graph.input((9,), INDEX), draw(2, 4, 5)
    given = {x: draw(2, 3, 4), places: np.int32([3, 0, 11, 3, 7, 12, 3, 1, 12])}
    shuffled, offset = graph.take(x, rng.permutation(24).reshape(2, 4, 3)), graph.element(places, 4)
    row = graph.take(x, np.arange(23, 0, -2))
    outputs = {
        ("pack",): graph.pack([graph.element(x, i) for i in (5, 0, 5)], (3,), dtype),
        ("broadcast",): graph.broadcast(row, (3, 12)),
        ("join",): graph.rearranged([x, graph.constant(table, dtype)], rng.permutation(64)),
    }
    arrays = {"input": x, "reshaped": graph.reshape(x, (24,)), "shuffled": shuffled}
    for name, array in (arrays | {"constant": graph.constant(table, dtype)}).items():
        outputs["lookup", name] = graph.lookup(array, places)
        outputs["window", name] = graph.window(array, offset, counting((3, 4))[:, ::-2])
        outputs["uneven window", name] = graph.window(array, offset, np.int32([4, 0, 1]))
    updates = graph.take(shuffled, np.arange(9))
    outputs["scatter", None] = graph.scatter(None, row, places, updates)
    for op in (op for op in ASSOCIATIVE if dtype.kind in OPERATIONS[op].kinds):
        outputs["scatter", op] = graph.scatter(op, row, places, updates)
        outputs["reduce", op] = graph.reduce(op, shuffled)
        outputs["reduce", op, "all"] = graph.reduce(op, row)
    if dtype != BOOL:
        outputs["product", "varying"] = graph.product(x, shuffled)
        outputs["product", "constant"] = graph.product(x, graph.constant(table, dtype))
    check_graph(outputs, given, tmp_path, paired)
