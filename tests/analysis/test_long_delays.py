import numpy as np
import pytest
import scipy.signal

import dcontrol as dc
from dcontrol.analysis.margins.linear_loop import check_order
from dcontrol.linear.response import large
from tests.analysis.delayed_loops import DT, lags, predicted, under_pi


def by_pencils(monkeypatch, make):
    """The same loop's figures by the dense eigenvalue methods, which small loops use."""
    with monkeypatch.context() as patch:
        patch.setattr(large.LargeSystem, "of", lambda *_: None)
        loop = make()
        return loop.stable, loop.spectral_radius, loop.disk, (*loop.inputs, *loop.outputs)


def assert_agrees(monkeypatch, make):
    (stable, radius, disk, channels), loop = by_pencils(monkeypatch, make), make()
    assert loop.stable == stable and loop.spectral_radius == pytest.approx(radius, rel=1e-9)
    assert loop.disk == pytest.approx(disk, rel=1.1e-3)
    for ours, theirs in zip((*loop.inputs, *loop.outputs), channels, strict=True):
        for name in ("gain", "phase_deg", "delay", "disk", "phase_crossings"):
            np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), 1e-5, 1e-9)
        plain = ([c for c in k.gain_crossings if 1e-6 < c.factor < 1e6] for k in (ours, theirs))
        np.testing.assert_allclose(*plain, 1e-5)


@pytest.mark.parametrize(("inputs", "gain"), [(1, 1), (1, 6), (2, 1), (3, 2)])
def test_a_delayed_loop_against_the_pencils(monkeypatch, inputs, gain):
    assert_agrees(monkeypatch, lambda: dc.margins(under_pi(inputs, 90 // inputs, gain)).linear)


@pytest.mark.parametrize(("inputs", "mismatch"), [(1, 1), (1, 1.2), (2, 1), (2, 0.7)])
def test_a_predictor_against_the_pencils(monkeypatch, inputs, mismatch):
    model, samples = lags(inputs, 100), 44 // inputs
    K = dc.dare(model.A, model.B, 30 * np.eye(2 * inputs), np.eye(inputs)).K
    assert_agrees(monkeypatch, lambda: predicted(model * mismatch, K, samples, model))


@pytest.mark.parametrize("dt", [None, DT])
def test_a_large_dense_loop_against_the_pencils(monkeypatch, dt):
    monkeypatch.setattr(large, "_FEWEST_DENSE", 80)
    rng, n = np.random.default_rng(0), 90
    A = rng.normal(size=(n, n))
    plant = dc.StateSpace(A - A.T - 0.3 * np.eye(n), A[:, :2], 0.02 * A[:, :2].T + 0.01 * A[:2])
    assert_agrees(monkeypatch, lambda: dc.margins(plant if dt is None else plant.sample(dt)).linear)


def test_an_integrator_behind_a_thousand_samples():
    """z^d (z - 1) + k is stable up to k = 2 sin(pi / (4 d + 2))."""
    d, k = 1000, 5e-4
    found, limit = dc.margins(dc.tf(k, [1, -1], dt=1, delay=d)), 2 * np.sin(np.pi / (4 * d + 2))
    assert found.gain == pytest.approx((0, limit / k), rel=1e-8)
    crossover = 2 * np.arcsin(k / 2)
    assert found.delay == pytest.approx(np.pi / 2 / crossover - d - 0.5, rel=1e-8)
    crossings = [c.frequency for c in found.inputs[0].gain_crossings]
    np.testing.assert_allclose(crossings, np.pi * (4 * np.arange(d // 2 + 1) + 1) / (2 * d + 1))
    z = found.poles
    assert len(z) == d + 1 and abs(z.sum() - 1) < 1e-9
    np.testing.assert_allclose(z**d * (1 - z), k, rtol=1e-8)
    for share in (1 - 1e-6, 1 + 1e-6):
        assert dc.margins(dc.tf(share * limit, [1, -1], dt=1, delay=d)).stable == (share < 1)


def test_a_simulation_turns_unstable_at_the_margins():
    num, den, d = np.array([2e-3, -1.99e-3]), np.poly([1, 0.99]), 400
    found = dc.margins(dc.tf(num, den, dt=1, delay=d))

    def grows(gain, delay):
        closed = np.pad(den, (0, delay)) + np.pad(gain * num, (delay + 1, 0))
        response = np.abs(scipy.signal.lfilter([1], closed, np.eye(1, 60_000)[0]))
        return response[-10_000:].max() > response[10_000:20_000].max()

    assert grows(1.01 * found.gain[1], d) and not grows(0.99 * found.gain[1], d)
    assert grows(1, d + int(found.delay) + 3) and not grows(1, d + int(found.delay) - 3)


def test_a_sharp_resonance_behind_a_long_delay():
    turn, damping, d = 2 * np.pi * 40 / 300, 1e-9, 300
    poles = (1 - damping) * np.exp([1j * turn, -1j * turn])
    resonance = dc.tf(-0.6 * damping * np.array([1, 0, -1]), np.poly(poles), dt=1, delay=d)
    assert dc.margins(resonance).gain[1] == pytest.approx(1 / 0.6, rel=1e-4)
    assert not dc.margins(2 * resonance).stable


@pytest.mark.parametrize("roots", [[1], [1.001], [-1], [1j, -1j]])
def test_a_hidden_mode_behind_a_long_delay(roots):
    factor = np.poly(roots)
    assert not dc.margins(dc.tf(factor, factor, dt=DT) * under_pi(1, 200)).stable


def test_a_predictor_has_the_poles_of_its_design():
    plant = lags(3, 150)
    K = dc.dare(plant.A, plant.B, np.eye(6), np.eye(3)).K
    loop = predicted(plant, K, 150)
    slowest = loop.poles[np.argsort(-np.abs(loop.poles))[:6]]
    np.testing.assert_allclose(np.poly(slowest), np.poly(plant.A - plant.B @ K), 1e-9)


def test_the_plot_follows_every_turn_of_the_phase():
    axes = dc.margins(dc.tf(1e-3, [1, -1], dt=1, delay=1000)).plot().axes
    w, phase = next(a for a in axes if "phase" in a.get_ylabel()).lines[0].get_data()
    np.testing.assert_allclose(phase, -90 - np.degrees(1000.5 * w), atol=1e-3)


def test_what_is_too_large_is_refused():
    with pytest.raises(dc.InputError, match="20001 states"):
        dc.margins(dc.tf(0.1, [1, -1], dt=1, delay=20_000))
    check_order(6500)
    with pytest.raises(dc.InputError, match="else 2000"):
        dc.margins(dc.StateSpace(-np.eye(2001), np.ones(2001), np.ones(2001)))
