"""Direct control, from the logs of a real loop to a loop round the true plant."""

import jax.numpy as jnp
import numpy as np
import pytest

import dcontrol as dc
from tests.common import pendulum

# It is unstable, and its rate is not measured, so the imitation needs the model's filter.
PLANT = pendulum(dt=0.05, outputs=("angle",), sensor_noise=0.001, input_limits=(-12, 12))
STARTS = np.array([[0.15, 0], [-0.15, 0], [0, 0.5], [0.05, -0.5]])
# A PD law, whose bias holds the pendulum at a slant that only the logs can tell of.
TEACHER = dc.WithDerivative(lambda y: 1.5 - 25 * jnp.sin(y), 6.0, dt=PLANT.dt)


@pytest.fixture(scope="module")
def imitation():
    """The logs hold the teacher's inputs plus the pushes without which no model can be fitted."""
    rng, logs = np.random.default_rng(0), []
    for seed, x0 in enumerate(rng.uniform([-0.2, -0.7], [0.3, 0.7], (30, 2))):
        push = rng.normal(0, 0.5, (40, 1))
        run = dc.simulate(PLANT, TEACHER, x0, steps=40, disturbance=push, seed=seed)
        names = {"inputs": PLANT.inputs, "outputs": PLANT.outputs}
        logs.append(dc.Log(run.u + push, run.y, dt=PLANT.dt, **names))
    return dc.DirectControl(dc.identify(logs, model="linear", states=2, input_limits=(-12, 12)))


def test_it_balances_the_true_plant_where_its_teacher_did(imitation):
    wanted = dc.simulate(PLANT, TEACHER, STARTS, steps=100).x[..., 0]
    angle = dc.simulate(PLANT, imitation, STARTS, steps=100).x[..., 0]
    assert wanted[:, -1].min() > 0.09
    np.testing.assert_allclose(angle[:, 50:], wanted[:, 50:], atol=0.01)
    np.testing.assert_allclose(angle, wanted, atol=0.04)


def test_it_needs_a_model_and_takes_no_reference(imitation):
    with pytest.raises(dc.InputError, match=r"dc\.identify"):
        dc.DirectControl(PLANT)
    with pytest.raises(dc.InputError, match="reference"):
        imitation.step(imitation.init([0.0]), [0.0], [0.1])
