import itertools

import numpy as np
import pytest

import dcontrol as dc

MAZE = ["S.#.", ".#..", "...G"]


def test_the_posterior_counts_the_paths_that_reach_the_goal():
    plan, visits = dc.plan_on_grid(MAZE, steps=6), np.zeros((7, 3, 4))
    for moves in itertools.product([(-1, 0), (1, 0), (0, -1), (0, 1), (0, 0)], repeat=6):
        path = [(0, 0)]
        for a, b in moves:
            r, c = path[-1][0] + a, path[-1][1] + b
            free = 0 <= r < 3 and 0 <= c < 4 and MAZE[r][c] != "#" and path[-1] != (2, 3)
            path.append((r, c) if free else path[-1])
        visits[(range(7), *zip(*path, strict=True))] += path[-1] == (2, 3)
    np.testing.assert_allclose(plan.posterior, visits / visits[0, 0, 0], atol=1e-12)
    assert plan.moves == ["down", "down", "right", "right", "right", "stay"]


def test_a_goal_that_is_too_far_is_an_error():
    with pytest.raises(dc.SolveError, match="4 steps"):
        dc.plan_on_grid(MAZE, steps=4)
