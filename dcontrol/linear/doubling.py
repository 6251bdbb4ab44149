"""The doubling iterations behind the Riccati and Lyapunov solvers, and the Cayley transform.

Step k of each covers 2^k steps of the plain recursion. Its matrix A_k tends to zero exactly when
the closed loop is stable, so convergence is also the proof of stability.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..runtime.arrays import Array
from .dense import identity, iterate, module, norm, product, solve, symmetric


class Doubled(NamedTuple):
    X: Array
    converged: Array
    steps: Array


def _most_steps(like: Array) -> int:
    """Past this many, a pole is too near the boundary for rounding to tell which side it is on."""
    return int(np.finfo(like.dtype).nmant) - 2


def _run(update: Callable[..., tuple[Array, ...]], state: tuple[Array, ...]) -> Doubled:
    """Repeat `update` on (A, ..., X) until A is too small to change X."""
    A = state[0]
    small, most = np.finfo(A.dtype).eps ** 0.5 / 4, _most_steps(A)

    def step(carry: tuple) -> tuple:
        new = update(*carry[2:])
        return (carry[0] + 1, norm(new[0]), *new)

    start = (module(A).zeros((), np.int32), module(A).ones((), A.dtype), *state)
    steps, size, *_, X = iterate(
        lambda c: (c[0] < most) & (c[1] > small) & module(A).isfinite(c[1]), step, start
    )
    return Doubled(X, size <= small, steps)


def riccati_doubling(A: Array, G: Array, H: Array) -> Doubled:
    """X = A' X (I + G X)^-1 A + H, for symmetric G and H."""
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
    """X = A'XA + H, or A'X + XA + H = 0, for a stable A and any H."""
    if not discrete:
        eye = identity(A)
        shift = cayley_shift(A)
        inverse = solve(A - shift * eye, eye)
        A, H = eye + 2 * shift * inverse, 2 * shift * product(inverse.T, H, inverse)
    return _run(lambda A, X: (product(A, A), X + product(A.T, X, A)), (A, H))


def cayley_riccati(A: Array, G: Array, H: Array, shift: Array) -> tuple[Array, Array, Array]:
    """The discrete equation with the same stabilising solution as A'X + XA - XGX + H = 0."""
    eye = identity(A)
    inverse = solve(A - shift * eye, eye)
    weighted = product(inverse.T, H)
    coupled = solve(A - shift * eye + product(G, weighted), eye)
    return (
        eye + 2 * shift * coupled,
        symmetric(2 * shift * product(coupled, G, inverse.T)),
        symmetric(2 * shift * product(weighted, coupled)),
    )


def cayley_shift(A: Array, G: Array | None = None, H: Array | None = None) -> Array:
    """The geometric mean of bounds on the fastest and slowest poles, which converges fastest."""
    if G is not None and H is not None:
        join = module(A).concatenate
        A = join([join([A, -G], 1), join([-H, -A.T], 1)])
    fastest = norm(A)
    slowest = 1 / norm(solve(A, identity(A)))
    floor = fastest * np.finfo(A.dtype).eps ** 0.5
    # The odd factor keeps the shift off the eigenvalues of matrices made of round numbers.
    return 1.0627 * module(A).sqrt(fastest * module(A).where(slowest > floor, slowest, floor))
