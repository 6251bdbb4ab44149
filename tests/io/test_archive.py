import json
import subprocess
import sys
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import dcontrol as dc
from tests.common import POLICIES, balancing, pendulum, quadratic, swing

PLANT = pendulum()


def inputs(policy):
    return dc.simulate(PLANT, policy, [0.2, 0], steps=10).u


@pytest.mark.parametrize("name", POLICIES)
def test_a_policy_comes_back_whole(name, tmp_path):
    policy = POLICIES[name]()
    dc.save(policy, tmp_path / "policy")
    loaded = dc.load(tmp_path / "policy")
    assert jax.tree.structure(loaded) == jax.tree.structure(policy)
    np.testing.assert_array_equal(inputs(loaded), inputs(policy))
    assert [path.name for path in tmp_path.iterdir()] == ["policy"]


@pytest.mark.parametrize("name", POLICIES)
def test_archives_of_format_1_still_give_their_inputs(name):
    folder = Path(__file__).parent / "archives/1"
    expected = json.loads((folder / "inputs.json").read_text())[name]
    np.testing.assert_allclose(inputs(dc.load(folder / f"{name}.dcz")), expected, 1e-6, 1e-9)


@pytest.mark.parametrize("name", ["image", "costs", "neural_costs", "latent_mpc", "direct", "mpc"])
def test_later_kinds_of_archive_in_format_1_still_give_their_inputs(name):
    folder = Path(__file__).parent / "archives/1"
    y, expected = json.loads((folder / "steps.json").read_text())[name]
    policy = dc.load(folder / f"{name}.dcz", function=lambda y, u, r: (y - r) @ (y - r) + u @ u)
    with jax.enable_x64(True):
        np.testing.assert_allclose(policy.step(policy.init(y), y)[1], expected, 1e-5, 1e-9)


def test_a_fitted_model_of_format_1_still_gives_its_outputs():
    folder = Path(__file__).parent / "archives/1"
    plant = dc.load(folder / "model.dcz").plant
    x, expected = json.loads((folder / "steps.json").read_text())["model"]
    np.testing.assert_allclose(plant.observe(plant.step(x, [0.3])), expected, 1e-10)


def test_a_users_module_is_passed_back_and_gets_its_arrays(tmp_path):
    network = lambda seed, width=4: eqx.nn.MLP(2, 3, width, 1, jnp.tanh, key=jax.random.key(seed))
    policy, path = dc.LatentLQR(balancing(), encoder=network(0)), tmp_path / "policy"
    dc.save(policy, path)
    np.testing.assert_array_equal(inputs(dc.load(path, function=network(1))), inputs(policy))
    with pytest.raises(dc.ArchiveError, match="Pass it back"):
        dc.load(path)
    with pytest.raises(dc.ArchiveError, match="`function` has the arrays"):
        dc.load(path, function=network(1, 5))


def test_damaged_and_foreign_files(tmp_path):
    path = tmp_path / "policy"
    dc.save(dc.PID(1, dt=1), path)
    good = path.read_bytes()
    header = json.dumps(
        {"a": {"dtype": "F64", "shape": [2**40], "data_offsets": [0, 2**43]}}
    ).encode()
    for data, message in (
        (good[:-3], "corrupt"),
        (good[:-1] + bytes([good[-1] ^ 1]), "checksum"),
        (good.replace(b"PID", b"MLP"), "checksum"),
        (good.replace(b'"dcontrol":"1"', b'"dcontrol":"9"'), "newer"),
        (len(header).to_bytes(8, "little") + header, "corrupt"),
        (b"", "corrupt"),
        (safetensors.numpy.save({"a": np.ones(1)}), "did not write it"),
    ):
        path.write_bytes(data)
        with pytest.raises(dc.ArchiveError, match=message):
            dc.load(path)
    with pytest.raises(dc.ArchiveError, match="Cannot read"):
        dc.load(tmp_path / "missing")


class Limited(eqx.Module):
    gain: jax.Array
    limit: float = 50.0
    sign: float = eqx.field(static=True, default=-1.0)

    def __call__(self, y):
        return jnp.clip(self.sign * self.gain @ y, -self.limit, self.limit)


class Integrating:
    def __init__(self, rate, channel=0):
        self.rate, self.channel = np.array([rate]), channel

    def init(self, y):
        return jnp.zeros(1)

    def step(self, state, y, reference=None):
        return state + self.rate * jnp.unstack(y)[self.channel], -state


def test_plain_numbers_among_a_modules_fields_come_back(tmp_path):
    dc.save(Limited(jnp.ones((1, 2)), 0.5), tmp_path / "a")
    loaded = dc.load(tmp_path / "a", function=Limited(jnp.zeros((1, 2))))
    assert loaded.limit == 0.5 and loaded(jnp.ones(2)) == -0.5


@pytest.mark.parametrize(
    ("make", "saved", "other"),
    [
        (lambda k: Limited(jnp.ones((1, 2)), sign=k), -1.0, -1.5),
        (lambda k: lambda y: jnp.minimum(y, k), 1e8, 1e9),
        (lambda k: lambda y: np.full((1, 100), k) @ y, 1.0, 2.0),
        (lambda i: lambda y: y[i], 0, -1),
        (lambda f: lambda y: f(y), jnp.tanh, jnp.sin),
        (Integrating, 0.1, 0.2),
        (lambda i: Integrating(0.1, i), 0, 1),
        (lambda k: dc.WithDerivative(Integrating(k), 0.1, dt=1), 0.1, 0.2),
    ],
)
def test_numbers_that_cannot_be_put_back_are_checked(make, saved, other, tmp_path):
    own = lambda policy: policy.policy.own if isinstance(policy, dc.WithDerivative) else policy
    dc.save(make(saved), tmp_path / "a")
    dc.load(tmp_path / "a", function=own(make(saved)))
    with pytest.raises(dc.ArchiveError, match=r"is not the .* that was saved"):
        dc.load(tmp_path / "a", function=own(make(other)))


def test_an_mpc_is_refused_another_cost(tmp_path):
    task = lambda weight: balancing(cost=lambda x, u: x @ x + weight * u @ u)
    dc.save(dc.MPC(task(0.1), horizon=2), tmp_path / "a")
    with pytest.raises(dc.ArchiveError, match=r"`cost`.*\[0.1\].*\[0.2\]"):
        dc.load(tmp_path / "a", function=task(0.2))


def test_a_users_code_in_format_1_is_passed_back():
    folder, y = Path(__file__).parent / "archives/1", jnp.array([0.1, -0.2])
    blank, task = Limited(jnp.zeros((1, 2))), balancing()
    assert dc.load(folder / "module.dcz", function=blank)(y) == pytest.approx(0.7)
    wrapped = dc.load(folder / "wrapped.dcz", function=Integrating(0.3))
    assert two_steps(wrapped) == pytest.approx([-0.03 + 0.05])
    encoded = dc.load(folder / "encoder.dcz", function=Limited(jnp.zeros((2, 2))))
    both = {"cost": quadratic, "dynamics": swing}
    planned = [dc.load(folder / "cost.dcz", function=own) for own in (task, both)]
    fresh = dc.LatentLQR(task, encoder=Limited(jnp.eye(2))), *[dc.MPC(task, horizon=3)] * 2
    for loaded, policy in zip((encoded, *planned), fresh, strict=True):
        assert two_steps(loaded) == pytest.approx(two_steps(policy), rel=1e-5)


class Halved(dc.Policy):
    inner: dc.Policy

    def init(self, y):
        return self.inner.init(y)

    def step(self, state, y):
        state, u = self.inner.step(state, y)
        return state, u / 2


def test_a_users_class_round_a_policy_of_ours_in_format_1_gets_its_arrays():
    path, y = Path(__file__).parent / "archives/1/holder.dcz", np.array([0.01, -0.02])
    loaded = dc.load(path, function=Halved(POLICIES["observer"]()))
    u = loaded.step(loaded.step(loaded.init(y), y)[0], y / 2)[1]
    assert u[0] == pytest.approx(-0.02617087, rel=1e-5)


def each_kind():
    """A policy of each stored kind that the files of format 1 lack, and what loading needs."""
    task, terminal = balancing(horizon=20), lambda x: 9 * x @ x
    encoder, weigh = Limited(jnp.eye(2), 7.0), lambda z, u: z @ z + u @ u
    return {name: (make, None) for name, make in POLICIES.items()} | {
        "mpc": (lambda: dc.MPC(task, horizon=3, terminal=terminal), [task, {"terminal": terminal}]),
        "inference": (lambda: dc.InferenceControl(task, horizon=3), task),
        "encoder": (lambda: dc.LatentLQR(task, encoder=encoder), Limited(jnp.ones((2, 2)))),
        "latent": (lambda: dc.LatentMPC(POLICIES["static"](), horizon=3, cost=weigh), weigh),
        "own": (lambda: Integrating(0.3), Integrating(0.3)),
    }


def two_steps(policy):
    y = np.array([0.1, -0.2])
    return np.ravel(policy.step(policy.step(policy.init(y), y)[0], y / 2)[1]).tolist()


def test_each_kind_acts_the_same_in_a_fresh_process(tmp_path):
    expected = {}
    for name, (make, _) in each_kind().items():
        dc.save(policy := make(), tmp_path / name)
        expected[name] = two_steps(policy)
    old = Path(__file__).parent / "archives/1"
    for name in ("image", "costs", "neural_costs", "direct", "model"):
        dc.save(dc.load(old / f"{name}.dcz"), tmp_path / name)
    script = f"""import json, jax, numpy as np, dcontrol as dc
from tests.io.test_archive import each_kind, two_steps
jax.config.update("jax_disable_most_optimizations", True)
load = lambda name, own=None: dc.load({str(tmp_path)!r} + "/" + name, function=own)
found = {{name: two_steps(load(name, own)) for name, (_, own) in each_kind().items()}}
steps = json.load(open({str(old / "steps.json")!r}))
with jax.enable_x64(True):
    for name in ("image", "costs", "neural_costs", "direct"):
        policy, y = load(name), np.array(steps[name][0])
        np.testing.assert_allclose(policy.step(policy.init(y), y)[1], steps[name][1], 1e-5, 1e-9)
plant, (x, y) = load("model").plant, steps["model"]
np.testing.assert_allclose(plant.observe(plant.step(x, [0.3])), y, 1e-10)
print(json.dumps(found))"""
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=root)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {k: pytest.approx(u, rel=1e-5) for k, u in expected.items()}
