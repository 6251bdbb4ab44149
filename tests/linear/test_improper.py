import control
import jax
import numpy as np
import pytest

import dcontrol as dc

W = np.array([0.03, 0.7, 2.9])
PID, PLANT = ([0.5, 2.0, 1.0], [1, 0]), ([1.0], [1, 3, 3, 1])


def values(fraction, dt=None):
    point = 1j * W if dt is None else np.exp(1j * W * dt)
    return np.polyval(fraction[0], point) / np.polyval(fraction[1], point)


def check(system, expected, states=None):
    assert isinstance(system, dc.StateSpace) and states in (None, len(system.A))
    np.testing.assert_allclose(system.frequency_response(W)[:, 0, 0], expected, rtol=1e-9)


@pytest.mark.parametrize("dt", [None, 0.5])
def test_an_improper_factor_in_a_proper_whole(dt):
    C, G = values(PID, dt), values(PLANT, dt)
    pid, plant = dc.tf(*PID, dt=dt), dc.tf(*PLANT, dt=dt)
    T = np.random.default_rng(0).normal(size=(3, 3))
    inverse = np.linalg.inv(T)
    rotated = dc.StateSpace(T @ plant.A @ inverse, T @ plant.B, plant.C @ inverse, dt=dt)
    theirs, their_plant = control.tf(*PID, dt or 0), control.tf(*PLANT, dt or 0)
    pairs = [(pid, other) for other in (plant, rotated, their_plant, dc.to_control(plant))]
    for factor, other in [*pairs, (theirs, plant), (dc.from_control(theirs), plant)]:
        check(factor * other, C * G, 4)
        check(other * factor, C * G, 4)
    check((1 - 2 * pid + pid * pid * pid) * rotated, (1 - 2 * C + C**3) * G)
    check(pid - dc.tf([0.5, 0], 1, dt=dt), values(([2, 1], [1, 0]), dt))
    check(plant.feedback(pid), G / (1 + C * G), 4)
    check(dc.tf(*PID, dt=dt, delay=1) * plant, C * G * np.exp(-1j * W))
    np.testing.assert_allclose(pid.frequency_response(W)[:, 0, 0], C)
    whole = dc.tf(np.polymul(PID[0], PLANT[0]), np.polymul(PID[1], PLANT[1]), dt=dt)
    assert dc.margins(pid * plant).disk == pytest.approx(dc.margins(whole).disk)


def test_a_sampled_delay_makes_up_for_a_lead():
    lead = dc.tf([1, 0.5], 1, dt=0.5)
    check(lead * dc.tf(1, 1, dt=0.5, delay=1.5), values(([1, 0.5], [1, 0, 0, 0]), 0.5))
    both = (lead + dc.tf(1, 1, dt=0.5, delay=0.5)) * dc.tf(1, [1, 0], dt=0.5)
    check(both, values(([1, 0.5, 1], [1, 0, 0]), 0.5))


def test_an_improper_matrix():
    pids = control.tf([[PID[0], [1, 0]], [[0], [2]]], [[PID[1], [1]], [[1], [1]]])
    plant = dc.StateSpace(-np.eye(2), [[1, 2], [3, 4]], np.eye(2))
    K, G = pids(1j * W).transpose(2, 0, 1), plant.frequency_response(W)
    np.testing.assert_allclose((pids * plant).frequency_response(W), K @ G)
    np.testing.assert_allclose((plant * pids).frequency_response(W), G @ K)


@pytest.mark.parametrize(("dt", "pole"), [(None, 1), (None, 0), (0.1, 1.5), (0.1, 1)])
def test_a_cancelled_unstable_pole_is_kept(dt, pole):
    zero, plant = dc.tf([1, -pole], 1, dt=dt), dc.tf(0.1, np.poly([pole, -0.5]), dt=dt)
    assert not dc.margins(zero * plant).stable and not dc.margins(plant * zero).stable


def test_what_is_still_improper_is_refused():
    pid = dc.tf(*PID) * dc.tf([1, 1], [1, 2])
    for use in (dc.margins, dc.to_control, lambda k: dc.lqr(k, 1, 1), lambda k: k.hinf_norm()):
        with pytest.raises(dc.InputError, match="improper"):
            use(pid)
    with pytest.raises(dc.InputError, match="`loop` is improper"):
        dc.margins(control.tf(*PID))


def test_gains_are_differentiable(x64):
    def cost(kd, pole):
        loop = dc.tf([kd, 2.0, 1.0], [1, 0]) * dc.tf(1, [1, pole, 3, 1])
        return loop.feedback().h2_norm()

    slope = (cost(0.5 + 1e-6, 3.0) - cost(0.5 - 1e-6, 3.0)) / 2e-6
    assert jax.jit(jax.grad(cost))(0.5, 3.0) == pytest.approx(slope, rel=1e-5)
    assert np.isnan(jax.jit(lambda k: dc.tf([k, 1.0], 1).D)(1.0))
