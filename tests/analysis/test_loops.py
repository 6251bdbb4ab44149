import control
import numpy as np
import pytest
import scipy.optimize
import scipy.special

import dcontrol as dc


def test_reference_loops(reference_data):
    for case in reference_data("margins.json"):
        form, parts = (dc.tf, ("num", "den")) if "num" in case else (dc.StateSpace, "ABCD")
        found = dc.margins(form(*(case[part] for part in parts), dt=case["dt"]))
        first = found.inputs[0]
        ours = {
            "closed_loop_stable": found.stable,
            "gain_margins": [c.factor for c in first.gain_crossings],
            "gm_freqs": [c.frequency for c in first.gain_crossings],
            "phase_margins_deg": [c.phase_deg for c in first.phase_crossings],
            "pm_freqs": [c.frequency for c in first.phase_crossings],
            "gain_interval": found.gain,
            "delay_margin": found.delay,
            "disk_alpha": found.disk,
            "disk_freq": first.disk_frequency,
            "loop_at_a_time_disk_alpha": [channel.disk for channel in found.inputs],
        }
        expected = case["recomputed"]
        for name in ours.keys() & expected.keys():
            wanted = np.array(expected[name], float)
            np.testing.assert_allclose(
                ours[name], wanted, 1e-4, 1e-7, err_msg=f"{case['name']} {name}"
            )
        if "multiloop_disk_alpha" in expected:
            assert 0.99 <= found.disk / expected["multiloop_disk_alpha"] <= 1


def test_the_loops_that_python_control_gets_wrong():
    unstable = dc.margins(control.tf(50, [5, 10.25, 6.25, 1]))
    assert (unstable.stable, unstable.gain, unstable.phase_deg, unstable.delay, unstable.disk) == (
        False,
        (1, 1),
        0,
        0,
        0,
    )
    assert dc.margins(dc.tf(0.5, [1, -1], dt=1)).gain == pytest.approx((0, 4))


def random_loop(seed, m, dt):
    """A stable loop with lightly damped and unstable open-loop poles, at any time scale."""
    rng, n = np.random.default_rng(seed), 2 + seed % 6
    A, B, C = rng.normal(size=(n, n)), rng.normal(size=(n, m)), rng.normal(size=(m, n))
    A = A - A.T + 0.1 * rng.normal(size=(n, n)) if seed % 2 else A
    plant = dc.StateSpace(A, B, C) if dt is None else dc.StateSpace(A, B, C).sample(dt)
    controller = dc.lqg(plant, np.eye(n), np.eye(m), np.eye(n), np.eye(m)).controller
    loop = -controller * plant
    speed = 10.0 ** (seed % 10 - 3) if dt is None else 1
    return dc.StateSpace(speed * loop.A, speed * loop.B, loop.C, dt=dt)


def holds(loop, factors):
    poles = np.linalg.eigvals(loop.A - loop.B * np.asarray(factors) @ loop.C)
    return poles.real.max() < 0 if loop.dt is None else np.abs(poles).max() < 1


@pytest.mark.parametrize("dt", [None, 0.1, 1e-4])
def test_the_limits_mean_what_they_say(dt):
    for seed in range(30):
        m = 1 + seed % 3
        loop = random_loop(seed, m, dt)
        found = dc.margins(loop)
        assert found.stable
        for i, channel in enumerate(found.inputs):
            one = lambda factor, i=i, m=m: np.where(np.arange(m) == i, factor, 1)
            for limit in (k for k in channel.gain if 0 < k < 1e6):
                assert holds(loop, one(limit**0.98)) and not holds(loop, one(limit**1.02)), seed
            assert all(
                holds(loop, one(k))
                for k in np.geomspace(*np.clip(channel.gain, 1e-3, 1e3), 12)[1:-1]
            )
            if channel.phase_deg < 170:
                turn = 1j * np.radians(channel.phase_deg)
                assert holds(loop, one(np.exp(0.98 * turn))) and not holds(
                    loop, one(np.exp(1.02 * turn))
                )
        edge = (
            found.disk / 2 * 0.999 * np.exp(2j * np.pi * np.random.default_rng(0).random((40, m)))
        )
        assert all(holds(loop, factors) for factors in (1 + edge) / (1 - edge)), seed


def test_the_multiloop_disk_margin_is_tight():
    for seed in range(6):
        loop = random_loop(seed, 3, 0.1)
        L = loop.frequency_response(np.linspace(1e-4, 10 * np.pi, 1500))
        G = np.linalg.inv(np.eye(3) + L) - np.eye(3) / 2
        turns = np.exp(2j * np.pi * np.random.default_rng(0).random((60, 1, 1, 3)))
        radii = np.abs(np.linalg.eigvals(G * turns)).max(2)
        best, at = np.unravel_index(radii.argmax(), radii.shape)

        def radius(v, loop=loop):
            G = np.linalg.inv(np.eye(3) + loop.frequency_response(v[0])) - np.eye(3) / 2
            return -np.abs(np.linalg.eigvals(G * np.exp(1j * v[1:]))).max()

        start = [1e-4 + at * 10 * np.pi / 1499, *np.angle(turns[best, 0, 0])]
        mu = -scipy.optimize.minimize(radius, start, method="Nelder-Mead").fun
        assert 0.99 <= dc.margins(loop).disk * mu <= 1


def test_a_sharp_resonance_is_not_stepped_over():
    resonance = dc.tf(-3e-8 * 1e3 * np.array([1, 0]), [1, 2e-8 * 1e3, 1e6]) * 0.4
    found = dc.margins(dc.tf(1, [1, 0]) * dc.tf(1, [1e-9, 1]) + resonance)
    assert found.gain[1] == pytest.approx(1 / 0.6, rel=1e-4)


def test_several_integrators():
    found = dc.margins(dc.tf(np.poly([-1e-3, -1e-3]) * 2e-3, [1, 0, 0, 0]))
    assert found.gain == pytest.approx((0.25, np.inf))
    assert dc.margins(dc.tf([1, 1], [1, 0, 0])).gain == (0, np.inf)


@pytest.mark.parametrize("delay", [1e-6, 1.0, 300.0])
def test_dead_time(delay):
    found = dc.margins(dc.tf(1 / delay, [1, 0], delay=delay))
    assert found.gain == pytest.approx((0, np.pi / 2))
    assert (found.phase_deg, found.delay) == pytest.approx(
        (90 - np.degrees(1), (np.pi / 2 - 1) * delay)
    )
    assert found.poles.real.max() * delay == pytest.approx(scipy.special.lambertw(-1).real)
    assert not dc.margins(dc.tf(1.58 / delay, [1, 0], delay=delay)).stable


def test_dead_time_with_feedthrough_and_with_a_far_resonance():
    assert dc.margins(dc.tf(0.5, 1, delay=1)).gain == pytest.approx((0, 2))
    assert not dc.margins(dc.tf([1.1, 0.1], [1, 1], delay=0.01)).stable
    for delay in np.linspace(1, 1.15, 8):
        loop = dc.tf([12, 0], [1, 8, 1600], delay=delay)
        around = np.unwrap(
            np.angle(1 + loop.frequency_response(np.linspace(0, 400, 100_000))[:, 0, 0])
        )
        assert dc.margins(loop).stable == (abs(around[-1]) < np.pi)


def test_marginal_loops_are_not_called_stable():
    for seed in range(30):
        T = np.random.default_rng(seed).normal(size=(3, 3))
        for A, dt in (([[0, 1, 0], [-1, 0, 0], [0, 0, -1]], None), (np.diag([1, 0.5, 0.2]), 1)):
            hidden = dc.StateSpace(
                T @ A @ np.linalg.inv(T), T[:, 2], np.linalg.inv(T)[2] / 2, dt=dt
            )
            assert not dc.margins(hidden).stable
    assert not dc.margins(dc.tf(1, [1, 0, 0])).stable
    assert not dc.margins(dc.tf([-1, 0], [1, 1])).stable


def test_require_lists_each_shortfall():
    found = dc.margins(dc.tf(2, [1, -1]))
    assert found.require(gain_db=6, phase_deg=59) is found
    with pytest.raises(dc.MarginError, match=r"(?s)gain_db is 6\.02.*phase_deg is 60.*delay is"):
        found.require(gain_db=7, phase_deg=61, delay=1)
    with pytest.raises(dc.MarginError, match="unstable"):
        dc.margins(dc.tf(0.5, [1, -1])).require()
    with pytest.raises(dc.InputError, match="at most 6500"):
        dc.margins(dc.tf(0.1, [1, 0], dt=1e-4, delay=10))
