import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dcontrol as dc
from tests.common import balancing, differences, linear_plant, pendulum, quadratic

GAIN = np.array([[25.0, 7.0]])
LAG = linear_plant([[-1]], [[1]], dt=0.1)


def figures(found):
    return [*found.gain, found.phase_deg, found.delay, found.disk, found.spectral_radius]


@pytest.mark.parametrize("delay", [0, 0.04])
def test_a_plant_has_the_margins_of_its_sampled_loop(delay):
    loop = dc.StateSpace([[0, 1], [9.81, 0]], [0, 1], GAIN, delay=delay).sample(0.02)
    found = dc.margins(pendulum(delay=delay), lambda y: -GAIN @ y)
    np.testing.assert_allclose(figures(found), figures(dc.margins(loop)), rtol=1e-8)
    assert found.outputs[0].gain[0] == pytest.approx(9.81 / 25)
    assert not found.notes and "output rate" in repr(found)


def test_the_equilibrium_is_the_loops_own():
    found = dc.margins(pendulum(), lambda y: 2 - GAIN @ y)
    angle = found.equilibrium.x[0]
    assert 9.81 * np.sin(angle) + 2 - 25 * angle == pytest.approx(0, abs=1e-10)
    assert found.offset[0] == angle and "offset" in found.notes[0]
    assert found.gain[0] == pytest.approx(9.81 * np.cos(angle) / 25)
    assert dc.margins(pendulum(), lambda y: -y[1], at=[np.pi, 0]).stable
    assert not dc.margins(pendulum(), lambda y: -y[1]).stable


def test_no_equilibrium_and_one_on_a_limit():
    drifting = dc.margins(linear_plant([[0]], [[1]], dt=0.1), lambda y: 2 + jnp.tanh(-y))
    assert not drifting.stable and "no equilibrium" in repr(drifting)
    limited = linear_plant([[-1]], [[1]], dt=0.1, input_limits=(-1, 1))
    stuck = dc.margins(limited, dc.PID(1, 1, dt=0.1, reference=3, limits=(-1, 1)))
    assert stuck.equilibrium.x == pytest.approx(1) and stuck.saturated == ("u0",)
    with pytest.raises(dc.MarginError, match="on a limit"):
        stuck.require()


@pytest.mark.parametrize(
    "bump", [lambda y: 0.8 * jnp.tanh(20 * (y - 0.5)), lambda y: 4 * jnp.clip(y - 0.5, 0, 3)]
)
def test_an_equilibrium_past_a_fold_is_found_where_simulation_is_too_slow(bump):
    plant, law = linear_plant([[-1]], [[1]], dt=1e-5), lambda y: 3 + bump(y) - y / 9
    found = dc.margins(plant, law, at=[0.4])
    assert found.equilibrium.x[0] == pytest.approx(0.9 * (3 + float(bump(99.0))))
    assert not found.stable and "another equilibrium" in repr(found)
    assert dc.margin_loss(plant, law, at=[0.4], disk=0.1) == 0


def test_an_integrator_finds_the_holding_input_from_a_saturated_guess():
    limited = linear_plant([[-1]], [[1]], dt=0.1, input_limits=(0, 5))
    found = dc.margins(limited, dc.PID(4, 1, dt=0.1, reference=3, limits=(0, 5)))
    assert found.stable and not found.saturated and found.equilibrium.u == pytest.approx(3)


@pytest.mark.parametrize(
    ("law", "stable"),
    [
        (lambda y: -jnp.abs(y) / 2, True),
        (lambda y: 3 * jax.nn.relu(y), False),
        (lambda y: 3 * jnp.minimum(y, 0), False),
        (lambda y: jnp.sign(y), False),
        (lambda y: jnp.cbrt(y), False),
    ],
)
def test_a_kink_is_reported_and_its_worst_side_counts(law, stable):
    found = dc.margins(LAG, law)
    assert found.stable == stable and "kink" in repr(found)


def test_a_derivative_that_is_not_the_slope_gives_no_verdict():
    hidden = lambda y: 3 * jax.lax.stop_gradient(y) - y
    assert "stop_gradient" in repr(dc.margins(LAG, hidden))
    plant = dc.continuous(lambda x, u, p: hidden(x) + u, dt=0.1, states=1, inputs=1)
    assert not dc.margins(plant, lambda y: -y).stable
    assert dc.margins(LAG, lambda y: -y.astype(jnp.float32)).stable


def test_friction_is_reported_and_drag_is_no_kink():
    def mass(resist):
        return dc.continuous(
            lambda x, u, p: jnp.array([x[1], u[0] - resist(x[1])]), dt=0.02, states=2, inputs=1
        )

    assert "friction" in dc.margins(mass(jnp.sign), lambda y: -GAIN @ y).notes[0]
    assert not dc.margins(mass(lambda v: v * jnp.abs(v)), lambda y: -GAIN @ y).notes


def test_switching_between_stable_slopes_can_be_unstable():
    first, second = np.array([[0, 2], [0.1, 0]]), np.array([[0, 0.1], [2, 0]])
    f = lambda x, u, p: jnp.where(jnp.abs(x[1]) > jnp.abs(x[0]), first @ x, second @ x) + 0 * u[0]
    assert not dc.margins(dc.discrete(f, dt=1, states=2, inputs=1), lambda y: 0.0).stable


class Bookkeeping:
    """A proportional law with a stored constant, a counter and a log that nothing reads."""

    def __init__(self, later):
        self.later = later

    def init(self, y):
        return {"gain": 2.0, "count": 0, "log": y}

    def step(self, state, y):
        gain = jnp.where(state["count"] > 5000, self.later, state["gain"])
        return state | {"count": state["count"] + 1, "log": state["log"] + y**2 + 1}, -gain * y


def test_idle_policy_state_does_not_count_but_a_clock_does():
    plain = figures(dc.margins(LAG, lambda y: -2 * y))
    np.testing.assert_allclose(figures(dc.margins(LAG, Bookkeeping(2.0))), plain)
    np.testing.assert_allclose(figures(dc.margins(LAG, dc.PID(2, dt=0.1))), plain)
    assert "changes with time" in repr(dc.margins(LAG, Bookkeeping(-9.0)))


def test_a_redundant_integrator_does_not_count():
    plant = linear_plant(-np.eye(2), [[1, 0.5], [0, 1]], dt=0.1)
    assert dc.margins(plant, dc.PID(np.eye(2), np.ones((2, 2)), dt=0.1)).stable


def test_the_worst_case_can_lie_inside_the_range():
    f = lambda x, u, p: (1.2 * jnp.exp(-(((p["a"] - 0.37) / 0.05) ** 2)) - 1) * x + u
    plant = dc.continuous(f, dt=0.1, states=1, inputs=1, params={"a": 0.0})
    found = dc.margins(
        dc.Task(plant, cost=quadratic, horizon=5, vary={"a": (0, 1)}), lambda y: -0.1 * y
    )
    assert not found.stable and found.worst_case["a"] == pytest.approx(0.37, abs=0.01)
    varied = dc.margins(balancing(vary={"length": (0.5, 2)}), lambda y: -GAIN @ y)
    assert varied.gain[0] == pytest.approx(9.81 / 0.5 / 25)
    with pytest.raises(dc.MarginError, match=r"at length = 0\.5"):
        varied.require(gain_db=3)


def test_the_fast_poles_tend_to_minus_those_of_c_b_kd():
    B, kd = np.array([[1, 0.2], [0, 2.0]]), np.array([[0.9, -0.5], [0.25, 0.45]])
    limit = np.sort_complex(-np.linalg.eigvals(B @ kd))
    assert limit[0].imag != 0
    errors = []
    for dt in (1e-2, 1e-3, 1e-4):
        found = dc.margins(linear_plant(-np.eye(2), B, dt=dt), dc.PID(1, 1, kd, dt=dt))
        errors.append(np.abs(np.sort_complex(found.poles)[:2] - limit).max())
        assert found.fast_mode_radius == pytest.approx(abs(limit[0])) and not found.stable
    assert errors[2] < errors[1] / 9 < errors[0] / 81


def test_margin_loss_is_the_shortfall_of_the_exact_margins(x64):
    plant, required = pendulum(), {"gain_db": 12, "phase_deg": 70, "delay": 0.3, "disk": 1.5}
    policy = lambda v: dc.PID(
        v[:2][None], jnp.array([[1.0, 0]]) * v[2], dt=0.02, reference=[0.3, 0]
    )
    loss = lambda v: dc.margin_loss(plant.replace(params={"length": v[3]}), policy(v), **required)
    at = np.array([25.0, 7.0, 5.0, 1.0])
    exact = dc.margins(plant, policy(at))
    expected = sum((1 - getattr(exact, name) / wanted) ** 2 for name, wanted in required.items())
    assert loss(at) == pytest.approx(expected, rel=1e-6)
    np.testing.assert_allclose(jax.grad(loss)(at), differences(loss, at, 1e-5), rtol=1e-4)
    required = dict.fromkeys(required, 0.01)
    assert loss(at) == 0 and loss(at / [9, 1, 1, 1]) > 4


def test_region_of_attraction():
    plant = dc.continuous(lambda x, u, p: x**3 + u, dt=0.02, states=1, inputs=1)
    region = dc.region_of_attraction(plant, lambda y: -4 * y, samples=400)
    assert region.sampled and "sampled" in repr(region)
    assert 1.8 < region.half_widths[0] < 2
    assert region.contains([[1.5], [2.1]]).tolist() == [True, False]
    assert not dc.region_of_attraction(plant, lambda y: y).contains([0.0])
