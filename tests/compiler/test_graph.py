"""What the builder folds and shares, what the lowering refuses, and what depends on what."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from dcontrol.compiler.builder import Graph
from dcontrol.compiler.dependence import reaches
from dcontrol.compiler.graph import Unsupported, bodies
from dcontrol.compiler.lowering.lower import Lowering
from tests.compiler import harness

pytestmark = pytest.mark.usefixtures("x64")

SIZES = pytest.mark.parametrize("size", [2, 40])


def body_of(function, *shapes):
    args = [np.zeros(shape) for shape in shapes]
    return harness.lowered(function, args, [False] * len(args)).episode


@SIZES
def test_folding_hides_no_nan(size):
    matrix, zeros = np.eye(size, k=1), np.zeros(size)

    def function(x):
        return [
            0 * x,
            x - x,
            jnp.sqrt(-jnp.ones(size)) * 0,
            jnp.sqrt(-jnp.abs(x)) * zeros,
            (matrix @ x)[-1],
            zeros @ x,
            jnp.maximum(x * 0, -np.inf),
            jnp.minimum(x * 0, 1),
            (jnp.pad(x[:1], (0, size)) * x[0])[-1],
        ]

    x = np.full((3, size), np.inf)
    batched = harness.lowered(function, [x], [True])
    for run in (harness.by_reference, harness.natively):
        assert [np.isnan(result).all() for result in run(batched, [x], 3)] == [True] * 9


@SIZES
def test_equal_nodes_are_shared_and_neutral_operations_cost_nothing(size):
    twice = lambda x: (jnp.sin(x), jax.jit(jnp.sin)(x[::-1][::-1]), (x * 1 + 0) / 1)
    body = body_of(twice, size)
    assert body.outputs[0] is body.outputs[1]
    assert body.outputs[2] is body.inputs[0]


def test_constants_that_only_compare_equal_are_not_shared():
    x = np.ones((1, 2))
    function = lambda x: 1 / (x * np.array([0.0, -0.0]))
    (found,) = harness.by_reference(harness.lowered(function, [x], [True]), [x], 1)
    assert found.tolist() == [[np.inf, -np.inf]]


def test_work_that_no_pass_changes_is_left_outside_a_loop():
    body = body_of(lambda x: lax.fori_loop(0, 9, lambda _, c: jnp.sin(c) + jnp.exp(x), x), 40)
    (inner,) = [inner for node in body.nodes() for inner in bodies(node)]
    assert {"sin", "exp"} & {node.op for node in inner.nodes()} == {"sin"}


@pytest.mark.parametrize("size", [2, 5])
def test_a_tiny_solve_is_written_out_in_scalars(size):
    nodes = body_of(jnp.linalg.solve, (size, size), size).nodes()
    assert {node.op for node in nodes if node.shape} == {"pack"}
    assert not any(map(bodies, nodes))


def test_an_operation_with_no_rule_is_computed_if_its_operands_are_known():
    x = np.ones((1, 2))
    function = lambda x: x * jnp.linalg.eigvalsh(np.array([[2.0, 1.0], [1.0, 2.0]]))
    (found,) = harness.by_reference(harness.lowered(function, [x], [True]), [x], 1)
    np.testing.assert_allclose(found, [[1, 3]])


def test_a_loop_does_not_run_for_the_episodes_that_skip_it():
    """For a negative number, either inner loop would never end."""
    doubled = lambda x: lax.while_loop(lambda c: c < 30, lambda c: 2 * c, x)

    def function(x):
        negated = lax.while_loop(lambda c: c > 0, lambda c: -doubled(c), x)
        return lax.cond(x > 0, doubled, lambda x: x, x), negated

    x = np.array([1.0, -1.0, 5.0])
    found = harness.natively(harness.lowered(function, [x], [True]), [x], 3)
    assert [a.tolist() for a in found] == [[32, -1, 40], [-32, -1, -40]]


def printing(x):
    jax.debug.print("{}", x)
    return x


def older_random_numbers(x):
    return jax.random.bits(jax.random.key(x[0].astype(int)))


REFUSED = {
    "`eigh`": lambda x: jnp.linalg.eigh(jnp.diag(x))[0],
    "`lgamma`": lax.lgamma,
    "`pure_callback`": lambda x: jax.pure_callback(np.sin, x, x),
    "has an effect": printing,
    "`eqx.error_if`": lambda x: eqx.error_if(x, x[0] < 0, "negative"),
    "complex128": lambda x: jnp.abs(x * 1j),
    "bfloat16": lambda x: x.astype(jnp.bfloat16).astype(float),
    "key<rbg>": lambda x: jax.random.bits(jax.random.key(x[0].astype(int), impl="rbg")),
    "`eq` on random keys": lambda x: jax.random.key(x[0].astype(int)) == jax.random.key(0),
    "`sort` on random keys": lambda x: lax.sort_key_val(x, jax.random.split(jax.random.key(0), 3)),
    "`reduce_precision`": lambda x: lax.reduce_precision(x, 5, 10),
    "apply": lambda x: x.at[0].apply(jnp.sin),
    "`lu` on a matrix of 65 by 65": lambda x: jnp.linalg.det(jnp.eye(65) * x[0]),
    "`sort` on 600 elements": lambda x: jnp.sort(jnp.tile(x, 200)),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_refusal_names_its_cause(cause):
    with pytest.raises(Unsupported, match=cause):
        body_of(REFUSED[cause], 3)


def test_a_parameter_that_no_rule_knows_is_refused():
    closed, graph = jax.make_jaxpr(lambda x: x[::-1])(np.ones(3)), Graph()
    (reverse,) = closed.jaxpr.eqns
    newer = reverse.replace(params=reverse.params | {"novel": True})
    with pytest.raises(Unsupported, match="`rev` with the parameter 'novel'"):
        Lowering(graph).equation(newer, [graph.input((3,), float)])


def test_the_older_layout_of_random_numbers_is_refused():
    with jax.threefry_partitionable(False), pytest.raises(Unsupported, match="partitionable"):
        body_of(older_random_numbers, 3)


def reached(function, *shapes):
    return reaches(jax.make_jaxpr(function)(*map(np.ones, shapes))).tolist()


@SIZES
def test_reaches_sees_through_jit_and_slices(size):
    function = jax.jit(lambda x, u: (jnp.concatenate([x, u])[:size], x * u[0]))
    assert reached(function, size, size) == [[True, False], [True, True]]


@SIZES
def test_a_zero_feedthrough_matrix_cuts_the_dependence(size):
    C, D = np.random.default_rng(0).normal(size=(size, size)), np.zeros((size, size))

    def outputs(x, u):
        both, almost = jnp.concatenate([x, u]), D + np.eye(size, k=size - 1)
        cut = C @ x + D @ u, x + u @ (D * C), np.hstack([C, D]) @ both, x + (D * C)[0] * u
        return *cut, C @ x + almost @ u

    assert reached(outputs, size, size) == [[True, False]] * 4 + [[True, True]]


def test_what_the_graph_cannot_hold_depends_on_all_of_its_operands():
    def function(x, u, z):
        key = jax.random.key(u[0].astype(int), impl="rbg")
        return lax.lgamma(x) + 0 * u, jnp.abs(x * z + 1j), jax.random.key_data(key)[3], x[:0]

    expected = [[True, False, False], [True, False, True], [False, True, False], [False] * 3]
    assert reached(function, 2, 2, 2) == expected
