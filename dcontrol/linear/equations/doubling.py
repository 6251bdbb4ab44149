"""The doubling iterations behind the Riccati and Lyapunov solvers, and the Cayley transform.

Step k of each covers 2^k steps of the plain recursion. Its matrix A_k tends to zero exactly when
the closed loop is stable, so convergence is also the proof of stability.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ...runtime.arrays import Array
from ..dense import blocks, identity, iterate, module, norm, product, solve, symmetric


class Doubled(NamedTuple):
    X: Array
    converged: Array
    steps: Array


def _run(update: Callable[..., tuple[Array, ...]], state: tuple[Array, ...]) -> Doubled:
    """Repeat `update` on (A, ..., X) until A is too small to change X."""
    xp, precision = module(state[0]), np.finfo(state[0].dtype)
    # Past `most` steps, a pole is too near the boundary for rounding to tell which side it is on.
    small, most = precision.eps**0.5 / 4, precision.nmant - 2

    def step(carry: tuple) -> tuple:
        new = update(*carry[2:])
        return (carry[0] + 1, norm(new[0]), *new)

    start = (xp.zeros((), np.int32), xp.ones((), precision.dtype), *state)
    end = iterate(lambda c: (c[0] < most) & (c[1] > small) & xp.isfinite(c[1]), step, start)
    return Doubled(X=end[-1], converged=end[1] <= small, steps=end[0])


def riccati_doubling(A: Array, G: Array, H: Array) -> Doubled:
    """Structure-preserving doubling (Chu and others, 2004) for X = A'X (I + G X)^-1 A + H."""
    size, eye = len(A), identity(A)

    def update(A: Array, G: Array, H: Array) -> tuple[Array, Array, Array]:
        solved = solve(eye + product(G, H), module(A).concatenate([A, G], 1))
        both = product(A, solved)
        return (
            both[:, :size],
            symmetric(G + product(both[:, size:], A.T)),
            symmetric(H + product(A.T, product(H, solved[:, :size]))),
        )

    return _run(update, (A, G, H))


def stable_lyapunov(A: Array, H: Array, discrete: bool) -> Doubled:
    """Smith's (1968) iteration for X = A'XA + H, or A'X + XA + H = 0, with a stable A."""
    if not discrete:
        eye, shift = identity(A), cayley_shift(A)
        inverse = solve(A - shift * eye, eye)
        A, H = eye + 2 * shift * inverse, 2 * shift * product(inverse.T, H, inverse)
    return _run(lambda A, X: (product(A, A), X + product(A.T, X, A)), (A, H))


def cayley_riccati(A: Array, G: Array, H: Array) -> tuple[Array, Array, Array]:
    """The discrete equation with the same stabilising solution as A'X + XA - XGX + H = 0."""
    eye, shift = identity(A), cayley_shift(blocks([A, -G], [-H, -A.T]))
    inverse = solve(A - shift * eye, eye)
    weighted = product(inverse.T, H)
    coupled = solve(A - shift * eye + product(G, weighted), eye)
    return (
        eye + 2 * shift * coupled,
        symmetric(2 * shift * product(coupled, G, inverse.T)),
        symmetric(2 * shift * product(weighted, coupled)),
    )


def cayley_shift(A: Array) -> Array:
    """The geometric mean of bounds on the fastest and slowest poles, which converges fastest."""
    fastest, slowest = norm(A), 1 / norm(solve(A, identity(A)))
    floor = fastest * np.finfo(A.dtype).eps ** 0.5
    # The odd factor keeps the shift off the eigenvalues of matrices made of round numbers.
    return 1.0627 * module(A).sqrt(fastest * module(A).where(slowest > floor, slowest, floor))
