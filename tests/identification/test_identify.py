import json

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.signal
from typer.testing import CliRunner

import dcontrol as dc
from dcontrol.cli.main import app
from tests.common import pendulum

NUM, DEN = [0, 0.1, 0.08], [1, -1.5, 0.7]


def linear_log(seed, steps=400, noise=0.02):
    """In awkward units, with offsets."""
    rng = np.random.default_rng(seed)
    u = np.repeat(rng.normal(size=steps // 2), 2)
    y = scipy.signal.lfilter(NUM, DEN, u) + noise * rng.normal(size=steps)
    return dc.Log(5e3 + 1e3 * u, 0.3 + 1e-3 * y, dt=0.1, inputs=["in"], outputs=["out $"])


def rmse(model, log):
    return np.sqrt(np.nanmean((model.simulate(log) - log.y) ** 2))


@pytest.fixture(scope="module")
def linear():
    logs = [linear_log(0), linear_log(1)]
    u, y = logs[1].u.copy(), logs[1].y.copy()
    y[::7], u[100:120], y[100:120] = np.nan, np.nan, np.nan
    logs[1] = dc.Log(u, y, dt=0.1, inputs=["in"], outputs=["out $"])
    return dc.identify(logs, model="linear")


def test_a_linear_model_finds_the_order_the_poles_and_the_noise(linear):
    A = dc.linearize(linear.plant, np.zeros(2), [5e3]).A
    np.testing.assert_allclose(np.poly(A), DEN, atol=5e-3)
    assert linear.plant.signals.sensor_noise[0] == pytest.approx(2e-5, rel=0.1)
    assert linear.rmse[0] == pytest.approx(2e-5, rel=0.25)
    assert rmse(linear, linear_log(2)) < 2.2e-5


def test_a_free_run_sees_only_the_first_outputs(linear):
    log = linear_log(2)
    y = np.where(np.arange(len(log))[:, None] < 50, log.y, 7.0)
    assert np.array_equal(linear.simulate(dc.Log(log.u, y, dt=0.1)), linear.simulate(log))
    assert linear.simulate(log[:20]).shape == (20, 1)


def test_a_model_is_saved_and_plotted(linear, tmp_path):
    dc.save(linear, tmp_path / "model")
    again = dc.load(tmp_path / "model")
    assert np.array_equal(again.simulate(linear_log(2)), linear.simulate(linear_log(2)))
    assert repr(again) == repr(linear)
    figure = again.plot(tmp_path / "plot.png")
    assert np.isfinite(figure.axes[0].lines[1].get_ydata()).sum() > 100


def test_a_fitted_plant_serves_a_task(linear):
    cost = lambda y, u, r: 1e6 * (y[0] - r[0]) ** 2 + 1e-7 * (u[0] - 5e3) ** 2
    task = dc.Task(linear.plant, output_cost=cost, goal={"out $": 0.3005}, horizon=40)
    assert task.goal.u[0] == pytest.approx(5e3 + 500 / 0.9, rel=0.01)
    assert dc.margins(task, dc.LatentLQR(task, hidden=(3,))).stable


def test_a_network_learns_a_pendulum_from_its_wrapped_angle():
    plant = pendulum(dt=0.05, outputs=("angle",), sensor_noise=0.005, input_limits=None)

    def log(seed):
        push = np.repeat(np.random.default_rng(seed).normal(0, 8, 200), 5)

        def law(y):
            return 3 * jnp.cos(y)

        damped = dc.WithDerivative(law, 0.4, dt=0.05)
        run = dc.simulate(plant, damped, [3.0, 0], steps=1000, disturbance=push, seed=seed)
        return dc.Log(run.u + push[:, None], np.angle(np.exp(1j * run.y)), dt=0.05)

    model = dc.identify(log(0), angles=["y0"], width=10)
    task = dc.Task(model.plant, output_cost=lambda y, u, r: y @ y + u @ u, horizon=10)
    poles = np.linalg.eigvals(dc.linearize(model.plant, task.goal.x, task.goal.u).A)
    np.testing.assert_allclose(np.sort(np.log(poles)) / 0.05, [-3.132, 3.132], rtol=0.05)


def test_a_grey_box_finds_its_parameters_within_their_standard_errors(tmp_path):
    def motor(x, u, p):
        return (p["gain"] * p["twin"] * u - x - p["drag"] * x**3) / p["lag"]

    true = {"gain": 2.0, "lag": 0.5, "drag": 0.3, "twin": 1.0}
    options = {"dt": 0.1, "states": 1, "inputs": 1, "delay": 0.2, "substeps": 2}
    plant = dc.continuous(motor, params=true, sensor_noise=0.05, **options)
    guess = dc.continuous(motor, params=true | {"gain": 1.0, "lag": 1.0, "drag": 0.1}, **options)
    u, names, scores = np.repeat(np.random.default_rng(0).normal(size=60), 5), ["drag", "gain"], []
    for seed in range(8):
        log = dc.Log(u, dc.simulate(plant, u, [0.0], seed=seed).y, dt=0.1)
        model = dc.identify(log, model=guess, fit=[*names, "lag"])
        scores += [(model.params[k] - true[k]) / model.std_errors[k] for k in [*names, "lag"]]
    assert 0.5 < np.sqrt(np.mean(np.square(scores))) < 1.6
    assert (model.params["twin"], model.std_errors["twin"]) == (1, 0)

    dc.save(model, tmp_path / "model")
    assert dc.load(tmp_path / "model", function=guess).params == model.params
    unseen = dc.identify(log, model=guess).std_errors
    assert (unseen["gain"], unseen["twin"], np.isfinite(unseen["lag"])) == (np.inf, np.inf, True)


def test_the_fit_command(tmp_path, monkeypatch):
    monkeypatch.setattr("dcontrol.cli.main._keep_compiled_code", lambda: None)
    log, path = linear_log(0), tmp_path / "log.csv"
    np.savetxt(path, np.c_[log.t, log.u, log.y], delimiter=",", header="t,a,b", comments="")
    command = ["fit", str(path), "--inputs", "a", "--time", "t", "--model", "linear"]
    result = CliRunner().invoke(app, [*command, "--outputs", "2", "--states", "2", "--json"])
    assert json.loads(result.stdout)["rmse"]["b"] == pytest.approx(2e-5, rel=0.3)
    assert CliRunner().invoke(app, [*command, "--outputs", "c"]).exit_code == 2
    assert CliRunner().invoke(app, [*command, "--outputs", "b", "-o", str(path)]).exit_code == 2


@pytest.mark.parametrize(
    ("logs", "options", "message"),
    [
        (lambda: dc.Log(np.ones(99), np.arange(99), dt=1), {}, "constant"),
        (lambda: dc.Log(np.arange(99), np.ones(99), dt=1), {}, "constant"),
        (lambda: dc.Log(np.ones(9), np.ones(8), dt=1), {}, "lengths do not match"),
        (lambda: linear_log(0)[:20], {}, "at least 30"),
        (lambda: [linear_log(0), dc.Log(np.arange(9), np.ones(9), dt=1)], {}, "dt = 1"),
        (lambda: linear_log(0), {"model": "cubic"}, "'cubic'"),
        (lambda: linear_log(0), {"angles": ["tilt"]}, "'tilt'"),
        (lambda: linear_log(0), {"states": 200}, "limits"),
    ],
)
def test_bad_input_is_named(logs, options, message):
    with pytest.raises(dc.InputError, match=message):
        dc.identify(logs(), **options)
