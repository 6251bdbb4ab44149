"""What runs is what the user wrote."""

import copy
import pickle
import subprocess
import sys

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import lineax
import numpy as np
import optimistix
import pytest
from jax import lax

import dcontrol as dc
from dcontrol.runtime import code_limit
from dcontrol.runtime.user_code.function import UserFunction
from tests.common import POLICIES, balancing, differences, pendulum, quadratic

NOW = {"k": 0}
TABLE = np.array([1.0, 2.0, 3.0])


def pick(*options):
    return options[NOW["k"]]


@jax.jit
def cached_helper(v):
    return pick(2.0, 3.0) * TABLE * v


def cached_body(v, _):
    return v + pick(0.5, 0.25), None


# Each maps three numbers to three, and differs in one place when NOW["k"] goes from 0 to 1.
CHANGES = {
    "wiring": lambda v: jnp.stack([pick(*jnp.unstack(v)), v[1], v[2]]),
    "operand order": lambda v: (lambda a, b: pick(a, b) - pick(b, a))(jnp.sin(v), jnp.cos(v)),
    "which result": lambda v: pick(jnp.sin(v), jnp.cos(v)),
    "number": lambda v: v * pick(1.0, 1.001),
    "sign of zero": lambda v: v * jnp.copysign(1.0, pick(0.0, -0.0)),
    "captured array": lambda v: v * pick(TABLE, TABLE[::-1]),
    "power": lambda v: v ** pick(2, 3),
    "axis": lambda v: jnp.outer(v, TABLE).sum(pick(0, 1)),
    "permutation": lambda v: lax.transpose(jnp.outer(v, TABLE), pick((0, 1), (1, 0)))[0],
    "stride": lambda v: jnp.tile(v, 3)[pick(np.s_[0:5:2], np.s_[0:9:3])],
    "padding": lambda v: lax.pad(v[:2], jnp.zeros((), v.dtype), [pick((0, 1, 0), (1, 0, 0))]),
    "contraction": lambda v: jnp.einsum(pick("ij,j", "ji,j"), np.triu(np.ones((3, 3))), v),
    "type": lambda v: (9 * v).astype(pick(jnp.int32, jnp.bool_)) + v,
    "direction": lambda v: lax.cumsum(v, reverse=pick(False, True)),
    "loop length": lambda v: lax.fori_loop(0, pick(3, 4), lambda _, v: v / 2 + 1, v),
    "branches": lambda v: lax.cond(v[0] < 99, pick(jnp.sin, jnp.cos), pick(jnp.cos, jnp.sin), v),
    "random key": lambda v: v + jax.random.uniform(jax.random.key(pick(0, 1)), (3,), jnp.float32),
    "inner jit": cached_helper,
    "loop body": lambda v: lax.scan(cached_body, v, length=3)[0],
}


@pytest.fixture(autouse=True)
def _first_version():
    NOW["k"] = 0


def truth(function, v):
    with jax.enable_x64(True), jax.disable_jit():
        return np.asarray(function(jnp.asarray(v)))


@pytest.mark.parametrize("seed", range(len(CHANGES)))
def test_programs_that_differ_in_one_place_are_told_apart(seed):
    """A random program with one change somewhere in it, as a plant that is made twice."""
    rng = np.random.default_rng(seed)
    weights = rng.normal(size=(3, 3, 3))
    stages = [lambda v, W=W: v + jnp.tanh(W @ v) for W in weights]
    stages.insert(rng.integers(4), list(CHANGES.values())[seed])

    def f(x, u, p):
        for stage in stages:
            x = stage(x)
        return x

    x, plants, expected = rng.normal(size=3), [], []
    for NOW["k"] in (0, 1, 0):
        plants.append(dc.discrete(f, dt=1, states=3, inputs=1))
        expected.append(truth(lambda x: f(x, None, None), x))
    NOW["k"] = 1
    assert np.abs(expected[0] - expected[1]).max() > 1e-5
    for plant, wanted in zip(plants, expected, strict=True):
        np.testing.assert_allclose(plant.step(x, 0), wanted, 1e-12)
    single = jax.jit(plants[0].step)(jnp.float32(x), jnp.zeros(1))
    np.testing.assert_allclose(single, expected[0], 1e-4, 1e-5)
    assert jax.tree.structure(plants[0]) == jax.tree.structure(plants[2])


class Module(eqx.Module):
    gain: jax.Array

    def __call__(self, y):
        return -self.gain * pick(*jnp.unstack(y))


class Plain:
    def init(self, y):
        return 0

    def step(self, state, y, reference=None):
        error = pick(y[0], y[1]) if reference is None else y[0] - pick(1, 2) * reference[0]
        return state + y[:1], -error + 0 * state


def law(y):
    return -pick(y[0], y[1])


@pytest.mark.parametrize(
    "policy",
    [law, Module(jnp.ones(1)), Plain(), dc.WithDerivative(law, np.zeros((1, 2)), dt=0.02)],
    ids=["function", "module", "object", "wrapped"],
)
def test_a_policy_is_read_again_at_each_call(policy):
    task = balancing(cost=lambda x, u: u @ u, horizon=1)
    program = dc.compile(task, policy)
    for NOW["k"], u in enumerate((-1, -2)):
        assert dc.simulate(task.plant, policy, [1, 2], steps=1).u[0] == pytest.approx(u)
        assert program.cost(policy, [[1, 2]]) == pytest.approx(u**2)
        assert program.value_and_grad(policy, [[1, 2]])[0] == pytest.approx(u**2)


def test_a_change_that_only_a_reference_meets():
    policy = Plain()
    for NOW["k"] in (0, 1):
        run = dc.simulate(pendulum(), policy, [0, 0], steps=1, reference=[1, 0])
        assert run.u[0] == 1 + NOW["k"]


def test_a_state_that_starts_as_a_whole_number_is_not_rounded():
    class Summing(Plain):
        def step(self, state, y):
            return state + y[:1], state

    plant = dc.discrete(lambda x, u, p: x, dt=1, states=1, inputs=1)
    np.testing.assert_allclose(dc.simulate(plant, Summing(), [0.25], steps=3).u.T, [[0, 0.25, 0.5]])


def test_costs_starts_outputs_and_encoders_are_snapshots():
    cost = lambda x, u: pick(x[0], x[1]) ** 2 + u @ u
    start = lambda key: jnp.array(pick([0.1, 0.2], [0.3, 0.4]))
    output = lambda x, u, p: jnp.stack([pick(*x), pick(*x[::-1])])
    encoder, made = Module(jnp.ones(2)), []
    for NOW["k"] in (0, 1):
        task = balancing(pendulum(output=output), cost=cost, start=start, horizon=1)
        made.append((task, UserFunction.of(encoder, "encoder", [np.zeros(2)])))
    for (task, own), total, y in zip(made, (0.01, 0.16), (1, 2), strict=True):
        assert dc.evaluate(task, lambda y: 0.0, episodes=2).cost == pytest.approx(total)
        assert task.plant.observe([1, 2])[0] == -own(jnp.array([1.0, 2]), dtype=float)[0] == y


def test_arrays_that_change_in_place_do_not_reach_a_plant():
    A, module = np.eye(2), Module(np.ones(2))
    inner = jax.jit(lambda x: (A * x[None]).sum(1))
    f = lambda x, u, p: A @ x + inner(x)
    first = dc.discrete(f, dt=1, states=2, inputs=1)
    own = UserFunction.of(module, "f", [np.zeros(2)])
    A *= 3
    module.gain[:] = 5
    second = dc.discrete(f, dt=1, states=2, inputs=1)
    for plant, factor in ((first, 2), (second, 6)):
        np.testing.assert_allclose(plant.step([1, 1], 0), factor)
        np.testing.assert_allclose(jax.jit(plant.step)(jnp.ones(2), jnp.zeros(1)), factor)
    np.testing.assert_allclose(own(jnp.ones(2), dtype=float), -1)


def test_a_function_that_the_user_has_run_in_float32_keeps_its_digits():
    third = np.full(2, 1 / 3)
    f = jax.jit(lambda x, u, p: third * x)
    f(jnp.ones(2), None, None)
    assert (dc.discrete(f, dt=1, states=2, inputs=1).step([1, 1], 0) == 1 / 3).all()
    np.testing.assert_allclose(f(jnp.ones(2), 0, None), third, 1e-6)


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_custom_derivative_rules_are_part_of_the_snapshot(mode):
    if mode == "forward":
        same = jax.custom_jvp(lambda x: x)
        same.defjvp(lambda x, t: (x[0], pick(2, 3) * t[0]))
    else:
        same = jax.custom_vjp(lambda x: x)
        same.defvjp(lambda x: (x, None), lambda _, t: (pick(2, 3) * t,))
    f, plants = lambda x, u, p: same(x) + u, []
    for NOW["k"] in (0, 1):
        plants.append(dc.discrete(f, dt=1, states=1, inputs=1))
    assert [dc.linearize(plant, 0, 0).A.item() for plant in plants] == [2, 3]


def test_parameters_of_a_new_kind_are_traced_unless_the_code_has_changed():
    f = lambda x, u, p: pick(1, 2) * (jnp.sum(p["a"]) * x if p["on"] else x)
    plant = dc.discrete(f, dt=1, states=1, inputs=1, params={"a": 2.0, "on": True})
    assert plant.replace(params={"a": [2.0, 3.0]}).step(1, 0) == 5
    assert plant.replace(params={"on": False}).step(1, 0) == 1
    NOW["k"] = 1
    assert plant.replace(params={"a": 4.0}).step(1, 0) == 4
    with pytest.raises(dc.InputError, match="has changed since"):
        plant.replace(params={"on": False})


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda a: pickle.loads(pickle.dumps(a))])
def test_copies_act_as_the_original(clone):
    task = balancing(cost=lambda x, u: pick(1, 2) * x @ x + u @ u, horizon=5)
    policies = [POLICIES[name]() for name in ("observer", "derivative", "pid", "lqg")]
    policies += [dc.LatentLQR(task, encoder=lambda y: pick(y, -y)), dc.MPC(task, horizon=2)]
    cost = dc.evaluate(task, policies[2], episodes=2).cost
    NOW["k"], y = 1, np.array([0.1, 0.0])
    assert dc.evaluate(clone(task), policies[2], episodes=2).cost == cost
    for policy in [*policies, dc.WithDerivative(Plain(), [[1.0, 0]], dt=0.02)]:
        other = clone(policy)
        assert other.step(other.init(y), y)[1] == policy.step(policy.init(y), y)[1]


def test_a_pickle_in_another_process_is_the_same_plant_or_an_error(tmp_path):
    gain = 2.0
    f = lambda x, u, p: gain * x
    stale = dc.discrete(f, dt=1, states=1, inputs=1)
    gain = 3.0
    task = dc.Task(dc.discrete(f, dt=1, states=1, inputs=1), cost=lambda x, u: x @ x, horizon=2)
    (tmp_path / "both").write_bytes(pickle.dumps((task, stale)))
    script = """import pickle, sys
task, stale = pickle.load(open(sys.argv[1], "rb"))
print(task.plant.step(1, 0))
stale.step(1, 0)"""
    done = subprocess.run([sys.executable, "-c", script, tmp_path / "both"], capture_output=True)
    assert done.stdout.strip() == b"[3.]" and b"no longer does what it did" in done.stderr


def _root(x):
    solver = optimistix.Newton(1e-6, 1e-6)
    return optimistix.root_find(lambda y, x: y + y**3 - x - x**3, solver, 0.9 * x, x).value


def _printed(x):
    jax.debug.print("", ordered=False)
    return x


def _integrated(x):
    term = diffrax.ODETerm(lambda t, y, x: x)
    return diffrax.diffeqsolve(term, diffrax.Euler(), 0, 1, 0.5, 0 * x, x).ys[0]


IDENTITIES = {
    "error_if": lambda x: eqx.error_if(x, jnp.abs(x).max() > 1e6, "too far"),
    "optimistix": _root,
    "lineax": lambda x: (
        lineax.linear_solve(lineax.MatrixLinearOperator(jnp.diag(1 + x**2)), x + x**3).value
    ),
    "print": _printed,
    "diffeqsolve": _integrated,
    "callback": lambda x: jax.pure_callback(np.asarray, x, x, vmap_method="broadcast_all"),
}


@pytest.mark.parametrize("name", IDENTITIES)
def test_what_runs_under_vmap_and_scan_runs_here(name):
    f = lambda x, u, p: 0.9 * IDENTITIES[name](x) + u
    task = dc.Task(dc.discrete(f, dt=1, states=1, inputs=1), cost=quadratic, start=[1], horizon=4)
    total = lambda k: (1 + 0.1 * k**2) * sum((0.9 - k) ** (2 * i) for i in range(4))
    policy = dc.PID(0.4, dt=1)
    assert dc.evaluate(task, policy, episodes=3).cost == pytest.approx(total(0.4), rel=1e-5)
    assert dc.margins(task, policy).spectral_radius == pytest.approx(0.5, rel=1e-5)
    slope = dc.compile(task, policy).value_and_grad(policy, np.ones((3, 1)))[1].kp
    assert slope == pytest.approx(differences(total, 0.4), rel=2e-3)


def test_an_implicit_solver_runs_in_rollouts():
    f = lambda x, u, p: u - x
    plant = dc.continuous(f, dt=0.1, states=1, inputs=1, solver=diffrax.Kvaerno3())
    task = dc.Task(plant, cost=quadratic, start=[1], horizon=4)
    found = dc.evaluate(task, lambda y: 0 * y, episodes=2).cost
    assert found == pytest.approx(np.exp(-0.2 * np.arange(4)).sum(), rel=1e-3)


def test_a_users_own_check_still_fires():
    f = lambda x, u, p: 10 * eqx.error_if(x, x[0] > 50, "too far")
    with pytest.raises(Exception, match="too far"):
        dc.simulate(dc.discrete(f, dt=1, states=1, inputs=1), lambda y: y, [1], steps=4)


def test_compiled_code_is_freed_before_the_maps_run_out(monkeypatch):
    if not (share := code_limit.share_of_maps()):
        pytest.skip("this system has no limit on memory maps")
    jax.clear_caches()
    share = code_limit.share_of_maps()
    monkeypatch.setattr(code_limit, "_INTERVAL", 0)

    def growth():
        for _ in range(12):
            gain = np.random.default_rng().random()
            plant = dc.discrete(lambda x, u, p, k=gain: k * x, dt=1, states=1, inputs=1)
            assert dc.simulate(plant, np.zeros((1, 1)), [1]).x[1] == pytest.approx(gain)
        return code_limit.share_of_maps() - share

    unlimited = growth()
    monkeypatch.setattr(code_limit, "_SHARE", share + unlimited / 4)
    assert growth() < unlimited / 2
