"""A user's own policy, wrapper, encoder and loss term are trained, checked, saved and exported."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import dcontrol as dc
from tests.common import balancing, linear_plant, pendulum
from tests.export.harness import Controller, needs_cc

A, B = np.array([[1.05, 0.1], [0, 1]]), np.array([[0], [0.1]])


def make_task(C=None, **options):
    return balancing(linear_plant(A, B, C, dt=0.1, discrete=True, **options), horizon=80)


class Lead(dc.Policy):
    """A lead compensator on one output, whose pole is not to be trained."""

    gains: jax.Array
    pole: jax.Array
    dt: float = 0.1
    outputs: int = 1

    def init(self, y):
        return y

    def step(self, state, y):
        return state + self.pole * (y - state), -self.gains[0] * y - self.gains[1] * (y - state)

    def step_sizes(self, scales):
        return eqx.tree_at(lambda p: p.pole, super().step_sizes(scales), np.zeros(()))


class RateLimited(dc.Policy):
    wraps = "inner"

    inner: dc.Policy
    most: float = 5.0

    def init(self, y):
        return {"inner": self.inner.init(y), "u": jnp.zeros(1)}

    def step(self, state, y, reference=None, applied=None):
        last = state["u"] if applied is None else applied
        inner, wanted = self.inner.step(state["inner"], y, reference, last)
        u = jnp.clip(wanted, last - self.most, last + self.most)
        return {"inner": inner, "u": u}, u


class FilteredRate(dc.encoders.Encoder):
    pole: jax.Array

    def init(self, scaling, y):
        return scaling.deviation_of(y, None).error

    def features(self, scaling, memory, now):
        rate = now.deviation.error - memory
        vector = jnp.concatenate([now.deviation.error, rate, now.last_input])
        return memory + jax.nn.sigmoid(self.pole) * rate, (vector,)


def lead(*gains):
    return Lead(jnp.array(gains), jnp.array(0.9))


STARTS = {
    "policy": lambda task: lead(3.0, 10.0),
    "wrapper": lambda task: RateLimited(dc.LatentLQR(task, hidden=(4,), latent=4)),
    "encoder": lambda task: dc.LatentLQR(task, encoder=FilteredRate(jnp.array(1.0)), latent=3),
}
TEMPLATES = {
    "policy": lambda task: lead(0.0, 0.0),
    "wrapper": lambda task: RateLimited(dc.PID(1.0, dt=0.1)),
    "encoder": lambda task: FilteredRate(jnp.array(0.0)),
}


@pytest.fixture(scope="module")
def task():
    return make_task([[1, 0]], input_limits=(-4, 4))


@pytest.fixture(scope="module", params=STARTS)
def trained(request, task):
    start = STARTS[request.param](task)
    return request.param, start, dc.train(task, start, effort=0.25, progress=False)


def closed_loop(policy, x, steps=80):
    """In NumPy, with none of the library's simulation."""
    state, inputs = policy.init(jnp.asarray(x[:1])), []
    for _ in range(steps):
        state, u = policy.step(state, jnp.asarray(x[:1]))
        x = A @ x + B @ np.clip(u, -4, 4)
        inputs.append(float(u[0]))
    return x, np.array(inputs)


def test_it_is_trained_and_checked(trained, task):
    name, start, run = trained
    assert type(run.policy) is type(start) and run.margins.stable
    assert run.evaluation.cost < dc.evaluate(task, start, seed=2**31).cost
    assert np.abs(closed_loop(run.policy, np.array([0.2, 0.1]))[0]).max() < 5e-3
    if name == "policy":
        assert run.policy.pole == start.pole and run.policy.dt == 0.1
    else:  # The latent LQR inside has had its own losses, and has its own Riccati gain.
        core = getattr(run.policy, "inner", run.policy)
        P = scipy.linalg.solve_discrete_are(core.A, core.B, core.Q, core.R)
        K = np.linalg.solve(core.R + core.B.T @ P @ core.B, core.B.T @ P @ core.A)
        np.testing.assert_allclose(core.K, K, 1e-6, 1e-8)
        assert run.history["prediction_error"][-1] < 0.5
    if name == "encoder":
        assert type(run.policy.encoder) is FilteredRate and run.policy.encoder.pole != 1


def test_it_is_saved(trained, task, tmp_path):
    name, _, run = trained
    dc.save(run.policy, tmp_path / "a")
    loaded, x = dc.load(tmp_path / "a", function=TEMPLATES[name](task)), np.array([0.2, 0.1])
    np.testing.assert_array_equal(closed_loop(loaded, x, 5)[1], closed_loop(run.policy, x, 5)[1])


@needs_cc
def test_it_is_exported(trained, task, tmp_path):
    policy, x = trained[2].policy, np.array([0.2, 0.1])
    expected, controller = (
        closed_loop(policy, x, 20)[1],
        Controller(policy, tmp_path, plant=task.plant),
    )
    controller.init(x[:1])
    for wanted in np.clip(expected, -4, 4):
        u = controller.step(x[:1])
        assert u[0] == pytest.approx(wanted, abs=1e-4)
        x = A @ x + B @ u


def test_a_changed_encoder_is_read_again_and_refused_on_loading(task, tmp_path):
    weight = [1.0]

    class Scaled(dc.encoders.Encoder):
        def features(self, scaling, memory, now):
            return memory, (weight[0] * now.deviation.error,)

    policy, y = dc.LatentLQR(task, encoder=Scaled(), latent=2), np.array([1e-3])
    both = (policy, dc.LatentMPC(policy, horizon=2))
    first = lambda: (
        [p.step(p.init(y), y)[1] for p in both]
        + [dc.simulate(task.plant, policy, [1e-3, 0], steps=1).u[0]]
    )
    before = first()
    dc.save(policy, tmp_path / "a")
    weight[0] = 2.0
    np.testing.assert_allclose(first(), 2 * np.array(before), 1e-4)
    with pytest.raises(dc.ArchiveError, match="is not the `encoder` that was saved"):
        dc.load(tmp_path / "a", function=Scaled())


def test_an_encoder_must_vanish_at_the_goal(task):
    class Biased(dc.encoders.Encoder):
        def features(self, scaling, memory, now):
            return memory, (now.deviation.error + 1,)

    with pytest.raises(dc.InputError, match="Biased must be zero at the goal"):
        dc.LatentLQR(task, encoder=Biased())


def test_a_wrapper_passes_on_what_the_policy_inside_says(tmp_path):
    task = balancing()
    wrapped = RateLimited(dc.MLP(task, hidden=(3,)))
    with pytest.raises(dc.InputError, match="made for dt"):
        dc.margins(pendulum(dt=0.01), wrapped)
    with pytest.raises(dc.InputError, match="made for the outputs"):
        dc.margins(task.plant.replace(outputs=("rate", "angle")), wrapped)
    planner = dc.MPC(task, horizon=3)
    with pytest.raises(dc.InputError, match="MPC runs a solver"):
        dc.export_c(RateLimited(planner), tmp_path)
    found = [dc.margins(task, policy).phase_deg for policy in (planner, RateLimited(planner))]
    assert found[0] == pytest.approx(found[1], rel=1e-6)


class Gain(eqx.Module):
    k: jax.Array

    def __call__(self, y):
        return -self.k * y


def test_a_loss_term_counts_against_the_logarithm_of_the_cost():
    plant = linear_plant([[0.9]], [[1.0]], dt=1, discrete=True)
    task = dc.Task(
        plant, cost=lambda x, u: x @ x + 0.1 * u @ u, start=dc.uniform(-1, 1), horizon=60
    )
    k = np.linspace(0, 1, 1001)
    best = k[np.argmin(np.log((1 + 0.1 * k**2) / (1 - (0.9 - k) ** 2)) + 4 * k**2)]
    run = dc.train(task, Gain(jnp.array([0.8])), losses=[lambda p: 4 * p.k**2], progress=False)
    assert best < 0.4 and run.policy.k[0] == pytest.approx(best, abs=0.03)


def test_a_loss_term_can_move_a_latent_model():
    task = make_task()
    start = dc.LatentLQR(task, hidden=(3,), latent=3)
    spare = lambda policy: policy.A[2, 2]
    losses = [lambda policy: 10 * (spare(policy) - spare(start) + 0.1) ** 2]
    run = dc.train(task, start, losses=losses, effort=0.25, progress=False)
    assert spare(run.policy) < spare(start) - 0.03


@pytest.mark.parametrize(
    ("losses", "message"),
    [
        (lambda p: 0.0, "`losses` must be a list"),
        ([3], r"`losses\[0\]` must be a function"),
        ([lambda p: p.gains], "must return one number"),
        ([lambda p: p.gain], "no attribute 'gain'"),
    ],
)
def test_a_bad_loss_term_is_refused_before_training(losses, message, task):
    with pytest.raises(dc.InputError, match=message):
        dc.train(task, lead(3.0, 10.0), losses=losses)
