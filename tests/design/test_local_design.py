"""The design at a task's goal is one and the same, for each policy and under transformations."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dcontrol as dc
from dcontrol.design.tolerance import settling
from plants import cartpole
from tests.common import balancing, differences, linear_plant, pendulum

A, B = np.array([[0.99, 0.1], [0.0, 0.9]]), np.array([[0.005, 0.02], [0.1, -0.03]])


def sampled(B=B[:, :1], C=None, **options):
    return linear_plant(A, B, C, dt=0.1, discrete=True, **options)


def swing_up():
    task = cartpole.positions_task()
    plant = task.plant.with_integrator(dataclasses.replace(task.plant.integrator, substeps=2))
    return dc.Task(plant, cost=cartpole.cost, start=task.start.function, horizon=task.horizon)


def set_point():
    cost = lambda y, u, r: (y[0] - r[0]) ** 2 + 0.1 * u @ u
    plant = sampled(B, [[1, 1], [0, 1]], delay=0.1, sensor_noise=0.01)
    return balancing(plant, cost=None, output_cost=cost, references={"y0": (0, 1)}, horizon=40)


def squared(estimator):
    return [M @ M.T for M in (estimator.process, estimator.first_root)]


@pytest.mark.parametrize("make", [swing_up, set_point])
def test_mpc_has_the_scales_of_a_latent_lqr_eagerly_and_under_jit(make, x64):
    task = make()
    scaling, eager = dc.LatentLQR(task).scaling, dc.MPC(task, horizon=3)
    traced = jax.jit(lambda task: dc.MPC(task, horizon=3))(task)
    for mpc in (eager, traced):
        np.testing.assert_allclose(mpc.regulator.u_scale, scaling.u_scale, 1e-8)
        np.testing.assert_allclose(mpc.regulator.y_scale, scaling.y_scale, 1e-8)

    def numbers(mpc):
        own = mpc.regulator
        return own.x_scale, own.K, own.moves @ own.held, *squared(mpc.estimator)

    for found, wanted in zip(numbers(traced), numbers(eager), strict=True):
        np.testing.assert_allclose(found, wanted, 1e-6, 1e-9)


def test_the_tolerance_is_the_same_under_jit():
    """With noise, and a slow mode that the cost ignores."""
    plant = sampled(C=[[1, 0]], sensor_noise=0.01, process_noise=0.002)
    task = balancing(plant, cost=lambda x, u: x[1] ** 2 + u @ u, horizon=40)
    traced = jax.jit(lambda task: settling(task).tolerance)(task)
    np.testing.assert_allclose(traced, settling(task).tolerance, 1e-3)


def test_the_filter_and_the_regulator_have_their_derivative(x64):
    """With a delay, and a cost that is not convex: neither has distinct eigenvalues."""

    def summary(p):
        plant = pendulum(dt=0.1, substeps=1, delay=0.2, outputs=("angle",), sensor_noise=0.01)
        cost = lambda x, u: p[1] * x[0] ** 2 + x[0] * x[1] + 0.1 * u @ u
        task = balancing(plant.replace(params={"length": p[0]}), cost=cost, horizon=20)
        mpc = dc.MPC(task, horizon=2, offset_free=True)
        own = mpc.regulator
        parts = (own.x_scale, own.P, own.moves @ own.held, *squared(mpc.estimator))
        return sum(jnp.log(jnp.sum(part**2)) for part in parts)

    at = np.array([1.0, 2.0])
    np.testing.assert_allclose(jax.jit(jax.grad(summary))(at), differences(summary, at, 1e-5), 1e-5)


def test_mpc_keeps_its_limits_far_outside_the_tasks_starts():
    task = balancing(pendulum(dt=0.05, substeps=1), start=dc.uniform([-2e-3] * 2, [2e-3] * 2))
    mpc, scaling = (
        dc.MPC(task, horizon=20, limits={"rate": (-0.1, 0.1)}),
        dc.LatentLQR(task).scaling,
    )
    np.testing.assert_allclose(mpc.regulator.y_scale, scaling.y_scale * 6 / scaling.u_scale)
    assert np.abs(dc.simulate(task.plant, mpc, [0.4, 0], steps=30).x[:, 1]).max() < 0.1001


def test_mpc_holds_the_output_that_its_cost_weighs():
    plant = sampled(C=[[1, 1], [0, 1]])
    task = dc.Task(plant, output_cost=lambda y, u, r: (y[0] - r[0]) ** 2 + u @ u, horizon=60)
    held = dc.MPC(task, horizon=3).regulator.held
    assert abs(held[0, 1]) < 1e-3 * abs(held[0, 0])


def test_mpc_estimates_offsets_beside_an_integrator_that_no_sensor_shows():
    plant = linear_plant([[0.9, 0], [0.1, 1]], [[0.2], [0]], [[1, 0]], dt=1, discrete=True)
    task = dc.Task(plant, output_cost=lambda y, u, r: (y[0] - r[0]) ** 2 + u @ u, horizon=60)
    run = dc.simulate(plant, dc.MPC(task, horizon=5), [0, 0], steps=200, disturbance=0.3)
    assert abs(run.y[-1, 0]) < 1e-4
