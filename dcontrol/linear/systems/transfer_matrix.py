"""The realisation of a matrix of transfer functions, by Gilbert's (1963) partial fractions.

Each entry is realised alone. The copies of an unstable or marginal pole that several entries have
are then split off, and merged to as many states as the rank of their Hankel matrix: the pole's
McMillan degree. If an entry cancels that pole, a hidden mode is added for it.

The exception is a matrix over one common denominator that is as long as the McMillan degree or
longer. That is the characteristic polynomial of a state-space model, whose entries cancel every
mode that they do not see. It gets exactly the roots of that denominator as its modes.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np
import scipy.linalg
from scipy.sparse.csgraph import connected_components

from ...runtime.arrays import Array
from ..balancing import equilibration
from ..response.frequency import EPS, Matrices, balanced, eigenvalues, resolvent
from .companion import companion
from .connections import Realization, parallel

_ROUNDING = 100 * EPS
"""The relative error of a coefficient that has been through a few products and sums."""

_TOLERANCES = (1e-11, 1e-4)
"""The least and the most, relative to the gain near a pole, that may be put down to rounding."""


class _Entry(NamedTuple):
    row: int
    column: int
    den: np.ndarray
    system: Realization
    roots: np.ndarray


class _Pole(NamedTuple):
    """Roots that rounding cannot tell apart, with their conjugates."""

    label: int
    place: complex
    radius: float
    """A circle of this radius about `place` is clear of these roots and of all others."""
    hidden: complex
    """Where a hidden mode goes: the least stable root, or the boundary if rounding reaches that."""
    stable: bool

    @property
    def around(self) -> np.ndarray:
        return self.place + self.radius * np.exp(1j * np.array([0.4, 1.7, 2.9]))


def realize(
    num: Sequence[Sequence[Array]], den: Sequence[Sequence[Array]], sampled: bool
) -> Realization:
    """`num[i][j] / den[i][j]` is the transfer from input j to output i."""
    shape, entries = (len(num), len(num[0])), []
    for i, j in np.ndindex(shape):
        written = np.trim_zeros(np.asarray(den[i][j]), "f")
        form = companion(num[i][j], written, sampled)
        # Scaled by A alone: the entry's gain must not cost its poles their accuracy.
        proper = Matrices(*map(np.asarray, form[:4]))
        form = Realization(
            *balanced(proper, proper.A - sampled * np.eye(len(form.A))), form.improper
        )
        entries.append(_Entry(i, j, written / written[0], form, eigenvalues(form.A)))
    dynamic = [entry for entry in entries if len(entry.roots)]
    blocks = []
    if len(dynamic) > 1:
        remainders, blocks = _Poles(dynamic, shape, sampled).merged()
        entries = [entry for entry in entries if not len(entry.roots)] + remainders
    return functools.reduce(parallel, [*(_placed(entry, shape) for entry in entries), *blocks])


def _placed(entry: _Entry, shape: tuple[int, int]) -> Realization:
    """The entry as a system of the whole matrix's shape."""
    A, B, C, D, improper = entry.system
    out, into = np.eye(shape[0])[:, [entry.row]], np.eye(shape[1])[[entry.column]]
    return Realization(
        A, B @ into, out @ C, out @ D @ into, tuple(out @ P @ into for P in improper)
    )


def _values(system: Realization, points: np.ndarray) -> np.ndarray:
    """The strictly proper part at each point."""
    return np.matmul(system.C, resolvent(system.A, system.B, points))


def _conditioning(den: np.ndarray, points: np.ndarray) -> np.ndarray:
    """The size of a polynomial's terms over that of their sum."""
    with np.errstate(all="ignore"):
        return np.polyval(np.abs(den), np.abs(points)) / (np.abs(np.polyval(den, points)) + 1e-300)


def _about_zero(entry: _Entry) -> np.ndarray:
    """Which roots are a multiple root at 0, scattered by errors of the size of the next root."""
    sizes = np.abs(entry.roots)
    ordered = np.append(np.sort(sizes), 1.0)
    for count in range(len(sizes), 0, -1):
        small = entry.roots[sizes <= ordered[count - 1]]
        if ordered[count] and np.abs(np.poly(small / ordered[count])[1:]).max() <= 10 * _ROUNDING:
            return sizes <= ordered[count - 1]
    return np.zeros(len(sizes), bool)


class _Poles:
    """The roots of all the entries' denominators, grouped into the poles that they stand for."""

    def __init__(self, entries: list[_Entry], shape: tuple[int, int], sampled: bool) -> None:
        self.entries, self.shape, self.sampled = entries, shape, sampled
        roots = np.concatenate([entry.roots for entry in entries])
        self.roots = roots = np.real(roots) + 1j * np.abs(np.imag(roots))
        self.owners = np.repeat(np.arange(len(entries)), [len(entry.roots) for entry in entries])
        self.at_zero = np.concatenate([_about_zero(entry) for entry in entries]) & (not sampled)
        distinct, first, index = np.unique(roots, return_index=True, return_inverse=True)
        same = np.abs(distinct[:, None] - distinct[None]) <= 1e-6 * np.abs(distinct[None] - sampled)
        same |= self.at_zero[first, None] & self.at_zero[None, first]
        for k, owner in enumerate(self.owners[first]):
            same[k] |= self._reaches(entries[owner].den, distinct[k], distinct)
        self.labels = connected_components(same, directed=False)[1][index]

    @staticmethod
    def _reaches(den: np.ndarray, root: complex, places: np.ndarray) -> np.ndarray:
        """Whether rounding the coefficients could move this root to each place."""
        way = root + (places[:, None] - root) * np.array([[0.29, 0.61, 1.0]])
        return _conditioning(den, way).min(1) * _ROUNDING >= 1

    def _pole(self, label: int) -> _Pole:
        own = self.labels == label
        roots, others = self.roots[own], self.roots[~own]
        place = complex(roots.mean())

        def reaches(target: complex) -> bool:
            return any(self.at_zero[own]) or any(
                self._reaches(self.entries[owner].den, root, np.array([target]))[0]
                for owner, root in zip(self.owners[own], roots, strict=True)
            )

        if place.imag <= 2 * np.abs(roots - place).max() or reaches(place.real):
            place = complex(place.real)
        gaps = np.abs(np.append(others, [place.conjugate()] * (place.imag > 0)) - place)
        radius = gaps.min() / 2 if len(gaps) else 1.0
        if not len(gaps) and abs(place) and not self.at_zero[own].any():
            radius = abs(place)
        edge = np.exp(1j * np.angle(place)) if self.sampled else 1j * place.imag
        marginal = reaches(edge)
        outwards = np.abs(roots) - 1 if self.sampled else np.real(roots)
        stable = not marginal and outwards.max() < 0
        hidden = edge if marginal else roots[outwards.argmax()]
        return _Pole(label, place, radius, complex(hidden), stable)

    def _split(self, entry: _Entry, pole: _Pole) -> tuple[Realization, _Entry]:
        """The entry's partial fraction at this pole, and the entry without it."""

        def belongs(real: float, imaginary: float) -> bool:
            nearest = np.abs(self.roots - complex(real + self.sampled, abs(imaginary))).argmin()
            return self.labels[nearest] == pole.label

        A, B, C, D, improper = entry.system
        shift = np.eye(len(A)) * self.sampled  # Keeps the digits of poles near z = 1.
        T, Z, k = cast(tuple, scipy.linalg.schur(A - shift, sort=belongs))
        X = np.zeros((k, len(A) - k))
        if X.size:
            X = scipy.linalg.solve_sylvester(T[:k, :k], -T[k:, k:], -T[:k, k:])
        T, B, C = T + shift, Z.T @ B, C @ Z
        fraction = Realization(T[:k, :k], B[:k] - X @ B[k:], C[:, :k], 0 * D)
        remainder = Realization(T[k:, k:], B[k:], C[:, :k] @ X + C[:, k:], D, improper)
        return fraction, entry._replace(system=remainder)

    def _near(self, pole: _Pole) -> tuple[np.ndarray, np.ndarray]:
        """Each entry's gain on the circle about the pole, and its denominator's conditioning."""
        gains, conditioning = np.zeros(self.shape), np.zeros(self.shape)
        for i, j, den, system, _ in self.entries:
            gains[i, j] = np.abs(_values(system, pole.around)).max()
            conditioning[i, j] = _conditioning(den, pole.around).max()
        return gains, conditioning

    def _cancelled(self, pole: _Pole, parts: dict[int, Realization]) -> int:
        """The most states at the pole that one entry has in its denominator and does not show."""
        (gains, conditioning), most = self._near(pole), 0
        for k, part in parts.items():
            at = self.entries[k].row, self.entries[k].column
            sizes = scipy.linalg.svdvals(np.matmul(*_hankel_factors(part, pole, len(part.A))))
            noise = np.clip(_ROUNDING * conditioning[at], *_TOLERANCES) * gains[at]
            most = max(most, int((sizes <= noise).sum()))
        return most

    def _minimal(self, pole: _Pole, parts: dict[int, Realization], common: bool) -> Realization:
        """The partial fractions together, reduced by the singular values of their Hankel matrix."""
        placed, holds = [], np.zeros(self.shape, bool)
        for k, part in parts.items():
            entry = self.entries[k]._replace(system=part)
            placed.append(_placed(entry, self.shape))
            holds[entry.row, entry.column] = True
        A, B, C, D, _ = whole = functools.reduce(parallel, placed)
        (gains, conditioning), rank, least = self._near(pole), 0, whole
        # From a state-space model, a numerator is the difference of two denominators.
        noise = _ROUNDING * conditioning * (gains + common)
        depth, shift = max(len(part.A) for part in parts.values()), pole.place.real
        exact, best = _values(whole, pole.around), 1.0
        allowed = np.where(gains > 0, _TOLERANCES[1] * gains + 100 * noise, np.inf)
        # Scaling by the entries that hold the pole shows its rank best, and scaling by all keeps
        # the others clear of rounding. If neither is true to every entry, the copies stay.
        for rows, columns in map(equilibration, (gains * holds, gains)):
            tall, wide = _hankel_factors(Realization(A, B / columns, C / rows, D), pole, depth)
            U, sizes, V = np.linalg.svd(tall @ wide, full_matrices=False)
            kept = sizes > np.clip((noise * holds / rows / columns).max(), *_TOLERANCES)
            if kept.sum() > rank:
                rank, least, best = int(kept.sum()), whole, 1.0
            if kept.sum() < rank or rank == len(A):
                continue
            roots = np.sqrt(sizes[kept])[None]
            left, right = (U[:, kept] / roots).T @ tall, wide @ (V[kept].T / roots)
            within = left @ (A - shift * np.eye(len(A))) @ right + shift * np.eye(rank)
            reduced = Realization(within, left @ B, C @ right, D)
            error = (np.abs(_values(reduced, pole.around) - exact) / allowed[None]).max()
            if error < best:
                least, best = reduced, error
        return least

    def merged(self) -> tuple[list[_Entry], list[Realization]]:
        """What is left of the entries, and the blocks that hold the poles that they shared."""
        first = self.entries[0].den
        common = all(
            len(entry.den) == len(first) and np.allclose(entry.den, first, _ROUNDING, 0)
            for entry in self.entries
        )
        return (common and self._merged(True)) or self._merged(False) or (self.entries, [])

    def _merged(self, characteristic: bool) -> tuple[list[_Entry], list[Realization]] | None:
        """None if the common denominator proves too short to be the `characteristic` polynomial."""
        remainders, blocks = list(self.entries), []
        for label in np.unique(self.labels):
            owners = np.unique(self.owners[self.labels == label]).tolist()
            if len(owners) == 1 or ((pole := self._pole(label)).stable and not characteristic):
                continue
            parts = {}
            for k in owners:
                parts[k], remainders[k] = self._split(remainders[k], pole)
            block = self._minimal(pole, parts, characteristic)
            if characteristic:
                hidden = max(len(part.A) for part in parts.values()) - len(block.A)
            else:
                hidden = self._cancelled(pole, parts)
            if hidden < 0:
                return None
            blocks += [block, *_hidden_modes(pole, hidden, self.shape)]
        return remainders, blocks


def _hankel_factors(part: Realization, pole: _Pole, depth: int) -> tuple[np.ndarray, np.ndarray]:
    """The observability and controllability matrices, in the variable (s - place) / radius."""
    A, B, C, *_ = part
    shifted = A - pole.place.real * np.eye(len(A))
    if pole.place.imag:  # The same steps, in real arithmetic, for a conjugate pair.
        turn = shifted / pole.place.imag
        step = (turn @ turn + np.eye(len(A))) * pole.place.imag / (2 * pole.radius)
        powers = [np.linalg.matrix_power(step, k // 2) for k in range(depth)]
        powers = [M @ turn if k % 2 else M for k, M in enumerate(powers)]
    else:
        powers = [np.linalg.matrix_power(shifted / pole.radius, k) for k in range(depth)]
    return np.vstack([C @ M for M in powers]), np.hstack([M @ B for M in powers]) / pole.radius


def _hidden_modes(pole: _Pole, count: int, shape: tuple[int, int]) -> list[Realization]:
    """So many states at the pole, which no input reaches and no output sees."""
    real, imaginary = pole.hidden.real, pole.hidden.imag
    A = np.array([[real, imaginary], [-imaginary, real]] if pole.place.imag else [[real]])
    B, C = np.zeros((len(A), shape[1])), np.zeros((shape[0], len(A)))
    return [Realization(A, B, C, np.zeros(shape))] * -(-count // len(A))
