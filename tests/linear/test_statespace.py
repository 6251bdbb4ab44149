import control
import jax
import numpy as np
import pytest
import scipy.signal

import dcontrol as dc
from tests.common import differences

W = np.array([0.03, 0.7, 2.9])


def stable(seed, p=2, m=2, dt=None, n=4):
    rng = np.random.default_rng(seed)
    A = rng.normal(size=(n, n))
    poles = np.linalg.eigvals(A)
    A = A - (poles.real.max() + 0.05) * np.eye(n) if dt is None else 0.97 * A / np.abs(poles).max()
    return dc.StateSpace(A, *(rng.normal(size=s) for s in ((n, m), (p, n), (p, m))), dt=dt)


def response(system):
    return system.frequency_response(W)


@pytest.mark.parametrize("dt", [None, 0.5])
def test_connections(dt):
    a, b = stable(0, 2, 3, dt), stable(1, 3, 2, dt)
    G, H = response(a), response(b)
    np.testing.assert_allclose(response(a * b), G @ H)
    np.testing.assert_allclose(response(a.series(b)), H @ G)
    np.testing.assert_allclose(response(a - 2 * a), -G)
    np.testing.assert_allclose(response(np.ones((1, 2)) * a), np.ones((1, 2)) @ G)
    np.testing.assert_allclose(response(a.feedback(b)), np.linalg.solve(np.eye(2) + G @ H, G))
    np.testing.assert_allclose(response(a.feedback(b, 1)), np.linalg.solve(np.eye(2) - G @ H, G))


def test_transfer_functions():
    s = 1j * W
    system = dc.tf([0, 2, 1, 3], [4, 1, 5], delay=0.3)
    expected = np.polyval([2, 1, 3], s) / np.polyval([4, 1, 5], s) * np.exp(-0.3 * s)
    np.testing.assert_allclose(response(system)[:, 0, 0], expected)
    np.testing.assert_allclose(np.sort_complex(system.poles), np.sort_complex(np.roots([4, 1, 5])))
    z = np.exp(0.1 * s)
    sampled = dc.tf([1, 0.2], [1, -1.8, 0.85], dt=0.1, delay=0.2)
    for form in (sampled, sampled.absorb_delay()):
        np.testing.assert_allclose(
            response(form)[:, 0, 0], (z + 0.2) / (z**2 - 1.8 * z + 0.85) / z**2
        )
    np.testing.assert_allclose(response(dc.tf(3, 2)), 1.5)
    np.testing.assert_allclose(
        response(system.absorb_delay(sections=1)), response(system), rtol=1e-9
    )


def test_zero_order_hold():
    system = stable(2)
    expected = scipy.signal.cont2discrete((system.A, system.B, system.C, system.D), 0.7)
    np.testing.assert_allclose(system.sample(0.7).A, expected[0], atol=1e-13)
    np.testing.assert_allclose(system.sample(0.7).B, expected[1], atol=1e-13)
    scaled = dc.StateSpace([[-1, 1e12], [-1e-12, -1]], [0, 1], [1, 0]).sample(1.0)
    assert scaled.A[1, 0] == pytest.approx(-np.exp(-1) * np.sin(1) * 1e-12, rel=1e-10)


def test_a_hold_with_part_of_a_sample_of_delay_has_the_exact_step_response():
    sampled = dc.tf(1, [1, 1], delay=0.25).sample(0.1).absorb_delay()
    _, y, _ = scipy.signal.dlsim((sampled.A, sampled.B, sampled.C, sampled.D, 0.1), np.ones(10))
    np.testing.assert_allclose(
        y[:, 0], 1 - np.exp(-np.maximum(np.arange(10) / 10 - 0.25, 0)), atol=1e-14
    )


@pytest.mark.parametrize("dt", [None, 0.5])
def test_norms(dt):
    for seed in range(8):
        system = stable(seed, 1 + seed % 3, 1 + seed % 2, dt)
        w = np.linspace(0, 8 if dt is None else np.pi / dt, 40_000)
        gains = np.linalg.norm(system.frequency_response(w), 2, axis=(1, 2))
        assert system.hinf_norm() == pytest.approx(
            max(gains.max(), np.linalg.norm(system.D, 2)), rel=1e-4
        )
        assert system.hinf_norm() >= gains.max() * (1 - 1e-7)
        proper = dc.StateSpace(system.A, system.B, system.C, system.D * (dt is not None), dt=dt)
        peer = control.ss(proper.A, proper.B, proper.C, proper.D, dt or 0)
        assert proper.h2_norm() == pytest.approx(control.norm(peer, 2, method="scipy"), rel=1e-8)
    assert dc.tf(1, [1, -2], dt=dt).h2_norm() == dc.tf(1, [1, -2], dt=dt).hinf_norm() == np.inf
    assert dc.tf(1, [1, 2e-7, 1]).hinf_norm() == pytest.approx(5e6, rel=1e-6)


@pytest.mark.parametrize("norm", ["h2_norm", "hinf_norm"])
def test_norms_are_differentiable_through_the_hold(norm, x64):
    system = stable(3)

    def of(A):
        return getattr(dc.StateSpace(A, system.B, system.C).sample(0.2), norm)()

    np.testing.assert_allclose(
        jax.grad(of)(system.A), differences(of, system.A, 1e-5), rtol=1e-3, atol=1e-3
    )


def test_bad_input():
    with pytest.raises(dc.InputError, match="improper"):
        dc.tf([1, 0], [1]).sample(0.1)
    with pytest.raises(dc.InputError, match="cannot be connected"):
        stable(0) * stable(1, dt=0.1)
    with pytest.raises(dc.InputError, match="multiple of `dt`"):
        dc.tf(1, [1, 0], dt=0.1, delay=0.15)
    with pytest.raises(dc.InputError, match="no finite model"):
        dc.tf(1, [1, 1], delay=1).feedback()


def test_python_control_both_ways():
    system = dc.tf([1, 0.2], [1, -1.8, 0.85], dt=0.1, delay=0.2)
    peer = dc.to_control(system)
    np.testing.assert_allclose(peer(np.exp(0.1j * W)), response(system)[:, 0, 0])
    np.testing.assert_allclose(response(dc.from_control(peer)), response(system))
    named = dc.StateSpace(-1, 1, 1, inputs=("force",))
    assert dc.from_control(dc.to_control(named)).inputs == ("force",)
