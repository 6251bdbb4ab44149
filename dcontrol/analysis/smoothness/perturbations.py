"""How each part of a loop responds to moves of every size, along one of its arguments at a time.

The parts are the plant, from (x, u) to (f, y), and a user's policy, from (its state, y) to (its
next state, u). A Jacobian shows a part at one point. This shows what lies round that point.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PyTree

from ...model.faults import control_law
from ...model.policy import Policy
from ...runtime.arrays import Array
from ...runtime.jit import jit
from ...runtime.user_code.fingerprint import UNPREDICTABLE, operations
from ..linearization import ravel_floats

PER_DECADE = 8
_SIZES = np.pi / 3 * 10 ** np.arange(-11, 8.01, 1 / PER_DECADE)
"""The moves, relative to an argument's own size plus 0.01. None is a round number, on which an
edge might lie."""

_COLUMNS = 32

_POLYNOMIAL = frozenset(
    """add add_any sub mul neg integer_pow square sin cos dot_general reduce_sum jit slice squeeze
    concatenate stack unstack split reshape transpose broadcast_in_dim convert_element_type copy
    """.split()  # noqa: SIM905
)
"""A part that is made of these alone has no flat spot."""


class PolicyPart(eqx.Module):
    """After (the next state, u) come the whole numbers in the next state."""

    policy: Policy
    state: PyTree
    reference: Array | None

    def __call__(self, point: Array) -> Array:
        vector, unravel = ravel_floats(self.state)
        vector, y = jnp.split(point, [len(vector)])
        after, u = control_law(self.policy.converged())(unravel(vector), y, self.reference, None)
        leaves = jax.tree.leaves(after)
        whole = [leaf for leaf in leaves if jnp.issubdtype(leaf.dtype, jnp.signedinteger)]
        parts = [*filter(eqx.is_inexact_array, leaves), u, *whole]
        return jnp.concatenate([jnp.ravel(part).astype(point.dtype) for part in parts])


Part = Callable[[Array], Array]


class Responses(NamedTuple):
    """Some entries of a part's Jacobian. The axes are the side (up, down), the move, the entry."""

    rows: np.ndarray
    columns: np.ndarray
    nominal: Float[np.ndarray, " e"]
    moves: Float[np.ndarray, "1 k e"]
    changes: Float[np.ndarray, "2 k e"]
    """With the sign of the move taken out. NaN beyond the limits."""
    slopes: Float[np.ndarray, "2 k e"]
    rounding: Float[np.ndarray, " e"]


@jit(brief=True)
def _along(part: Part, point: Array, columns: Array, moves: Array) -> tuple[Array, Array]:
    def one(column: Array, move: Array) -> tuple[Array, Array]:
        direction = (jnp.arange(len(point)) == column).astype(point.dtype)
        return jax.jvp(part, (point + move * direction,), (direction,))

    return jax.vmap(jax.vmap(one, (None, 0)), out_axes=-1)(columns, moves)


@jit(brief=True)
def _operations(part: Part, point: Array) -> frozenset[str]:
    """Under `jit` only so that the part is traced once."""
    return frozenset(operations(part, point))


@dataclass(frozen=True)
class Perturbations:
    """The moves from `point` that stay between `low` and `high`."""

    part: Part
    point: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @property
    def is_polynomial(self) -> bool:
        return _operations(self.part, self.point) <= _POLYNOMIAL

    def _blocks(self, point: np.ndarray, moves: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
        """Columns, with values and slopes of shape (move, row, column)."""
        width = min(len(point), _COLUMNS)
        for first in range(0, len(point), width):
            columns = np.arange(first, min(first + width, len(point)))
            padded = np.resize(columns, width)
            found = _along(self.part, point, padded, moves[padded])
            yield columns, *(np.asarray(a)[..., : len(columns)] for a in found)

    def jacobian(self, point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The part's value and Jacobian."""
        count = 1 + 2 * len(_SIZES) if len(point) <= _COLUMNS else 1  # Small: the same program.
        blocks = list(self._blocks(point, np.zeros((len(point), count))))
        return blocks[0][1][0, :, 0], np.hstack([slopes[0] for *_, slopes in blocks])

    def responses(self) -> Responses:
        """The entries along which the part is not a straight line."""
        point, sizes = self.point, _SIZES
        if _operations(self.part, point) & UNPREDICTABLE:
            sizes = np.where(sizes < 0.3, sizes, np.nan)
        moves = (np.abs(point) + 1e-2)[:, None] * sizes[None]
        signed = np.hstack([np.zeros((len(point), 1)), moves, -moves])
        ends = point[:, None] + signed
        allowed = (ends >= self.low[:, None]) & (ends <= self.high[:, None])
        value, J = self.jacobian(point)
        rounding = 1e-14 * (np.abs(value) + np.abs(np.nan_to_num(J)) @ np.abs(point))
        found = []
        for columns, values, slopes in self._blocks(point, np.where(allowed, signed, 0)):
            steps = np.where(allowed, signed, 0)[columns].T[:, None]
            line = value[None, :, None] + slopes[:1] * steps
            slack = rounding[None, :, None] + 1e-12 * np.abs(line)
            rows, own = np.nonzero(~(np.abs(values - line) <= slack).all(0))
            beyond = np.where(allowed[columns[own]].T, 1, np.nan)
            changes = (values[:, rows, own] - value[rows][None]) * np.sign(steps[:, 0, own])
            slopes, across = slopes[:, rows, own], columns[own]
            sides = ((a * beyond)[1:].reshape(2, len(sizes), -1) for a in (changes, slopes))
            found.append((rows, across, slopes[0], moves[across].T[None], *sides, rounding[rows]))
        return Responses(*(np.concatenate(parts, -1) for parts in zip(*found, strict=True)))
