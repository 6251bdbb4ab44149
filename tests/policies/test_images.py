import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import dcontrol as dc
from dcontrol.policies.vision.surrogate import Surrogate
from plants import pixel_pendulum


@pytest.fixture(scope="module")
def task():
    return pixel_pendulum.task(noise=0.05, distractor=True, size=12)


@pytest.fixture(scope="module")
def policy(task):
    return dc.LatentLQR(task)


def test_the_distractor_is_no_reading(task, policy):
    assert policy.scaling.outputs == ("angle",)
    assert Surrogate.of(task).distractors.tolist() == [False, False, True, True]
    np.testing.assert_allclose(policy.sensed(task.goal.y), 0, atol=1e-6)
    x = np.array([1e-3, 0, 1e-3, -1e-3])
    np.testing.assert_allclose(policy.sensed(task.plant.observe(x)), 1e-3, rtol=0.02)


def test_the_verdict_is_that_of_the_true_loop(task, policy):
    found = dc.margins(task, policy).local
    assert found.stable
    # The policy sees the plant through its extractor alone, so a weaker one lowers the gain.
    for factor, stable in [(1.05 * found.gain[0], True), (0.95 * found.gain[0], False)]:
        extractor = policy.extractor
        weaker = policy.with_extractor(
            type(extractor)(extractor.trunk, factor * extractor.top, extractor.signals)
        )
        assert dc.margins(task, weaker).stable == stable
    pixels = found.outputs
    assert tuple(pixel.name for pixel in pixels) == task.plant.outputs
    assert all(pixel.gain[0] < found.gain[0] for pixel in pixels)
    assert min(pixel.gain[1] for pixel in pixels) < np.inf


def test_it_is_saved_and_takes_a_picture_in_its_shape(task, policy, tmp_path):
    dc.save(policy, tmp_path / "policy.dcz")
    loaded, y = dc.load(tmp_path / "policy.dcz"), task.plant.observe([0.02, 0, 0.1, 0])
    state, u = policy.step(policy.init(y), y)
    np.testing.assert_array_equal(loaded.step(loaded.init(y), y.reshape(12, 12))[1], u)
    np.testing.assert_allclose(u, -policy.K @ policy.latent(state), rtol=1e-4)
    with pytest.raises(dc.InputError, match="144 outputs"):
        policy.init(y[:-1])


def test_the_noise_of_many_sensors_is_white_and_normal(task):
    path = dc.simulate(task.plant, np.zeros((50, 1)), np.zeros((20, 4)))
    clean = jax.vmap(jax.vmap(task.plant.observe))(jnp.asarray(path.x[:, :-1]))
    noise = np.asarray(path.y - clean) / 0.05
    assert scipy.stats.kstest(noise.ravel(), "norm").pvalue > 1e-3
    for axis in range(3):
        assert abs(np.mean(noise * np.roll(noise, 1, axis))) < 4 / noise.size**0.5
    assert np.linalg.norm(noise.reshape(1000, -1), 2) < 1.05 * (1000**0.5 + 12)


def test_no_array_has_a_row_and_a_column_for_each_output():
    mixing = np.random.default_rng(0).normal(size=(4000, 1))
    tracemalloc.start()
    plant = dc.discrete(
        lambda x, u, p: 1.1 * x + u, dt=1, states=1, inputs=1, output=lambda x, u, p: mixing @ x
    )
    task = dc.Task(plant, cost=lambda x, u: x @ x + u @ u, start=dc.uniform(-1, 1), horizon=20)
    assert dc.margins(task, dc.LatentLQR(task)).stable
    observer = dc.LatentLQR(task, encoder=dc.encoders.Observer())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 4000**2 / 2
    path = dc.simulate(plant, observer, [0.0], steps=40, reference=0.5 * mixing[:, 0])
    np.testing.assert_allclose(path.x[-1], 0.5, atol=1e-3)


def test_what_cannot_work_is_refused(task):
    with pytest.raises(dc.InputError, match="1024 pixels"):
        dc.LatentLQR(task, encoder=dc.encoders.Image((32, 32)))
    hard = lambda x, u, p: 1.0 * (x[0] > np.linspace(-1, 1, 100))
    plant = dc.discrete(lambda x, u, p: x + u, dt=1, states=1, inputs=1, output=hard)
    with pytest.raises(dc.InputError, match="soft edges"):
        dc.LatentLQR(dc.Task(plant, cost=lambda x, u: x @ x, horizon=5))


def test_training_teaches_the_extractor_to_see_beyond_the_goal():
    spot = lambda x, u, p: jnp.exp(-(((np.linspace(-2, 2, 80) - x[0]) / 0.15) ** 2))
    plant = dc.discrete(lambda x, u, p: 1.1 * x + u, dt=1, states=1, inputs=1, output=spot)
    task = dc.Task(plant, cost=lambda x, u: x @ x + u @ u, start=dc.uniform(-1, 1), horizon=8)
    start = dc.LatentLQR(task, encoder=dc.encoders.Image(hidden=[16]), latent=1, hidden=[4])
    run = dc.train(task, start, effort=0.2, stabilize=False, progress=False)
    best = dc.dare([[1.1]], [[1.0]], [[1.0]], [[1.0]]).P[0, 0] / 3
    assert run.margins.stable
    assert run.evaluation.cost < 1.1 * best
    assert abs(start.sensed(plant.observe([0.8]))[0] - 0.8) > 0.3
    assert abs(run.policy.sensed(plant.observe([0.8]))[0] - 0.8) < 0.1
