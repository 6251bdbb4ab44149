import json

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import dcontrol as dc
from tests.common import balancing, pendulum

PLANT = pendulum()


def regulator():
    trim = dc.trim(PLANT)
    return dc.lqg(dc.linearize(PLANT, trim.x, trim.u), np.eye(2), 1, np.eye(2), np.eye(2)).policy(
        trim
    )


POLICIES = {
    "static": lambda: dc.LatentLQR(balancing(), integral=True, hidden=(3,), latent=4),
    "window": lambda: dc.LatentLQR(
        balancing(), encoder=dc.encoders.Window(2), hidden=(3,), latent=3
    ),
    "observer": lambda: dc.LatentLQR(
        balancing(), encoder=dc.encoders.Observer(), hidden=(3,), latent=3
    ),
    "derivative": lambda: dc.WithDerivative(dc.MLP(balancing(), hidden=(3,)), [[1.0, 0]], dt=0.02),
    "pid": lambda: dc.PID([[20, 0]], 0, [[5, 0]], dt=0.02, limits=(-6, np.inf), filter=0.1),
    "lqg": regulator,
}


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
