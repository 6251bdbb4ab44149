import control
import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
import scipy.signal

import dcontrol as dc

W = np.array([0.03, 0.7, 2.9])
MODES = {
    "unstable": [[0.7]],
    "integrator": [[0.0]],
    "double integrator": [[0.0, 1], [0, 0]],
    "triple integrator": np.eye(3, k=1),
    "oscillator": [[0.0, 2], [-2, 0]],
    "growing": [[0.3, 1], [-1, 0.3]],
}


def plant_with(mode, seed, dt, hidden=False):
    """A random plant with this mode. For odd seeds, only one output sees it."""
    rng, k, m = np.random.default_rng(seed), len(MODES[mode]), 2 + seed % 3 // 2
    A = scipy.linalg.block_diag(MODES[mode], -np.diag([1.0, 2.5]) * rng.uniform(0.8, 1.2))
    B, C, T = rng.normal(size=(k + 2, m)), rng.normal(size=(m, k + 2)), rng.normal(size=A.shape)
    C[0 if hidden else 1 if seed % 2 else m :, :k] = 0
    T = np.linalg.qr(T)[0]
    plant = dc.StateSpace(T @ A @ T.T, T @ B, C @ T.T)
    return plant if dt is None else plant.sample(dt)


def over_one_denominator(system):
    columns = [
        scipy.signal.ss2tf(system.A, system.B, system.C, system.D, j) for j in range(len(system.D))
    ]
    num = [[column[0][i] for column in columns] for i in range(len(system.D))]
    return control.tf(num, [[column[1] for column in columns]] * len(num), system.dt or 0)


def matrix(entries, dt=0):
    num, den = ([[np.atleast_1d(e[k]) for e in row] for row in entries] for k in (0, 1))
    return control.tf(num, den, dt)


@pytest.mark.parametrize("dt", [None, 0.3, 0.05])
@pytest.mark.parametrize("mode", MODES)
def test_a_state_space_plant_comes_back_with_its_own_modes(mode, dt):
    for seed in range(6):
        plant = plant_with(mode, seed, dt)
        back, (n, m) = dc.from_control(over_one_denominator(plant)), plant.B.shape
        assert len(back.A) == n, seed
        wanted = plant.frequency_response(W[1:])
        np.testing.assert_allclose(back.frequency_response(W[1:]), wanted, 1e-5, 1e-6)
        controller = -dc.lqg(plant, np.eye(n), np.eye(m), np.eye(n), np.eye(m)).controller
        truth, found = dc.margins(controller * plant), dc.margins(controller * back)
        assert found.stable and found.disk == pytest.approx(truth.disk, rel=3e-3), seed


@pytest.mark.parametrize("dt", [None, 0.3, 0.05])
@pytest.mark.parametrize("mode", MODES)
def test_a_mode_that_no_output_sees_is_kept(mode, dt):
    for seed in range(6):
        loop = over_one_denominator(0.01 * plant_with(mode, seed, dt, hidden=True))
        assert not dc.margins(loop).stable, seed


@pytest.mark.parametrize(
    ("dt", "roots"),
    [(0, [1]), (0, [0]), (0, [2j, -2j]), (0.1, [1]), (0.1, [1.2]), (0.1, [-1]), (0.1, [1j, -1j])],
)
def test_a_cancellation_in_any_entry_is_kept(dt, roots):
    factor, rng = np.poly(roots), np.random.default_rng(0)
    for trial in range(16):
        # A loop that is sound without the cancellation, and half the time has the same pole.
        lags = rng.uniform(0.9, 0.99, (2, 2, 3)) if dt else -rng.uniform(1, 3, (2, 2, 3))
        entries = [[(1e-7, np.poly(lag)) for lag in row] for row in lags]
        if trial >= 8:
            wanted = np.poly([0.5 if dt else -1] * len(roots))
            entries[0][0] = (np.polysub(wanted, factor), factor)
        assert dc.margins(matrix(entries, dt)).stable
        i, j = trial % 2, trial // 2 % 2
        entries[i][j] = tuple(np.polymul(part, factor) for part in entries[i][j])
        assert not dc.margins(matrix(entries, dt)).stable, trial


def test_a_cancellation_over_a_common_denominator_that_is_too_short():
    plant = matrix([[(3, [1, -1]), (0, 1)], [(0, 1), (3, [1, -1])]])
    controller = matrix([[([1, 3], [1, 2]), (0, 1)], [(0, 1), ([1, -1], [1, 2])]])
    assert not dc.margins(plant * controller).stable


@pytest.mark.parametrize(("gains", "states"), [([[1, 2], [3, 6]], 1), ([[1, 2], [-3, 4]], 2)])
@pytest.mark.parametrize("unit", [1, 1e-12])
def test_shared_integrators_count_by_the_rank_of_their_residue(gains, states, unit):
    gains = np.array(gains) * np.array([[1], [unit]])
    system = dc.from_control(matrix([[(k, [1, 0]) for k in row] for row in gains]))
    assert len(system.A) == states
    np.testing.assert_allclose(system.frequency_response(1.0), gains / 1j)


def test_a_product_with_a_pi_controller_on_each_input():
    plant = matrix([[(2, [1, 1]), (1, [3, 1])], [(-1, [2, 1]), (3, [5, 1])]])
    controller = matrix([[([2, 1], [1, 0]), (0, 1)], [(0, 1), ([1, 1], [1, 0])]])
    truth = dc.margins(dc.from_control(plant) * controller)
    assert truth.stable and dc.margins(plant * controller).disk == pytest.approx(truth.disk, 2e-3)


@pytest.mark.parametrize("dt", [None, 0.1])
def test_static_gains_belong_to_either_time_domain(dt):
    plant = dc.tf(0.2, [1, 0.5], dt=dt)
    for gain in (control.tf(2, 1), control.ss([], [], [], 2), control.tf(2, 1, True)):
        ours = dc.from_control(gain)
        for loop in (gain * plant, plant * gain, ours * plant, plant * ours):
            assert loop.dt == dt and dc.margins(loop).disk == dc.margins(2 * plant).disk
        assert (ours + plant).dt == ours.feedback(plant).dt == plant.feedback(gain).dt == dt
        assert dc.to_control(ours).dt is None and dc.to_control(ours).D == 2
        assert dc.margins(gain).stable
    assert dc.margins(control.ss([], [], [], np.diag([0.5, 0.2]))).disk == pytest.approx(3, 2e-3)


def test_names():
    names = ("arm.angle", "arm_angle", "u[-1]")
    system = dc.StateSpace(np.eye(3), np.ones(3), np.ones(3), dt=1, states=names, inputs=("a.u",))
    assert dc.to_control(system).state_labels == ["arm_angle_", "arm_angle", "u[-1]"]
    late = dc.StateSpace(0.5, 1, 1, dt=1, delay=2, inputs=("motor.volts",))
    assert dc.to_control(late).input_labels == ["motor_volts"]
    plant = control.ss(-1, 1, 1, 0, inputs="u", outputs="y", name="plant")
    controller = control.tf([2, 1], [1, 0], inputs="e", outputs="u", name="pi")
    loop = control.interconnect([plant, controller], inputs="e", outputs="y")
    assert dc.margins(loop).stable and dc.margins(loop).inputs[0].name == "e"
    assert dc.to_control(dc.from_control(loop)).state_labels == loop.state_labels


@pytest.mark.parametrize("dt", [0, 0.1])
def test_products_of_matrices_against_their_state_space_truth(dt):
    """Each entry of the plant is a block of its own. Some hold a pole that a zero will cancel."""
    rng, verdicts = np.random.default_rng(0), set()
    root = (lambda s: np.exp(s * dt)) if dt else (lambda s: s)
    for trial in range(60):
        pole, cancel = root(rng.choice([0.0, 0.3])), trial % 2
        lag = lambda: np.poly([root(-rng.uniform(1, 4))])
        entries = [[(rng.normal() * 0.2 * (dt or 1), lag()) for _ in "ab"] for _ in "ab"]
        entries[0][0] = (2 * (dt or 1), [1, -pole])
        entries[1][1] = (2 * (dt or 1), [1, -pole] if trial % 3 else lag())
        zeros = [
            pole if cancel and k == trial % 4 // 2 * bool(trial % 3) else root(-1) for k in (0, 1)
        ]
        first, second = (([1, -zero], lag()) for zero in zeros)
        plant, controller = matrix(entries, dt), matrix([[first, (0, 1)], [(0, 1), second]], dt)
        truth = dc.margins(dc.from_control(plant) * controller).stable
        assert not (truth and cancel)
        assert truth or not dc.margins(plant * controller).stable, trial
        assert dc.margins(controller * plant).stable <= truth, trial
        verdicts.add(truth)
    assert verdicts == {True, False}


@pytest.mark.parametrize("dt", [0, 0.1, 0.01])
def test_units_and_stiffness_cost_no_state_and_no_accuracy(dt):
    """For unrelated entries, a pole's McMillan degree is the best assignment of its powers."""
    rng = np.random.default_rng(0)
    place = lambda roots: np.atleast_1d(np.poly(np.exp(roots * dt) if dt else roots)).real
    lags = lambda least: -(10 ** rng.uniform(-1, 1 if dt else 3, least + rng.integers(2)))
    surplus = []
    for trial in range(40):
        pole = [[0.0], [0.5], [1j, -1j], [0.2 + 1j, 0.2 - 1j]][trial % 4]
        powers = rng.integers(0, 4 - len(pole), rng.integers(2, 4, 2))
        units = np.outer(*(10 ** rng.uniform(-6, 6, size) for size in powers.shape))
        entry = lambda k, unit, pole=pole: (unit * place(lags(0)), place(np.r_[pole * k, lags(1)]))
        given = matrix([list(map(entry, *row)) for row in zip(powers, units, strict=True)], dt)
        system = dc.from_control(given)
        growth = np.log(np.abs(system.poles)) / dt if dt else system.poles.real
        degree = powers[scipy.optimize.linear_sum_assignment(powers, maximize=True)].sum()
        surplus.append((growth > -0.02).sum() - degree * len(pole))
        wanted = given(np.exp(1j * W[1:] * dt) if dt else 1j * W[1:]).transpose(2, 0, 1)
        np.testing.assert_allclose(system.frequency_response(W[1:]), wanted, 1e-4)
    # Copies stay where merging would be inaccurate. That must be rare, and no state may be lost.
    assert min(surplus) == 0 and np.count_nonzero(surplus) <= (4 if dt == 0.01 else 0)
