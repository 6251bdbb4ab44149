"""Loops whose Jacobian at rest says the wrong thing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.signal

import dcontrol as dc
from tests.common import linear_plant, pendulum, quadratic

DT = 0.05
CHAIN = np.array([[-1.0, 2, 0], [0, -2, 3], [0, 0, -3]]), np.array([0, 0, 1.0])
"""6 / ((s + 1) (s + 2) (s + 3)), whose ultimate gain is just under 10."""
LAG = linear_plant([[-1]], [[1]], dt=0.1)


def chain(sensor=lambda y: y, actuator=lambda u: u, **options):
    f = lambda x, u, p: CHAIN[0] @ x + CHAIN[1] * actuator(u[0])
    output = lambda x, u, p: sensor(x[:1])
    return dc.continuous(f, dt=DT, states=3, inputs=1, output=output, **options)


def figures(found):
    return [found.gain[1], found.phase_deg, found.delay, found.disk]


LEVELS = np.linspace(-2, 2, 4001)
FLAT = {
    "round": lambda v: jnp.round(v * 1e3) / 1e3,
    "floor": lambda v: jnp.floor(v / 3e-3) * 3e-3,
    "integer": lambda v: (v * 512).astype(jnp.int32) / 512,
    "remainder": lambda v: v - v % 1e-5,
    "table": lambda v: jnp.asarray(LEVELS)[jnp.searchsorted(LEVELS, v).clip(0, 4000)],
    "passed slope": lambda v: v + jax.lax.stop_gradient(jnp.round(v * 1e3) / 1e3 - v),
    "dead zone": lambda v: jnp.sign(v) * jnp.maximum(jnp.abs(v) - 0.02, 0),
    "dead band": lambda v: jnp.where(jnp.abs(v) < 0.01, 0, v),
    "smooth dead zone": lambda v: v - 1e-3 * jnp.tanh(v / 1e-3),
    "leaking dead zone": lambda v: v - 0.99 * jnp.clip(v, -0.01, 0.01),
}


@pytest.mark.parametrize(
    ("name", "place"),
    [(name, ("sensor", "actuator", "policy")[i % 3]) for i, name in enumerate(FLAT)]
    + [("round", "policy"), ("floor", "sensor"), ("dead zone", "actuator")],
)
def test_a_loop_is_judged_outside_its_flat_spot(name, place):
    flat = FLAT[name] if place == "policy" else lambda v: v
    plant = chain() if place == "policy" else chain(**{place: FLAT[name]})
    law = lambda gain: jax.tree_util.Partial(_limited, flat, np.array(gain))
    assert not dc.margins(plant, law(12.0)).stable
    found = dc.margins(plant, law(4.0))
    np.testing.assert_allclose(figures(found), figures(dc.margins(chain(), dc.PID(4, dt=DT))), 0.01)
    assert found and found.ripple.max() < 0.2 and "ripple" in repr(found)


def _limited(flat, gain, y):
    return flat(jnp.clip(-gain * y, -1.5, 1.5))


def test_hunting_between_two_counts_stays_within_the_ripple():
    """The set point is no count and the input no level, so the loop has no equilibrium at all."""
    pid = dc.PID(2.0, 1.5, dt=DT, reference=0.7321, limits=(0, 2))
    plant = chain(lambda y: jnp.floor(y * 100) / 100, lambda u: jnp.round(u * 128) / 128)
    found = dc.margins(plant, pid)
    np.testing.assert_allclose(figures(found), figures(dc.margins(chain(), pid)), 0.01)
    A, B, *_ = scipy.signal.cont2discrete((CHAIN[0], CHAIN[1][:, None], np.eye(3), 0), DT)
    x, total, seen = np.zeros(3), 0.0, []
    for _ in range(4000):
        error = 0.7321 - np.floor(x[0] * 100) / 100
        total += 1.5 * DT * error
        x = A @ x + B[:, 0] * np.round((2 * error + total) * 128) / 128
        seen.append(np.abs(x - found.equilibrium.x))
    largest = np.max(seen[2000:], 0)
    assert np.all(largest <= found.ripple) and found.ripple[0] < 0.05


def test_an_unstable_plant_needs_a_fine_encoder():
    def encoded(counts):
        step = 2 * np.pi / counts
        sensor = lambda x, u, p: jnp.stack([jnp.round(x[0] / step) * step, x[1]])
        return dc.margins(pendulum(output=sensor), pid)

    pid = dc.PID([[25.0, 7.0]], dt=0.02)
    fine, ideal = encoded(4096), dc.margins(pendulum(), pid)
    np.testing.assert_allclose(
        [fine.gain[0], *figures(fine)], [ideal.gain[0], *figures(ideal)], 0.01
    )
    assert not encoded(12) and "wide" in repr(encoded(12))


def test_backlash_is_judged_engaged():
    A, B, *_ = scipy.signal.cont2discrete((CHAIN[0], CHAIN[1][:, None], np.eye(3), 0), DT)

    def geared(play):
        def f(x, u, p):
            shaft = jnp.clip(x[3], u[0] - play, u[0] + play) if play else u[0]
            return jnp.append(A @ x[:3] + B[:, 0] * shaft, shaft)

        return dc.discrete(f, dt=DT, states=4, inputs=1, outputs=["x0"])

    def two_masses(gap):
        def f(x, u, p):
            twist = x[0] - x[2]
            torque = 50 * (twist - jnp.clip(twist, -gap, gap) if gap else twist)
            return jnp.array(
                [x[1], u[0] - torque - 2 * x[1] - x[0], x[3], torque - 2 * x[3] - x[2]]
            )

        return dc.continuous(f, dt=0.01, states=4, inputs=1, outputs=["x2"])

    for make, dt, gain in ((geared, DT, 4.0), (two_masses, 0.01, 10.0)):
        loose, tight = (dc.margins(make(size), dc.PID(gain, dt=dt)) for size in (1e-3, 0))
        np.testing.assert_allclose(figures(loose), figures(tight), 1e-6)
        assert not dc.margins(make(1e-3), dc.PID(1.1 * gain * tight.gain[1], dt=dt))


def test_end_stops_wrapped_angles_and_cubes_are_no_flat_spots():
    def f(x, u, p):
        stop = 1e5 * (x[0] - jnp.clip(x[0], -1, 1))
        return jnp.array([x[1], jnp.tanh(u[0]) - stop + x[0] ** 3])

    law = lambda y: -4 * ((y[0] + np.pi) % (2 * np.pi) - np.pi) - 2 * y[1] - y[0]
    found = dc.margins(dc.continuous(f, dt=DT, states=2, inputs=1), law)
    plain = dc.margins(linear_plant([[0, 1], [0, 0]], [[0], [1]], dt=DT), dc.PID([[5, 2]], dt=DT))
    assert found.ripple is None and not found.notes
    np.testing.assert_allclose(figures(found), figures(plain), 1e-9)


@pytest.mark.parametrize(
    ("other", "stable"),
    [
        (lambda v: -jnp.abs(v) / 2, True),
        (lambda v: 3 * jnp.minimum(v, 0), False),
        (lambda v: 3 * jax.lax.stop_gradient(v), False),
        (lambda v: jnp.sqrt(jnp.maximum(v, 0)), False),
        (lambda v: -v * jnp.sqrt(v * v), True),
    ],
)
def test_friction_switches_off_no_other_check(other, stable):
    f = lambda x, u, p: jnp.array([other(x[0]) - x[0] + 0.1 * u[0], -x[1] - 5 * jnp.sign(x[1])])
    found = dc.margins(dc.continuous(f, dt=DT, states=2, inputs=1), lambda y: -y[:1])
    assert found.stable == stable and ("friction" in repr(found) or not stable)


def test_another_equilibrium_is_no_offset():
    bistable = dc.continuous(lambda x, u, p: x - x**3 + u, dt=DT, states=1, inputs=1)
    pushed = lambda bias: dc.margins(bistable, dc.PID(0.1, dt=DT, bias=bias, reference=1.0))
    near = pushed(-0.3)
    assert near and 0.7 < near.equilibrium.x < 0.9
    with pytest.raises(dc.MarginError, match="another equilibrium"):
        pushed(-0.9).require()
    assert dc.margins(bistable, dc.PID(0.1, dt=DT, bias=-0.9, reference=1.0), at=[-1.0])


class Hidden:
    def __init__(self, update, effect):
        self.update, self.effect = update, effect

    def init(self, y):
        return jnp.zeros(2)

    def step(self, s, y):
        return jnp.stack([self.update(s[0], y[0]), s[0] ** 3]), self.effect(s, y[0]) - 2 * y[0]


@pytest.mark.parametrize(
    ("update", "effect", "stable"),
    [
        (lambda s, y: 1.01 * s + y, lambda s, y: s[0] * y, False),
        (lambda s, y: -1.5 * s + y**2, lambda s, y: jnp.where(s[0] > 1e6, 1.0, 0.0), False),
        (lambda s, y: 2 * s + y, lambda s, y: s[1] ** 2, False),
        (lambda s, y: s + y, lambda s, y: s[0] ** 3, False),
        (lambda s, y: s + y**2, lambda s, y: s[0], False),
        (lambda s, y: s + y**2, lambda s, y: -s[0] * y, True),
        (lambda s, y: 0.9 * s + y, lambda s, y: s[0] ** 3, True),
        (lambda s, y: 2 * s + y, lambda s, y: 0.0, True),
    ],
)
def test_policy_state_that_acts_only_nonlinearly_counts(update, effect, stable):
    assert dc.margins(LAG, Hidden(update, effect)).stable == stable


@pytest.mark.parametrize("kind", ["sum", "pairs"])
def test_the_worst_case_finds_one_bad_corner_of_millions(kind):
    """A slow pole that nothing moves keeps the spectral radius from showing the way."""
    signs = np.random.default_rng(0).choice([-1.0, 1.0], 24)
    score = lambda a: signs @ a / 24 if kind == "sum" else signs[:12] @ (a[:12] * a[12:]) / 12
    f = lambda x, u, p: jnp.array([10 * (score(p["a"]) - 0.97) * x[0], u[0] - 1e-3 * x[1]])
    plant = dc.continuous(f, dt=DT, states=2, inputs=1, params={"a": np.zeros(24)})
    task = dc.Task(plant, cost=quadratic, horizon=5, vary={"a": (-1, 1)})
    found = dc.margins(task, lambda y: -1e-3 * y[1])
    assert not found and score(found.worst_case["a"]) > 0.97


def test_margins_are_true_where_require_passes():
    limited = linear_plant([[-1]], [[1]], dt=0.1, input_limits=(-1, 1))
    assert dc.margins(LAG, lambda y: -y) and not dc.margins(LAG, lambda y: 2 * y)
    stuck = dc.margins(limited, dc.PID(1, dt=0.1, reference=9))
    assert stuck.stable and not stuck


def test_a_long_delay_is_judged_or_refused():
    pid, plant = (
        dc.PID(0.2, 0.004, dt=0.1, reference=1.0),
        linear_plant([[-1]], [[1]], dt=0.1, delay=30),
    )
    lag = dc.tf([1], [1, 1], delay=30).sample(0.1)
    expected = dc.margins(dc.tf([0.2 + 0.0004, -0.2], [1, -1], dt=0.1) * lag)
    found = dc.margins(plant, pid)
    np.testing.assert_allclose(figures(found), figures(expected), 1e-6)
    assert found.equilibrium.x == pytest.approx(1)
    with pytest.raises(dc.InputError, match="states"):
        dc.margins(linear_plant([[-1]], [[1]], dt=0.1, delay=2e4), pid)


@pytest.mark.parametrize("n", [3, 30])
def test_the_region_of_attraction_finds_its_own_counterexamples(n, capsys):
    """Only |w'x| < 1 returns, for a direction w that is no axis. The other modes are many."""
    w = np.random.default_rng(n).normal(size=n)
    w /= np.linalg.norm(w)
    b = w + (np.eye(n) - np.outer(w, w)).sum(1)
    f = lambda x, u, p: 0.5 * x + 0.7 * w * (w @ x) + 0.2 * b * u[0]
    plant = dc.discrete(f, dt=1, states=n, inputs=1, input_limits=(-1, 1))
    region = dc.region_of_attraction(plant, lambda y: -3 * w @ y, samples=400)
    assert 0.9 < np.sqrt(w @ np.linalg.solve(region.P, w)) < 1
    assert "Region of attraction" in capsys.readouterr().err


def test_a_loop_that_ripples_has_a_region():
    plant = pendulum(output=lambda x, u, p: jnp.round(x * 1e3) / 1e3)
    regions = [
        dc.region_of_attraction(each, dc.PID([[25.0, 7.0]], dt=0.02), samples=200, progress=False)
        for each in (plant, pendulum())
    ]
    np.testing.assert_allclose(regions[0].half_widths, regions[1].half_widths, 0.05)
