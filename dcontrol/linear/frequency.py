"""Frequency responses in float64 on the host: values, zeros, level crossings and peaks.

Frequencies that matter are found as eigenvalues, so no resonance can fall between two points of a
grid. An eigenvalue only proposes a frequency: evaluating the response decides.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg

from ..runtime.arrays import Array
from .dense import lapack, module

EPS = float(np.finfo(float).eps)
_LARGE = 24
_PANEL = 48


class Matrices(NamedTuple):
    A: np.ndarray
    B: np.ndarray
    C: np.ndarray
    D: np.ndarray


def eigenvalues(A: np.ndarray) -> np.ndarray:
    if not A.size:
        return np.zeros(0, complex)
    if not np.isfinite(A).all():
        return np.full(len(A), np.nan, complex)
    real, imaginary, *_ = lapack.dgeev(A, 0, 0)
    return real + 1j * imaginary


def balanced(system: Matrices) -> Matrices:
    """The same system with its states scaled to even out the rows and columns of (A, B; C, 0)."""
    A, B, C, D = system
    n = len(A)
    if not n:
        return system
    whole = np.zeros((n + 1, n + 1))
    whole[:n, :n], whole[:n, n], whole[n, :n] = A, np.abs(B).sum(1), np.abs(C).sum(0)
    scale = lapack.dgebal(whole, scale=1)[3]
    scale = scale[:n] / scale[n]
    return Matrices(A * (scale / scale[:, None]), B / scale[:, None], C * scale, D)


def zeros(A: np.ndarray, B: np.ndarray, C: np.ndarray, D: np.ndarray) -> np.ndarray:
    """The finite zeros of a square system, hidden modes included."""
    n = len(A)
    if not n:
        return np.zeros(0, complex)
    if D.size == 1 and abs(D[0, 0]) > 1e-3:
        return eigenvalues(A - B @ C / D[0, 0])
    pencil = np.empty((n + len(D),) * 2)
    pencil[:n, :n], pencil[:n, n:], pencil[n:, :n], pencil[n:, n:] = A, B, C, D
    mass = np.eye(len(pencil))
    mass[n:] = 0
    real, imaginary, divisor, *_ = lapack.dggev(pencil, mass, 0, 0)
    finite = np.abs(divisor) > 1e-150
    return (real[finite] + 1j * imaginary[finite]) / divisor[finite]


def bilinear(system: Matrices) -> Matrices:
    """For a sampled system that is given with A - I: its values in `v = (z - 1) / (z + 1)`."""
    A, B, C, D = system
    inverse = np.linalg.inv(A + 2 * np.eye(len(A)))
    return Matrices(inverse @ A, inverse @ B, 2 * C @ inverse, D - C @ inverse @ B)


def less_identity(A: Array, B: Array, C: Array, D: Array, dt: float | None) -> Matrices:
    """The matrices as `Response` takes them."""
    A, B, C, D = (np.array(M, float) for M in (A, B, C, D))
    A[np.diag_indices(len(A))] -= dt is not None
    return Matrices(A, B, C, D)


def solve_shifted(shifted: np.ndarray, right: np.ndarray) -> np.ndarray:
    """A batch of solutions, stepping off any pole that a matrix is exactly on."""
    try:
        return np.linalg.solve(shifted, right)
    except np.linalg.LinAlgError:
        eye, on_pole = np.eye(shifted.shape[1]), np.linalg.slogdet(shifted)[0] == 0
        shifted[on_pole] += eye * 1e-14j * (np.abs(shifted[on_pole]).max() + 1e-6)
        shifted[np.linalg.slogdet(shifted)[0] == 0] += eye * 1e-7j
        return np.linalg.solve(shifted, right)


def substitute(T: np.ndarray, B: np.ndarray, points: np.ndarray) -> np.ndarray:
    """`(point I - T)^-1 B` for an upper triangular T, of shape (states, points, inputs)."""
    X = np.tile(B.astype(complex), (1, len(points)))
    for end in range(len(T), 0, -_PANEL):
        start = max(end - _PANEL, 0)
        X[start:end] += T[start:end, end:] @ X[end:]
        for i in reversed(range(start, end)):
            right = (X[i] + T[i, i + 1 : end] @ X[i + 1 : end]).reshape(len(points), B.shape[1])
            X[i] = (right / (points - T[i, i] + 1e-300)[:, None]).ravel()
    return X.reshape(len(T), len(points), B.shape[1])


def in_batches(
    function: Callable[[np.ndarray], tuple[np.ndarray, ...]],
    points: np.ndarray,
    width: int,
    numbers: int = 2**16,
) -> Any:
    """`function(points)` in batches of about so many `numbers`, where a point takes `width`."""
    step = max(numbers // width, 1)
    parts = [function(points[i : i + step]) for i in range(0, max(len(points), 1), step)]
    return tuple(map(np.concatenate, zip(*parts, strict=True)))


class Response:
    """`G(v) = C (point(v) I - A)^-1 B + D` for `0 <= v <= inf`.

    In continuous time v is the frequency. For a sampled system v is `tan(frequency * dt / 2)` and
    A is given less the identity, which keeps the digits of poles near 1.
    """

    def __init__(self, system: Matrices, dt: float | None) -> None:
        self._given, self.dt = system, dt

    @functools.cached_property
    def system(self) -> Matrices:
        return balanced(self._given)

    def plus(self, amount: float) -> "Response":
        """G, with this much of the identity added."""
        A, B, C, D = self.system
        other = Response(Matrices(A, B, C, D + amount * np.eye(len(D))), self.dt)
        other.system = other._given  # It is balanced already.
        return other

    @staticmethod
    def of(A: Any, B: Any, C: Any, D: Any, dt: float | None) -> "Response":
        return Response(less_identity(A, B, C, D, dt), dt)

    def points(self, v: np.ndarray) -> np.ndarray:
        """s, or z - 1. An infinite s is given as 1."""
        endless = np.isinf(v)
        finite = np.where(endless, 0, v)
        if self.dt is None:
            return 1j * finite + endless
        return np.where(endless, -2, 2j * finite / (1 - 1j * finite))

    def frequency(self, v: Any) -> Any:
        """In rad/s."""
        return v if self.dt is None else 2 * np.arctan(v) / self.dt

    @functools.cached_property
    def on_axis(self) -> Matrices:
        """A continuous-time system with the same values at `jv`."""
        return self.system if self.dt is None else bilinear(self.system)

    @functools.cached_property
    def poles(self) -> np.ndarray:
        """The eigenvalues of A as given."""
        return eigenvalues(self.system.A)

    @property
    def stable(self) -> bool:
        return is_stable(self.system.A, self.poles, self.dt is not None)

    @functools.cached_property
    def landmarks(self) -> np.ndarray:
        """Values of v at, and to each side of, each pole."""
        poles = self.poles if self.dt is None else self.poles / (self.poles + 2 + 1e-300)
        poles = poles[np.imag(poles) >= 0]
        near = np.imag(poles)[:, None] + np.abs(np.real(poles))[:, None] * np.array(
            [[-1, 0, 0.4, 1, 3]]
        )
        return near[near > 0]

    @functools.cached_property
    def triangular(self) -> tuple[np.ndarray, ...]:
        """T, Z'B, Z and C, for the Schur form A = Z T Z'."""
        A, B, C, _ = self.system
        real_form: Any = scipy.linalg.schur(A)
        T, Z = scipy.linalg.rsf2csf(*real_form)
        return T, Z.conj().T @ B, Z, C

    def states(self, points: np.ndarray) -> np.ndarray:
        """`(point I - A)^-1 B` for each point."""
        A, B, *_ = self.system
        if len(A) <= _LARGE or len(points) < 8:
            shifted = np.empty((len(points), *A.shape), complex)
            shifted[:] = -A
            shifted.reshape(len(points), -1)[:, :: len(A) + 1] += points[:, None]
            return solve_shifted(shifted, B[None].astype(complex))
        T, B, Z, _ = self.triangular
        X = substitute(T, B, points)
        return (Z @ X.reshape(len(T), -1)).reshape(X.shape).transpose(1, 0, 2)

    def with_noise(self, v: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The values, and the size of the terms that each is the sum of."""
        *_, C, D = self.system
        X = self.states(self.points(v))
        if self.dt is None:
            X[np.isinf(v)] = 0
        return C @ X + D, np.abs(C) @ np.abs(X) + np.abs(D)

    def __call__(self, v: np.ndarray) -> np.ndarray:
        """The values, of shape (len(v), outputs, inputs)."""
        return self.with_noise(v)[0]

    @functools.cached_property
    def _mirrored(self) -> tuple[np.ndarray, np.ndarray]:
        """A and B of G(s) beside G(-s)."""
        A, B, *_ = self.on_axis
        n = len(A)
        both = np.zeros((2 * n, 2 * n))
        both[:n, :n], both[n:, n:] = A, -A
        return both, np.concatenate([B, B])

    def real_frequencies(self) -> np.ndarray:
        """Values of v that include all where a scalar G is real."""
        C = self.on_axis.C
        return near_axis(zeros(*self._mirrored, np.concatenate([C, C], 1), np.zeros((1, 1))))

    def imaginary_frequencies(self) -> np.ndarray:
        """Values of v that include all where a scalar G is imaginary."""
        *_, C, D = self.on_axis
        return near_axis(zeros(*self._mirrored, np.concatenate([C, -C], 1), 2 * D))

    def level_frequencies(self, level: float, scale: np.ndarray | None = None) -> np.ndarray:
        """Values of v that include all where `level` is a singular value of the scaled G."""
        A, B, C, D = self.on_axis
        if scale is not None:
            B, C, D = B / scale, C * scale[:, None], D * (scale[:, None] / scale)
        n, root = len(A), level**0.5
        B, C, D = B / root, C / root, D / level
        both = np.zeros((2 * n, 2 * n))
        both[:n, :n], both[n:, :n], both[n:, n:] = A, -C.T @ C, -A.T
        into, out = np.vstack([B, -C.T @ D]), np.hstack([D.T @ C, B.T])
        through = D.T @ D - np.eye(D.shape[1])
        if np.abs(np.linalg.eigvalsh(through)).min() > 1e-6:
            found = eigenvalues(both - into @ np.linalg.solve(through, out))
        else:
            found = zeros(both, into, out, through)
        return near_axis(found)


def near_axis(roots: np.ndarray) -> np.ndarray:
    """The heights of the roots that rounding may have moved off the positive imaginary axis."""
    return np.imag(roots)[np.imag(roots) > 20 * np.abs(np.real(roots))]


def between(points: np.ndarray) -> np.ndarray:
    """The sorted points, with one more in each gap and beyond each end."""
    if not len(points):
        return np.ones(1)
    points = np.sort(points)
    grid = np.empty(2 * len(points) + 1)
    grid[1::2], grid[2:-1:2] = points, np.sqrt(points[1:] * points[:-1])
    grid[0], grid[-1] = points[0] / 3, points[-1] * 3
    return grid


_SECTIONS = np.linspace(0, 1, 17)


def climb(
    size: Callable[[np.ndarray], np.ndarray], v: np.ndarray, sizes: Any
) -> tuple[float, float]:
    """The height and place of the peak next to the best of the sorted samples."""
    for _ in range(12):
        i = int(np.argmax(sizes))
        height, place = float(sizes[i]), float(v[i])
        if not 0 < place < np.inf:
            break
        low, high = v[v < place * (1 - 1e-12)], v[v > place * (1 + 1e-12)]
        low = max(low[-1], place / 1e3) if len(low) else place / 3
        high = min(high[0], place * 1e3) if len(high) else place * 3
        if len(v) == len(_SECTIONS) and 0 < i < len(v) - 1:
            before, after = height - sizes[i - 1], height - sizes[i + 1]
            if before + after < 1e-5 * height:  # Near enough for a parabola to finish.
                shift = (before - after) / (2 * (before + after) + 1e-300)
                return height + (before - after) * shift / 4, place * (high / place) ** shift
        finer = low * (high / low) ** _SECTIONS
        finer_sizes = size(finer)
        if finer_sizes.max() < height * (1 - 1e-9):  # A spike, narrower than a section.
            width = min(place / low, high / place) ** (1 / 16)
            finer = place * width ** (2 * _SECTIONS - 1)
            finer_sizes = size(finer)
        v, sizes = finer, finer_sizes
    i = int(np.argmax(sizes))
    return float(sizes[i]), float(v[i])


def largest_gain(values: Any) -> Any:
    """The largest singular value of each matrix."""
    if 1 in values.shape[1:]:
        return (values.real**2 + values.imag**2).sum((1, 2)) ** 0.5
    return module(values).linalg.svd(values, compute_uv=False)[:, 0]


def peak(
    response: Response, start: tuple[np.ndarray, np.ndarray] | None = None
) -> tuple[float, float]:
    """The largest gain over all frequencies, and its v. `start` is samples (v, gain), if known."""

    def size(v: np.ndarray) -> np.ndarray:
        return largest_gain(response(v))

    if start is None:
        v = np.concatenate([[0], between(response.landmarks), [np.inf]])
        start = v, size(v)
    height, place = climb(size, *start)
    while 0 < height < np.inf:
        crossings = response.level_frequencies(height * (1 + 1e-7))
        if not len(crossings):
            break
        v = between(crossings)
        sizes = size(v)
        if sizes.max() <= height * (1 + 1e-9):
            break
        height, place = max(climb(size, v, sizes), (sizes.max(), v[np.argmax(sizes)]))
    return height, place


def is_stable(A: np.ndarray, poles: np.ndarray, discrete: bool) -> bool:
    """Whether every pole is inside the boundary by more than its own rounding error.

    For a sampled system, A and its poles are given less 1.
    """
    if not len(poles):
        return True

    def depth(poles: np.ndarray) -> np.ndarray:
        return -np.real(poles) - (np.real(poles) ** 2 + np.imag(poles) ** 2) / 2 * discrete

    size = np.abs(A).sum(1).max() + discrete
    least = depth(poles).min()
    if not 0 < least < 1e-7 * size:
        return bool(least > 0)
    decomposition: Any = scipy.linalg.eig(A, left=True)
    poles, left, right = decomposition
    entries = np.abs(A) + discrete * np.eye(len(A))
    spread = np.einsum("ik,ij,jk->k", np.abs(left), entries, np.abs(right), optimize=True)
    condition = spread / (np.abs((left.conj() * right).sum(0)) + 1e-300)
    doubt = np.clip(200 * EPS * condition, 8 * EPS * size, 1e-7 * size)
    return bool(np.all(depth(poles) > doubt))
