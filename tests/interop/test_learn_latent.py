import gymnasium
import numpy as np
import pytest

import dcontrol as dc
from dcontrol.interop.gymnasium.learn_latent import _chosen
from plants import pendulum


class Counted(gymnasium.Wrapper):
    count = 0

    def step(self, action):
        self.count += 1
        return super().step(action)


def balances(policy):
    corners = 0.3 * np.array([[1, 1], [1, -1], [-1, 1], [-1, -1]])
    return np.abs(dc.simulate(pendulum.plant(), policy, corners, steps=100).x[:, -1]).max() < 0.02


def test_the_loop_balances_a_pendulum_and_counts_its_steps():
    env, near = Counted(gymnasium.make("Pendulum-v1")), {"x_init": 0.3, "y_init": 0.3}
    run = dc.learn_latent(
        env, latent=4, R=0.001, steps=2000, rounds=3, episode_steps=20, options=near
    )
    assert run.steps == env.count == sum(map(len, run.logs)) == 2000
    assert run.history[-1].cost < 0.1 * run.history[0].cost and "2000 steps" in repr(run)
    assert balances(run.policy)


def test_a_fit_to_whole_swings_keeps_to_the_top():
    fit = dc.fit_latent(dc.collect("Pendulum-v1", steps=10_000), latent=4, R=0.001)
    poles = np.sort(np.linalg.eigvals(fit.policy.A).real)[-2:]
    true = np.linalg.eigvals(dc.linearize(pendulum.plant(), [0, 0], [0]).A)
    np.testing.assert_allclose(poles, np.sort(true), atol=0.02)
    assert fit.coverage < 0.2 and "local" in repr(fit) and balances(fit.policy)
    np.testing.assert_allclose(fit.policy.goal.y, [1, 0, 0], atol=0.01)


def test_bad_settings_cost_no_steps():
    env = Counted(gymnasium.make("Pendulum-v1"))
    with pytest.raises(dc.InputError, match="`R`"):
        dc.learn_latent(env, latent=2, R=-1)
    assert not env.count


def test_an_earlier_fit_is_kept_only_if_it_was_clearly_better():
    rng = np.random.default_rng(0)

    def rounds(*means):
        episode = lambda cost: dc.Log(np.ones(5), np.ones(5), dt=1, cost=np.full(5, cost))
        return [[episode(rng.normal(mean)) for _ in range(20)] for mean in means]

    assert _chosen(rounds(6, 6, 5.6, 6)) == -1
    assert _chosen(rounds(9, 5, 1, 6)) == 1
