import jax.monitoring
import numpy as np
import pytest

import dcontrol as dc
from tests.common import balancing, linear_plant


def test_new_numbers_compile_nothing():
    def calls(number):
        plant = dc.discrete(step, dt=0.1, states=2, inputs=1, params={"gain": number})
        task, x = balancing(plant, start=dc.uniform([-number] * 2, number)), [number, 0]
        system = dc.linearize(plant, dc.trim(plant, fix={"x0": number}).x, [0])
        policy = dc.lqr(system, number * np.eye(2), 1).policy(task.goal)
        run = dc.simulate(plant, policy, x, steps=5, seed=int(10 * number))
        dc.filter_states(plant, (run.u, run.y), sensor_noise=number)
        mpc = dc.MPC(task, horizon=3)
        mpc.step(mpc.init(x), plant.step(x, [number]))

    def step(x, u, p):
        return x + 0.1 * jax.numpy.array([x[1], p["gain"] * u[0]])

    compiled = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            compiled.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        calls(0.5)
        assert compiled
        compiled.clear()
        calls(0.7)
        assert not compiled
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def test_what_cannot_fit_in_memory_is_refused_with_the_estimate():
    task = balancing(linear_plant(np.eye(2) / 2, [[0], [1]], dt=1, discrete=True))
    for call in (
        lambda: dc.simulate(task.plant, lambda y: -y[1:], [1, 0], steps=10**12),
        lambda: dc.evaluate(task, lambda y: -y[1:], episodes=10**10),
        lambda: dc.MPC(task, horizon=10**11),
    ):
        with pytest.raises(dc.InputError, match=r"about [\d,]+ GB"):
            call()
