import sys

import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import dcontrol as dc
from plants import pendulum


def drifting(**options):
    step = lambda x, u, p: p["a"] * x + u
    return dc.discrete(step, dt=0.5, states=1, inputs=1, params={"a": 0.5}, **options)


def held(plant, **options):
    return dc.Task(plant, **{"cost": lambda x, u: x @ x, "start": [1.0], "horizon": 5} | options)


@pytest.mark.filterwarnings("ignore:.*Box.*space")
def test_the_pendulum_is_gymnasiums_own():
    ours, theirs = dc.to_gymnasium(pendulum.task()), gymnasium.make("Pendulum-v1")
    check_env(ours, skip_render_check=True)
    theirs.reset(seed=0)
    ours.reset(options={"x0": theirs.unwrapped.state})
    for u in np.random.default_rng(0).uniform(-3, 3, (200, 1)):
        mine, wanted = ours.step(u), theirs.step(u)
        np.testing.assert_allclose(np.hstack(mine[:2]), np.hstack(wanted[:2]), atol=1e-5)
        assert mine[2:4] == wanted[2:4]
    assert mine[2:4] == (False, True)


def test_delay_and_feedthrough_are_those_of_simulate():
    plant, inputs = drifting(delay=1.0, output=lambda x, u, p: x + 2 * u), np.arange(5.0)[:, None]
    env = dc.to_gymnasium(held(plant))
    seen = [env.reset()[0]] + [env.step(u)[0] for u in inputs[:-1]]
    np.testing.assert_allclose(seen, dc.simulate(plant, inputs, [1.0]).y, atol=1e-6)


def test_noise_has_its_size():
    env = dc.to_gymnasium(held(drifting(process_noise=0.3, sensor_noise=0.1), horizon=2000))
    env.reset(seed=0)
    steps = [env.step([0.0]) for _ in range(2000)]
    y, x = np.array([[each[0][0], each[4]["state"][0]] for each in steps]).T
    np.testing.assert_allclose([np.std(x[1:] - 0.5 * x[:-1]), np.std(y - x)], [0.3, 0.1], rtol=0.06)


def test_each_episode_draws_its_parameters_and_its_reference():
    cost = lambda y, u, reference: jnp.sum((y - reference) ** 2)
    task = held(drifting(), cost=None, output_cost=cost, references=(2, 3), vary={"a": (0.2, 0.8)})
    env, rows = dc.to_gymnasium(task), []
    for seed in range(30):
        wanted = env.reset(seed=seed)[0][1]
        (a, still), reward, *_ = env.step([0.0])
        assert still == wanted and reward == pytest.approx(-((1 - wanted) ** 2), rel=1e-5)
        rows.append((a, wanted))
    np.testing.assert_allclose(np.quantile(rows, [0, 1], 0), [[0.2, 2], [0.8, 3]], atol=0.15)


def test_termination_is_not_truncation():
    task = held(drifting().replace(params={"a": 1e5}))
    for env, length in ((dc.to_gymnasium(task), 3), (dc.to_gymnasium(task, terminate=np.any), 1)):
        with pytest.raises(dc.InputError, match="reset"):
            env.step([0.0])
        env.reset()
        ends = [env.step([0.0])[2:4] for _ in range(length)]
        assert ends == [(False, False)] * (length - 1) + [(True, False)]


def test_collected_rows_line_up():
    logs = dc.collect("Pendulum-v1", steps=450, seed=1)
    assert [len(log) for log in logs] == [200, 200, 50] and logs[0].dt == 0.05
    (cos, sin, rate), u = logs[0].y.T, logs[0].u[:, 0]
    cost = np.arctan2(sin, cos) ** 2 + 0.1 * rate**2 + 0.001 * u**2
    np.testing.assert_allclose(logs[0].cost, cost, atol=1e-4)
    later = np.clip(rate + 0.05 * (15 * sin + 3 * u), -8, 8)
    np.testing.assert_allclose(rate[1:], later[:-1], atol=1e-5)
    assert -2 <= u.min() < -1.8 < 1.8 < u.max() <= 2 and logs[0].y[0, 0] != logs[1].y[0, 0]
    np.testing.assert_array_equal(dc.collect("Pendulum-v1", steps=450, seed=1)[2].y, logs[2].y)


def test_a_policy_collects_as_it_simulates():
    plant = drifting()
    env, pid = dc.to_gymnasium(held(plant)), dc.PID(0.2, 0.3, 0.05, dt=0.5)
    for policy in (pid, lambda y: -0.3 * y):
        wanted = dc.simulate(plant, policy, [1.0], steps=5).u
        for log in dc.collect(env, policy, steps=10, noise=0):
            np.testing.assert_allclose(log.u, wanted, atol=1e-6)
    logs = dc.collect(env, lambda y: -0.3 * y, steps=1500, noise=0.4)
    assert np.std([log.u + 0.3 * log.y for log in logs]) == pytest.approx(0.4, rel=0.07)


def test_what_cannot_be_collected(monkeypatch):
    for message, arguments in (
        ("continuous actions", ["CartPole-v1"]),
        ("cannot make", ["Nothing-v0"]),
        ("to_gymnasium", [held(drifting())]),
        ("made for dt", ["Pendulum-v1", dc.PID(1, 0, 0, dt=1.0)]),
        ("1 finite inputs", ["Pendulum-v1", lambda y: y]),
    ):
        with pytest.raises(dc.InputError, match=message):
            dc.collect(*arguments)
    monkeypatch.setitem(sys.modules, "gymnasium", None)
    with pytest.raises(dc.InputError, match="extra `gymnasium`"):
        dc.to_gymnasium(held(drifting()))
