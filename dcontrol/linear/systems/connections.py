"""Series and parallel connections of realisations, proper or not. No state is ever cancelled."""

import itertools
from typing import NamedTuple, cast

import numpy as np
from jaxtyping import Float

from ...runtime.arrays import Array
from .. import matrices
from ..dense import blocks, module


class Realization(NamedTuple):
    """`C (sI - A)^-1 B + D + improper[0] s + improper[1] s^2 + ...`, with z for s if sampled."""

    A: Float[Array, "n n"]
    B: Float[Array, "n m"]
    C: Float[Array, "p n"]
    D: Float[Array, "p m"]
    improper: tuple[Array, ...] = ()


def series(last: Realization, first: Realization) -> Realization:
    """`last * first`, with the states of `last` and then those of `first`.

    A power of s is taken up by its neighbour: `s (sI - A)^-1 = I + A (sI - A)^-1`.
    """
    last, first = _in_one_precision(last, first)
    (A, B, C, _, _), (a, b, c, _, _), xp = last, first, module(last.A)
    whole = blocks([A, B @ c], [xp.pad(a, ((0, 0), (len(A), 0)))])
    into = sum(M @ Q for M, Q in zip(_krylov(A, B, first), _powers(first), strict=True))
    out = sum(P @ M.T for M, P in zip(_krylov(a.T, c.T, last), _powers(last), strict=True))
    D, *improper = _polynomial_part(last, first)
    if improper:
        improper = _above_rounding(improper, _polynomial_part(_sizes(last), _sizes(first))[1:])
    return Realization(whole, xp.vstack([into, b]), xp.hstack([C, out]), D, tuple(improper))


def parallel(one: Realization, other: Realization) -> Realization:
    """`one + other`."""
    one, other = _in_one_precision(one, other)
    (A, B, C, D, P), (a, b, c, d, Q), xp = one, other, module(one.A)
    whole = xp.vstack([xp.pad(A, ((0, 0), (0, len(a)))), xp.pad(a, ((0, 0), (len(A), 0)))])
    pairs = list(itertools.zip_longest(P, Q, fillvalue=xp.zeros_like(D)))
    improper = _above_rounding([p + q for p, q in pairs], [abs(p) + abs(q) for p, q in pairs])
    return Realization(whole, xp.vstack([B, b]), xp.hstack([C, c]), D + d, tuple(improper))


def _in_one_precision(one: Realization, other: Realization) -> tuple[Realization, Realization]:
    arrays = matrices.common_precision(*one[:4], *one.improper, *other[:4], *other.improper)
    split = 4 + len(one.improper)
    (A, B, C, D, *P), (a, b, c, d, *Q) = arrays[:split], arrays[split:]
    return Realization(A, B, C, D, tuple(P)), Realization(a, b, c, d, tuple(Q))


def _powers(system: Realization) -> tuple[Array, ...]:
    """The coefficients of 1, s, s^2, ..."""
    return (system.D, *system.improper)


def _krylov(A: Array, B: Array, partner: Realization) -> list[Array]:
    """B, A B, A^2 B, ...: one for each of the partner's `_powers`."""
    found = [B]
    for _ in partner.improper:
        found.append(A @ found[-1])
    return found


def _polynomial_part(last: Realization, first: Realization) -> list[Array]:
    """The `_powers` of a product, by convolving the factors' expansions about infinity."""

    def expansion(system: Realization, partner: Realization) -> dict[int, Array]:
        markov = [system.C @ M for M in _krylov(system.A, system.B, partner)[:-1]]
        return dict(enumerate(_powers(system))) | {-k - 1: M for k, M in enumerate(markov)}

    left, right = expansion(last, first), expansion(first, last)
    return [
        cast(Array, sum(M @ right[power - k] for k, M in left.items() if power - k in right))
        for power in range(len(last.improper) + len(first.improper) + 1)
    ]


def _sizes(system: Realization) -> Realization:
    A, B, C, D = map(abs, system[:4])
    return Realization(A, B, C, D, tuple(map(abs, system.improper)))


def _above_rounding(sums: list[Array], sizes: list[Array]) -> list[Array]:
    """The sums, with 0 for each entry that is only the rounding error of terms of that size."""
    return [
        module(M).where(abs(M) <= 200 * np.finfo(M.dtype).eps * size, 0, M)
        for M, size in zip(sums, sizes, strict=True)
    ]
