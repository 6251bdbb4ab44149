import json
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import dcontrol as dc
from tests.common import POLICIES, balancing, pendulum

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
