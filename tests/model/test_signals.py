"""Signals go by name, and limits are read in one way only."""

import numpy as np
import pytest

import dcontrol as dc
from tests.common import POLICIES, balancing, linear_plant, pendulum


@pytest.mark.parametrize("name", ["static", "derivative", "lqg", "mpc"])
def test_a_policy_fits_only_its_own_signals(name, tmp_path):
    policy = dc.MPC(balancing(), horizon=2) if name == "mpc" else POLICIES[name]()
    for plant in (pendulum(outputs=("rate", "angle")), pendulum(inputs=("Torque",))):
        for call in (
            lambda plant: dc.margins(plant, policy),
            lambda plant: dc.simulate(plant, policy, [0, 0], steps=1),
            lambda plant: dc.evaluate(balancing(plant), policy),
            lambda plant: dc.train(balancing(plant), policy),
        ):
            with pytest.raises(dc.InputError, match="was made for the"):
                call(plant)


def test_names_from_a_count_match_any_and_others_can_be_changed():
    policy, other = POLICIES["lqg"](), pendulum(states=("q", "w"), inputs=("m",), angles="q")
    assert dc.margins(pendulum(states=2, inputs=1, angles="x0"), policy)
    assert dc.margins(other.replace(inputs=["torque"], outputs=["angle", "rate"]), policy)
    counted = pendulum(states=2, inputs=1, angles=())
    rest = dc.trim(counted)
    design = dc.lqr(dc.linearize(counted, rest.x, rest.u), np.eye(2), 1)
    swapped = pendulum(states=2, inputs=1, angles=(), outputs=("x1", "x0"))
    with pytest.raises(dc.InputError, match="same order"):
        dc.margins(swapped, design.policy(rest))
    with pytest.raises(dc.InputError, match="The design has the outputs"):
        design.policy(dc.trim(swapped))


@pytest.mark.parametrize("outputs", [("angle", "Rate"), ("a", "b"), ("anlge",), 1])
def test_a_misspelt_output_is_an_error(outputs):
    with pytest.raises(dc.InputError, match="not one of: angle, rate"):
        pendulum(outputs=outputs)


def two_inputs(limits):
    return linear_plant(-np.eye(2), np.eye(2), dt=1, input_limits=limits).input_limits


@pytest.mark.parametrize(
    ("given", "low", "high"),
    [
        ({"u1": (0, 5), "u0": (-1, 1)}, [-1, 0], [1, 5]),
        ({"u1": (None, 5)}, [-np.inf, -np.inf], [np.inf, 5]),
        (([-1, -2], [1, 2]), [-1, -2], [1, 2]),
        ((np.array([-1, 1]), np.array([0, 5])), [-1, 1], [0, 5]),
        ((0, [1, 2]), [0, 0], [1, 2]),
    ],
)
def test_limits(given, low, high):
    np.testing.assert_array_equal(two_inputs(given), [low, high])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([(-2, 1), (0, 3)], "two ways"),
        (((-2, 1), (0, 3)), "two ways"),
        (np.array([[-2, 1], [0, 3]]), "two ways"),
        ([np.array([-2, 1]), np.array([0, 3])], "two ways"),
        ([(0, 1), (0, 1), (0, 1)], "name: "),
        ({"U0": (0, 1)}, "not one of"),
        ({"u0": (1, 0)}, "reversed"),
    ],
)
def test_limits_that_are_unclear(given, message):
    with pytest.raises(dc.InputError, match=message):
        two_inputs(given)
