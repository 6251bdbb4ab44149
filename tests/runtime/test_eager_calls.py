import re
from unittest import mock

import equinox as eqx
import jax.monitoring
import numpy as np
import pytest

import dcontrol as dc
from dcontrol.compiler.kernel import Kernel
from tests.common import balancing, linear_plant, pendulum, quadratic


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


def test_products_of_matrices_ask_for_full_precision():
    """A GPU rounds the factors of any other to 10 bits."""
    rng = np.random.default_rng(0)
    A, B = rng.normal(size=(14, 14)) / 9, rng.normal(size=(14, 2))
    task = dc.Task(
        linear_plant(A, B, dt=1, discrete=True), cost=quadratic, horizon=3, start=np.ones(14)
    )
    latent, x = dc.LatentLQR(task), np.ones((2, 14), np.float32)
    network = eqx.nn.MLP(14, 2, 16, 1, key=jax.random.key(0))
    program, mpc = dc.compile(task, latent), dc.MPC(task, horizon=2)
    pid, eye = dc.PID(np.ones((2, 14)), dt=1), np.eye(14)
    for call in (
        lambda x: program.value_and_grad(latent, x),
        lambda x: program.value_and_grad(network, x),
        lambda x: [policy.step(policy.init(x[0]), x[0]) for policy in (latent, pid, mpc)],
        jax.grad(lambda x: dc.simulate(task.plant, pid, x, steps=2).x.sum()),
        jax.grad(lambda x: dc.margin_loss(task.plant, dc.PID(x, dt=1), disk=1)),
        jax.grad(lambda x: dc.lqr(dc.StateSpace(A, x.T, eye, dt=1), eye, eye[:2, :2]).K.sum()),
        jax.grad(lambda x: dc.lqg(dc.StateSpace(A, x.T, B.T, dt=1), *[eye, eye[:2, :2]] * 2).cost),
        jax.grad(lambda x: dc.StateSpace(A / 2, x.T, B.T, dt=1).feedback(0.01).h2_norm()),
        jax.grad(lambda x: dc.StateSpace(A, x.T, B.T).sample(0.1).B.sum()),
        jax.grad(lambda x: dc.StateSpace(A / 2, x.T, B.T, dt=1).hinf_norm()),
        jax.grad(lambda x: dc.filter_states(task.plant, (x[:, :2], x), sensor_noise=1).x.sum()),
        jax.grad(lambda x: dc.linearize(pendulum(), x[0, :2], x[1, :1]).A.sum()),
    ):
        with mock.patch.object(Kernel, "graph_or_obstacle", lambda _: "as on a GPU"):
            products = re.findall(r"stablehlo.dot_general.*", jax.jit(call).lower(x).as_text())
        assert products and all("HIGHEST" in line for line in products)
