"""Planning by inference on a grid (Attias, 2003)."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..errors import InputError, SolveError
from ..runtime import checks

MOVES = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1), "stay": (0, 0)}


class GridPlan(NamedTuple):
    moves: list[str]
    cells: list[tuple[int, int]]
    """The (row, column) before each move and after the last."""
    posterior: np.ndarray
    """Of shape (steps + 1, rows, columns): where one is, given that the goal is reached."""


def plan_on_grid(rows: Sequence[str], *, steps: int) -> GridPlan:
    """Infer the moves from `S` to `G` past the walls `#`, given that `G` is seen after `steps`.

    A priori all moves are equally likely, and the goal is never left. One backward and one forward
    pass give the posterior; each move is the likeliest from its cell.
    """
    if len({len(row) for row in rows}) != 1 or any("".join(rows).count(c) != 1 for c in "SG"):
        raise InputError("`rows` must be strings of one length, with one S and one G among them.")
    grid = np.pad(np.array([list(row) for row in rows]), 1, constant_values="#")
    marks, cells = grid.ravel(), np.arange(grid.size)
    to = np.array([(cells + a * grid.shape[1] + b) % grid.size for a, b in MOVES.values()])
    to = np.where((marks[to] == "#") | np.isin(marks, ["#", "G"]), cells, to)

    # Logarithms, since the chance of getting far by luck is too small for a float.
    with np.errstate(divide="ignore"):
        later, earlier = [np.log(1.0 * (marks == "G"))], [np.log(1.0 * (marks == "S"))]
    for _ in range(checks.count(steps, "steps")):
        later.insert(0, np.logaddexp.reduce(later[0][to]))
        earlier.append(np.full(grid.size, -np.inf))
        np.logaddexp.at(earlier[-1], to, np.broadcast_to(earlier[-2], to.shape))
    path, moves = [int(np.argmax(marks == "S"))], []
    if not np.isfinite(total := later[0][path[0]]):
        raise SolveError(f"G cannot be reached from S in {steps} steps.")
    for chance in later[1:]:
        moves.append(int(np.argmax(chance[to[:, path[-1]]][::-1])))
        path.append(int(to[-1 - moves[-1], path[-1]]))
    posterior = np.exp(np.array(earlier) + later - total).reshape(-1, *grid.shape)[:, 1:-1, 1:-1]
    places = [(cell // grid.shape[1] - 1, cell % grid.shape[1] - 1) for cell in path]
    return GridPlan([list(MOVES)[-1 - move] for move in moves], places, posterior)
