"""Tested margins, against loops whose true limits are known, and against plain NumPy."""

import control
import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pytest

import dcontrol as dc
from tests.common import linear_plant, pendulum, quadratic


class Gain(eqx.Module):
    gain: np.ndarray

    def __call__(self, y):
        return -self.gain @ y


def integrator_task(**options):
    plant = dc.discrete(lambda x, u, p: x + 0.1 * u, dt=0.1, states=1, inputs=1, **options)
    return dc.Task(plant, cost=quadratic, start=dc.uniform(-1, 1), horizon=60)


def two_laws(y, xp=jnp):
    """A gain of 0.5 at the goal, and of 4 a thousandth of the starts' size away."""
    return -(0.5 + 3.5 * y**2 / (y**2 + 1e-6)) * y


def rests(law, gain, delay, x):
    line = [0.0] * delay
    for _ in range(4000):
        line.append(law(x, np))
        x = np.clip(x + 0.1 * gain * line.pop(0), -1e9, 1e9)
    return abs(x) < 1e-6


def test_a_thin_zone_with_a_law_of_its_own_earns_nothing():
    task = integrator_task()
    found = dc.margins(task, two_laws)
    assert found.local.gain[1] == pytest.approx(40) and found.local.delay > 3
    outer = dc.margins(task.plant, lambda y: -4 * y)
    assert found.gain[1] == pytest.approx(outer.gain[1], rel=0.04) and found.gain[1] <= 5
    assert 0.8 * outer.delay < found.delay < 1.1 * outer.delay
    assert (found.gain, found.delay) == found.tested[:2]
    for x in (0.01, 0.1, 1):
        assert rests(two_laws, found.gain[1], 0, x) and rests(
            two_laws, 1, int(found.delay / 0.1), x
        )
    assert not rests(two_laws, 1.05 * found.gain[1], 0, 1.0) and not rests(two_laws, 1, 4, 1.0)
    with pytest.raises(dc.MarginError, match=r"delay is 0\.3\d* as tested, and 3\.\d+ linearised"):
        found.require(delay=1)
    assert "linearised" in repr(found) and found.to_dict()["local"]["delay"] == found.local.delay


def test_a_plain_function_on_a_plant_has_no_scale_to_test_at():
    found = dc.margins(integrator_task().plant, two_laws)
    assert found.tested is None and found.gain == found.local.gain
    plant = pendulum()
    design = dc.lqr(dc.linearize(plant, [0, 0], [0]), np.eye(2), 1).policy(dc.trim(plant))
    assert dc.margins(plant, design).tested is None


def test_a_policy_that_knows_its_scales_is_tested_without_a_task():
    task = integrator_task()
    weak = dc.discrete(lambda x, u, p: x + 0.1 * u * (1 + 3 * x**2), dt=0.1, states=1, inputs=1)
    found = dc.margins(weak, dc.LatentLQR(task))
    assert found.gain[1] < 0.7 * found.local.gain[1]


def test_a_loop_that_cycles_from_the_tasks_starts_has_no_margin():
    found = dc.margins(integrator_task(), lambda y: -(5 + 20 * jnp.tanh(10 * y) ** 2) * jnp.tanh(y))
    assert found.stable and found.gain == (1, 1) and found.delay == 0
    assert "does not come to rest" in found.notes[-1]


def test_linear_loops_have_their_linearised_margins():
    rng = np.random.default_rng(0)
    plant = dc.discrete(
        lambda x, u, p: p["A"] @ x + p["B"] @ u,
        dt=0.1,
        states=4,
        inputs=2,
        params={"A": np.eye(4) / 2, "B": np.ones((4, 2))},
    )
    for _ in range(25):
        step = 10 ** rng.uniform(-2, 0)
        A, B = np.eye(4) + step * rng.normal(size=(4, 4)) / 2, step * rng.normal(size=(4, 2))
        K = dc.dare(A, B, np.eye(4), 10 ** rng.uniform(-2, 2) * np.eye(2)).K
        own = plant.replace(params={"A": A, "B": B})
        task = dc.Task(own, cost=quadratic, start=dc.uniform(-1, np.ones(4)), horizon=50)
        found = dc.margins(task, Gain(K))
        np.testing.assert_allclose(found.tested.gain, found.local.gain, 0.02)
        assert found.tested.delay == pytest.approx(found.local.delay, rel=0.02)


def test_the_test_covers_vary():
    plant = dc.discrete(
        lambda x, u, p: x + 0.1 * u * (1 + p["more"] * jnp.tanh(20 * x) ** 2),
        dt=0.1,
        states=1,
        inputs=1,
        params={"more": 0.0},
    )
    task = dc.Task(
        plant, cost=quadratic, start=dc.uniform(-1, 1), horizon=60, vary={"more": (0, 1)}
    )
    found = dc.margins(task, lambda y: -2 * y)
    assert found.local.gain[1] == pytest.approx(10) and 4.8 < found.gain[1] <= 5


def test_a_fine_encoder_keeps_the_ideal_margins():
    task = integrator_task(output=lambda x, u, p: jnp.round(x * 2**14) / 2**14)
    found = dc.margins(task, lambda y: -4 * y)
    assert found.tested and found.gain[1] == pytest.approx(5, rel=0.02)
    assert found.delay == pytest.approx(found.local.delay, rel=0.02)


def test_the_loop_and_its_peaks_are_those_of_python_control():
    plant, K = pendulum(), np.array([[25.0, 7.0]])
    found, system = dc.margins(plant, Gain(K)), dc.linearize(plant, [0, 0], [0])
    z, L = np.exp(1j * np.linspace(0, np.pi, 20_001)), control.ss(system.A, system.B, K, 0, 0.02)
    assert isinstance(found.loop, dc.StateSpace) and found.loop.dt == 0.02
    np.testing.assert_allclose(dc.to_control(found.loop)(z), L(z), 1e-8)
    assert found.sensitivity == pytest.approx(np.abs(1 / (1 + L(z))).max(), rel=1e-6)
    assert found.complementary == pytest.approx(np.abs(L(z) / (1 + L(z))).max(), rel=1e-6)
    assert dc.margins(found.loop).gain == pytest.approx(found.gain)
    found.require(sensitivity=1.01 * found.sensitivity, complementary=1.01 * found.complementary)
    with pytest.raises(dc.MarginError, match=r"complementary is .* above the allowed 1"):
        found.require(complementary=1)


@pytest.mark.parametrize("span", [(0.0, 0.3), (0.3, 0.3), (0.12, 0.25)])
def test_uncertain_dead_time(span):
    def lag(**options):
        return linear_plant([[-1]], [[1]], dt=0.1, **options)

    policy = dc.PID(2.0, 1.0, dt=0.1)
    task = dc.Task(lag(), cost=quadratic, start=[1.0], horizon=80, vary={"delay": span})
    found = dc.margins(task, policy)
    ends = [dc.margins(lag(delay=d), policy).phase_deg for d in (0.2, 0.3)]
    assert found.phase_deg == pytest.approx(np.interp(span[1], (0.2, 0.3), ends), abs=0.3)
    assert found.worst_case["delay"] == pytest.approx(span[1])
    costs = [
        dc.evaluate(dc.Task(lag(delay=d), cost=quadratic, start=[1.0], horizon=80), policy).cost
        for d in (0.0, 0.3)
    ]
    cost = dc.evaluate(task, policy).cost
    assert (
        cost == pytest.approx(costs[1], rel=1e-3) if span[0] == 0.3 else costs[0] < cost < costs[1]
    )


def test_a_parameter_named_delay_stays_a_parameter():
    plant = dc.discrete(
        lambda x, u, p: p["delay"] * x + u, dt=1, states=1, inputs=1, params={"delay": 0.5}
    )
    task = dc.Task(plant, cost=quadratic, start=[1.0], horizon=9, vary={"delay": (0.2, 0.9)})
    assert dc.margins(task, lambda y: 0 * y).spectral_radius == pytest.approx(0.9)
    with pytest.raises(dc.InputError, match=r"vary\['delay'\].*positive"):
        dc.Task(pendulum(), cost=quadratic, horizon=9, vary={"delay": (-0.1, 0.1)})
