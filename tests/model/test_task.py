import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dcontrol as dc
from dcontrol.model import episodes
from plants import motor, reactor
from tests.common import balancing, pendulum


def test_a_goal_by_name_or_typed_with_few_digits():
    assert balancing(goal={"angle": 0.3}).goal.u == pytest.approx(-9.81 * np.sin(0.3))
    task = dc.Task(reactor.plant(), cost=reactor.cost, goal=[0.5, 350], horizon=10)
    np.testing.assert_allclose(task.goal.x, [0.5, 350], rtol=1e-3)
    np.testing.assert_allclose(task.plant.step(task.goal.x, task.goal.u), task.goal.x, rtol=1e-10)


def test_each_episode_has_its_own_goal(x64):
    task = motor.task()
    drawn = episodes.draw(task, jax.random.key(0), 8, float)
    goals = episodes.goals(task, drawn)
    speed = drawn.reference[:, 0]
    np.testing.assert_allclose(goals.x[:, 0], speed)
    np.testing.assert_allclose(goals.x[:, 1], (2e-5 * speed + drawn.params["load"]) / 0.05)


def test_a_goal_state_gives_way_where_the_cost_does_not_look(x64):
    cost = lambda x, u: (x[0] - 100) ** 2
    task = dc.Task(motor.plant(), cost=cost, goal=[100, 0.44], vary={"load": (0, 0.04)}, horizon=9)
    goals = episodes.goals(task, episodes.corners(task))
    np.testing.assert_allclose(goals.x, [[100, 0.04], [100, 0.84]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"goal": [1.0, 0.0]}, "`goal`.*cannot be held.*outside its limits"),
        ({"goal": [0.0, 1.0]}, "`goal`.*cannot be held.*no equilibrium"),
        ({"goal": {"speed": 1}}, "`goal` names 'speed'"),
        ({"cost": lambda x, u: x}, "`cost` must return one number"),
        ({"cost": lambda x, u: jnp.log(x[0])}, "`cost` gives NaN"),
        ({"cost": None}, "either `cost` or `output_cost`"),
        ({"start": lambda key: jnp.full(2, jnp.nan)}, "`start` gives states that contain NaN"),
        ({"start": dc.uniform([0, 0, 0], 1)}, r"`start` must return a vector of shape \(2,\)"),
        ({"vary": {"length": (2, 1)}}, r"`vary\['length'\]` is reversed"),
        ({"references": (0, 1)}, "`references` needs an `output_cost"),
        ({"horizon": 2.5}, "`horizon` must be a whole number"),
        ({"plant": pendulum(params={"length": 0, "inertia": 1})}, "`f` gives NaN or infinity"),
    ],
)
def test_bad_input_names_the_argument(options, message):
    with pytest.raises(dc.InputError, match=message):
        balancing(**options)
