"""Frequency responses: values and, in float64 on the host, zeros, level crossings and peaks.

Frequencies that matter are found as eigenvalues, so no resonance can fall between two points of a
grid. An eigenvalue only proposes a frequency: evaluating the response decides.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, cast

import numpy as np
import scipy.linalg
from jaxtyping import Float

from ...runtime.arrays import Array
from ..dense import M, lapack, module, product

EPS = float(np.finfo(float).eps)
_LARGE = 24
_PANEL = 48


class Matrices(NamedTuple):
    A: Float[np.ndarray, "n n"]
    B: Float[np.ndarray, "n m"]
    C: Float[np.ndarray, "p n"]
    D: Float[np.ndarray, "p m"]


def eigenvalues(A: Array) -> np.ndarray:
    if not A.size:
        return np.zeros(0, complex)
    if not np.isfinite(A).all():
        return np.full(len(A), np.nan, complex)
    real, imaginary, *_ = lapack.dgeev(A, 0, 0)
    return real + 1j * imaginary


def balanced(system: Matrices, pattern: np.ndarray | None = None) -> Matrices:
    """The same system with its states scaled to even out `pattern`, by default (A, B; C, 0)."""
    A, B, C, D = system
    if not (n := len(A)):
        return system
    if pattern is None:
        pattern = np.zeros((n + 1, n + 1))
        pattern[:n, :n], pattern[:n, n], pattern[n, :n] = A, np.abs(B).sum(1), np.abs(C).sum(0)
    scale = lapack.dgebal(pattern, scale=1)[3]
    scale = scale[:n] / scale[n:].prod()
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
    A, B, C, D = (np.array(part, float) for part in (A, B, C, D))
    return Matrices(A - np.eye(len(A)) * (dt is not None), B, C, D)


def resolvent(A: M, B: M, points: M, *, off_poles: bool = False) -> M:
    """`(point I - A)^-1 B` for each point. A and B may both have a matrix for each point.

    Exactly on a pole, NumPy raises `LinAlgError`, unless it is to step `off_poles`.
    """
    xp, eye = module(A, B, points), np.eye(A.shape[-1], dtype=A.dtype)
    batch = (None,) * (points.ndim + 2 - A.ndim)
    shifted = xp.multiply(points[..., None, None], eye[(None,) * points.ndim]) - A[batch]
    right = B[batch].astype(shifted.dtype)
    try:
        return xp.linalg.solve(shifted, right)
    except np.linalg.LinAlgError:
        if not off_poles:
            raise
    on_pole = np.linalg.slogdet(shifted)[0] == 0
    shifted[on_pole] += eye * 1e-14j * (np.abs(shifted[on_pole]).max() + 1e-6)
    shifted[np.linalg.slogdet(shifted)[0] == 0] += eye * 1e-7j
    return xp.linalg.solve(shifted, right)


def transfer(A: M, B: M, C: M, w: M, dt: float | None) -> M:
    """`C (sI - A)^-1 B` at `s = jw`, or `z = exp(jw dt)`, for each frequency. Differentiable."""
    xp = module(A, B, C, w)
    if dt is None:
        X = resolvent(A, B, 1j * w)
    else:  # In z - 1, which keeps the digits of poles near 1.
        X = resolvent(A - np.eye(len(A), dtype=A.dtype), B, xp.expm1(1j * w * dt))
    return xp.matmul(C, X) if xp is np else cast(M, product(C[(None,) * w.ndim], X))


def back_substitute(T: np.ndarray, B: np.ndarray, points: np.ndarray) -> np.ndarray:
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
) -> tuple[np.ndarray, ...]:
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
        self.given, self.dt = system, dt

    @functools.cached_property
    def system(self) -> Matrices:
        return balanced(self.given)

    def plus(self, amount: float) -> "Response":
        """G, with this much of the identity added."""
        A, B, C, D = self.system
        other = Response(Matrices(A, B, C, D + amount * np.eye(len(D))), self.dt)
        other.system = other.given  # It is balanced already.
        return other

    def points(self, v: np.ndarray) -> np.ndarray:
        """s, or z - 1. An infinite s is given as 1."""
        infinite = np.isinf(v)
        finite = np.where(infinite, 0, v)
        if self.dt is None:
            return 1j * finite + infinite
        return np.where(infinite, -2, 2j * finite / (1 - 1j * finite))

    def frequency(self, v: np.ndarray | float) -> np.ndarray:
        """In rad/s."""
        return np.asarray(v) if self.dt is None else 2 * np.arctan(v) / self.dt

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
    def corner_frequencies(self) -> np.ndarray:
        """Values of v at, and to each side of, each pole."""
        poles = self.poles if self.dt is None else self.poles / (self.poles + 2 + 1e-300)
        poles = poles[np.imag(poles) >= 0]
        near = np.imag(poles)[:, None] + np.outer(np.abs(np.real(poles)), [-1, 0, 0.4, 1, 3])
        return near[near > 0]

    @functools.cached_property
    def schur(self) -> tuple[np.ndarray, np.ndarray]:
        """T and Z of the complex Schur form A = Z T Z'."""
        return scipy.linalg.rsf2csf(*cast(tuple, scipy.linalg.schur(self.system.A)))

    def with_term_sizes(self, v: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The values, and the size of the terms that each is the sum of."""
        (A, B, C, D), points = self.system, self.points(v)
        if len(A) <= _LARGE or len(v) < 8:
            X = resolvent(A, B, points, off_poles=True)
        else:
            T, Z = self.schur
            X = back_substitute(T, Z.conj().T @ B, points)
            X = (Z @ X.reshape(len(T), -1)).reshape(X.shape).transpose(1, 0, 2)
        return self._outputs(X, C, D, v)

    def _outputs(
        self, X: np.ndarray, C: np.ndarray, D: np.ndarray, v: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        X[np.isinf(v) & (self.dt is None)] = 0
        return C @ X + D, np.abs(C) @ np.abs(X) + np.abs(D)

    def __call__(self, v: np.ndarray) -> np.ndarray:
        """The values, of shape (len(v), outputs, inputs)."""
        return self.with_term_sizes(v)[0]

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


def with_midpoints(points: np.ndarray) -> np.ndarray:
    """The sorted points, with one more in each gap and beyond each end."""
    if not len(points):
        return np.ones(1)
    points = np.sort(points)
    grid = np.empty(2 * len(points) + 1)
    grid[1::2], grid[2:-1:2] = points, np.sqrt(points[1:] * points[:-1])
    grid[0], grid[-1] = points[0] / 3, points[-1] * 3
    return grid


def whole_axis(points: np.ndarray) -> np.ndarray:
    """`with_midpoints`, from 0 to infinity."""
    return np.concatenate([[0], with_midpoints(points), [np.inf]])


_SECTIONS = np.linspace(0, 1, 17)


def local_peak(
    size: Callable[[np.ndarray], np.ndarray], v: np.ndarray, sizes: np.ndarray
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


def largest_gain(values: M) -> M:
    """The largest singular value of each matrix."""
    xp = module(values)
    if 1 in values.shape[1:]:
        return xp.sqrt((xp.real(values) ** 2 + xp.imag(values) ** 2).sum((1, 2)))
    return xp.linalg.svd(values, compute_uv=False)[:, 0]


def peak(
    response: Response, start: tuple[np.ndarray, np.ndarray] | None = None
) -> tuple[float, float]:
    """The largest gain over frequency and its v, by level sets (Bruinsma and Steinbuch, 1990).

    `start` is samples (v, gain), if known.
    """

    def size(v: np.ndarray) -> np.ndarray:
        return largest_gain(response(v))

    if start is None:
        v = whole_axis(response.corner_frequencies)
        start = v, size(v)
    height, place = local_peak(size, *start)
    while 0 < height < np.inf:
        crossings = response.level_frequencies(height * (1 + 1e-7))
        if not len(crossings):
            break
        v = with_midpoints(crossings)
        sizes = size(v)
        if sizes.max() <= height * (1 + 1e-9):
            break
        height, place = max(local_peak(size, v, sizes), (sizes.max(), v[np.argmax(sizes)]))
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
    poles, left, right = cast(tuple, scipy.linalg.eig(A, left=True))
    entries = np.abs(A) + discrete * np.eye(len(A))
    spread = np.einsum("ik,ij,jk->k", np.abs(left), entries, np.abs(right), optimize=True)
    condition = spread / (np.abs((left.conj() * right).sum(0)) + 1e-300)
    doubt = np.clip(200 * EPS * condition, 8 * EPS * size, 1e-7 * size)
    return bool(np.all(depth(poles) > doubt))
