import math

import diffrax
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate
import scipy.linalg

import dcontrol as dc
from dcontrol.model import sampled
from plants import motor, reactor
from plants import pendulum as gym_pendulum
from tests.common import differences, linear_plant, pendulum, swing


def exact_step(x, u, dt=0.02):
    field = lambda t, x: [x[1], 9.81 * np.sin(x[0]) + u]
    return scipy.integrate.solve_ivp(field, (0, dt), x, "DOP853", rtol=1e-12, atol=1e-14).y[:, -1]


def test_a_step_is_accurate_and_clips_its_input():
    found = pendulum(dt=0.5).step([2.0, 3.0], [100.0])
    assert found.dtype == np.float64
    np.testing.assert_allclose(found, exact_step([2.0, 3.0], 6.0, 0.5), rtol=1e-7)


@pytest.mark.parametrize(
    "solver",
    [
        diffrax.Euler(),
        diffrax.Tsit5(),
        diffrax.Kvaerno3(),
        diffrax.KenCarp3(),
        diffrax.SemiImplicitEuler(),
    ],
    ids=lambda solver: type(solver).__name__,
)
def test_any_diffrax_solver(solver):
    found = pendulum(solver=solver).step([2.0, 3.0], [1.0])
    np.testing.assert_allclose(found, exact_step([2.0, 3.0], 1.0), rtol=1e-5)


@pytest.mark.parametrize(
    ("solver", "order"), [(None, 4), (diffrax.Heun(), 2), (diffrax.Bosh3(), 3)]
)
def test_convergence_order(solver, order):
    steps = [pendulum(dt=0.2, solver=solver, substeps=n).step([2.0, 3.0], [1.0]) for n in (8, 16)]
    coarse, fine = np.abs(steps - exact_step([2.0, 3.0], 1.0, 0.2)).max(1)
    assert np.log2(coarse / fine) == pytest.approx(order, abs=0.3)


@pytest.mark.parametrize("inductance", [2e-4, 2e-8])
def test_a_stiff_plant_has_the_right_step_and_jacobian_even_at_rest(inductance, x64):
    plant = motor.plant().replace(params={"inductance": inductance, "load": 0.0})
    exact = dc.linearize(plant, [0, 0], [0], continuous=True)
    hold = scipy.linalg.expm(np.block([[exact.A, exact.B], [np.zeros((1, 3))]]) * plant.dt)[:2]
    np.testing.assert_allclose(plant.step([10, 1], [5]), hold @ [10, 1, 5], rtol=1e-5)
    np.testing.assert_allclose(
        dc.linearize(plant, [0, 0], [0]).A, hold[:, :2], rtol=1e-8, atol=1e-12
    )
    by_reverse_mode = jax.jacrev(plant.step)(jnp.zeros(2), jnp.zeros(1))
    np.testing.assert_allclose(by_reverse_mode, hold[:, :2], rtol=1e-5, atol=1e-8)


def test_derivatives_reach_parameters_and_captured_values(x64):
    def end(length, push):
        f = lambda x, u, p: swing(x, u + push, p)
        plant = dc.continuous(
            f, dt=0.1, states=2, inputs=1, params={"length": length, "inertia": 1}
        )
        return plant.step(jnp.array([1.0, 0.5]), jnp.zeros(1))[1]

    expected = differences(lambda v: end(*map(float, v)), [0.8, 0.3])
    np.testing.assert_allclose(jax.grad(end, (0, 1))(0.8, 0.3), expected, rtol=1e-6)


def test_the_pendulum_is_gymnasiums():
    env, task = gymnasium.make("Pendulum-v1").unwrapped, gym_pendulum.task()
    env.reset(seed=0)
    for u in np.random.default_rng(0).uniform(-1, 3, (200, 1)):
        x = env.state
        y, reward, *_ = env.step(u)
        np.testing.assert_allclose(task.plant.step(x, u), env.state, rtol=1e-12)
        np.testing.assert_allclose(task.plant.observe(env.state), y, atol=1e-6)
        assert gym_pendulum.cost(x, np.clip(u, -2, 2)) == pytest.approx(-reward, rel=1e-4, abs=1e-4)


def test_linearize_appends_the_held_inputs():
    plant = dc.discrete(
        lambda x, u, p: 0.5 * x + 2 * u,
        dt=0.1,
        states=["x"],
        inputs=["u"],
        output=lambda x, u, p: x + 3 * u,
        delay=0.1,
    )
    system = dc.linearize(plant, 0, 0)
    assert system.states == ("x", "u[-1]", "u[-2]")
    assert system.A.tolist() == [[0.5, 2, 0], [0, 0, 0], [0, 1, 0]]
    assert (system.C.tolist(), system.D.tolist()) == ([[1, 0, 3]], [[0]])
    assert dc.simulate(plant, [1.0, 0, 0, 0], [0]).y.ravel().tolist() == [0, 0, 5, 1]


def test_local_jacobians_are_continuous_time_for_both_kinds():
    path = dc.simulate(pendulum(), np.zeros((5, 1)), [1.0, 0.0])
    along = dc.local_jacobians(pendulum(params={"length": 1, "inertia": 4}), path.x, path.u)
    np.testing.assert_allclose(along.B, np.tile([[0], [0.25]], (5, 1, 1)))
    stepped = linear_plant([[1]], [[0.3]], [[2]], dt=0.1, discrete=True)
    found = dc.local_jacobians(stepped, [0], [0])
    assert (found.B.item(), found.C.item()) == pytest.approx((3, 2))


def test_trim_in_awkward_units_and_its_derivative(x64):
    plant = reactor.plant()
    found = dc.trim(plant, x=[0.9, 330], fix={"temperature": 350})
    np.testing.assert_allclose(plant.step(found.x, found.u), found.x, rtol=1e-11)
    assert found.u == pytest.approx(300, abs=0.01)
    holding = lambda temperature: dc.trim(plant, x=found.x, fix={"temperature": temperature}).u[0]
    assert jax.grad(holding)(350.0) == pytest.approx(differences(holding, 350.0, 1e-3), rel=1e-6)


def test_a_sampled_state_is_a_vector_and_back():
    plant, z = pendulum(delay=0.04), jnp.arange(4.0)
    state = sampled.from_vector(plant, z)
    assert state.held.tolist() == [[2], [3]] and state.vector.tolist() == z.tolist()


def test_a_misspelt_keyword_is_refused():
    with pytest.raises(TypeError, match="input_limit"):
        dc.discrete(lambda x, u, p: x + u, dt=1, states=1, inputs=1, input_limit=(0, 1))


def test_trim_finds_its_own_guess_and_respects_limits():
    tank = dc.continuous(lambda x, u, p: u**2 - jnp.sqrt(x), dt=1, states=["h"], inputs=["q"])
    assert abs(dc.trim(tank, fix={"h": 16}).u) == pytest.approx(2)
    with pytest.raises(dc.SolveError, match=r"torque = -8\.25.*outside its limits"):
        dc.trim(pendulum(), fix={"angle": 1.0})
    found = jax.vmap(lambda a: dc.trim(pendulum(), fix={"angle": a}))(jnp.array([0.1, 1.0]))
    assert found.ok.tolist() == [True, False]
    np.testing.assert_allclose(found.u[:, 0], [-9.81 * np.sin(0.1), np.nan], rtol=1e-5)


def test_replace_keeps_the_delay_and_the_noise_intensity():
    plant = pendulum(delay=0.04, process_noise=0.2).replace(dt=0.005, params={"length": 2})
    assert (plant.delay, plant.params) == (0.04, {"length": 2, "inertia": 1})
    np.testing.assert_allclose(plant.signals.process_noise, 0.1)
    with pytest.raises(dc.InputError, match="'mass', which is not one of"):
        plant.replace(params={"mass": 1})


def test_an_output_that_turns_with_an_angle_wraps_too():
    plant = pendulum(output=lambda x, u, p: jnp.array([x[1], x[0], jnp.sin(x[0])]))
    assert plant.signals.output_angles.tolist() == [False, True, False]


def test_a_changed_global_is_not_served_from_old_compiled_code():
    settings = {"gain": 1.0}
    f = lambda x, u, p: settings["gain"] * x
    for settings["gain"] in (2.0, 3.0):
        assert dc.discrete(f, dt=1, states=1, inputs=1).step(1, 0) == settings["gain"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"f": lambda x, u, p: x[:1]}, r"`f` must return a vector of shape \(2,\)"),
        ({"f": lambda x, u, p: np.sin(x)}, "`f` passes a traced value to NumPy"),
        ({"f": lambda x, u, p: x if x[0] > 0 else -x}, "`f` uses a Python `if`"),
        ({"f": lambda x, u, p: x * math.sin(x[0])}, "`f` needs a plain number"),
        ({"f": lambda x, u, p: x * x[2]}, "`f` failed.*IndexError"),
        ({"f": lambda x, u: x}, "`f` failed when called with 3"),
        ({"input_limits": (1, -1)}, "`input_limits` is reversed"),
        ({"dt": 0}, "`dt` must be a positive"),
        ({"delay": 0.15}, "`delay` must be a multiple"),
        ({"angles": ["tilt"]}, "`angles` names 'tilt'"),
        ({"sensor_noise": [1, 2, 3]}, "`sensor_noise` must have shape"),
        ({"params": {"a": float("nan")}}, r"`params\['a'\]` contains NaN"),
        ({"solver": "rk4"}, "`solver` must be a diffrax solver"),
        ({"states": ["a", "a"]}, "`states` has the same name twice"),
    ],
)
def test_bad_input_names_the_argument(options, message):
    with pytest.raises(dc.InputError, match=message):
        dc.continuous(**{"f": lambda x, u, p: x, "dt": 0.1, "states": 2, "inputs": 1} | options)
