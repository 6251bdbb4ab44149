"""After a reading that is not finite, Python policies hold as their C does."""

import numpy as np
import pytest

import dcontrol as dc
from tests.common import POLICIES, balancing, pendulum
from tests.export.harness import Controller, needs_cc

ALL = POLICIES | {
    "mlp": lambda: dc.MLP(balancing(), hidden=(3,)),
    "biased": lambda: dc.PID([[2, 0]], [[1, 0]], dt=0.02, bias=1.5),
    "own": lambda: dc.WithDerivative(lambda y: -y[:1] - y[1:], [[0.1, 0]], dt=0.02),
}
NAN = np.nan
STEPS = [
    ([NAN, 0], {}),
    ([0.1, 0], {}),
    ([0.09, -0.1], {}),
    ([0.08, np.inf], {}),
    ([0.08, -0.1], {"reference": [NAN, 0]}),
    ([0.08, -0.1], {"applied": [NAN]}),
    ([0.07, -0.1], {}),
]


@needs_cc
@pytest.mark.parametrize("name", ALL)
def test_python_and_c_ride_out_faults_alike(name, tmp_path):
    policy = ALL[name]()
    controller, state, inputs = Controller(policy, tmp_path), policy.init(STEPS[0][0]), []
    controller.init(STEPS[0][0])
    for y, extras in STEPS:
        state, u = policy.step(state, y, **extras)
        np.testing.assert_allclose(u, controller.step(y, **extras), atol=1e-4)
        inputs.append(float(u[0]))
    assert inputs[2] == inputs[3] == inputs[4] == inputs[5] != inputs[6]


def test_latent_mpc_holds_too():
    policy = dc.LatentMPC(POLICIES["observer"](), horizon=3)
    state, u = policy.step(policy.init([NAN, 0]), [0.1, 0])
    after, held = policy.step(state, [NAN, 0])
    assert held == u and np.isfinite(u) and state.ok
    assert policy.step(after, [0.1, 0.1])[1] == policy.step(state, [0.1, 0.1])[1]


def test_a_simulation_does_not_hide_a_fault():
    plant = pendulum(output=lambda x, u, p: x / (x[0] > 0.05))
    assert not dc.simulate(plant, POLICIES["pid"](), [0.1, 0], steps=99).ok
