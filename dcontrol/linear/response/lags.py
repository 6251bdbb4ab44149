"""A sampled system with its delay lines eliminated: a few states, and polynomials in 1/z.

States that lie on no cycle once a small core is taken away only pass values on, as a shift
register or an FIR filter does. Their whole effect is a finite impulse response between the core's
states, the inputs and the outputs. Nothing is approximated.
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

_BLOCK = 32


class Terms(NamedTuple):
    """A matrix polynomial: entry (rows[i], columns[i]) has the term `values[i] x^powers[i]`."""

    rows: np.ndarray
    columns: np.ndarray
    powers: np.ndarray
    values: np.ndarray


class MatrixPolynomial:
    """Evaluates `Terms` at many points: matrix products over blocks of 32 successive powers."""

    def __init__(self, terms: Terms, size: int) -> None:
        self.size, self.degree = size, int(terms.powers.max(initial=0))
        blocks = self.degree // _BLOCK + 1
        keys = (terms.rows * size + terms.columns) * blocks + terms.powers // _BLOCK
        keys, index = np.unique(keys, return_inverse=True)
        self._coefficients = np.zeros((_BLOCK, len(keys)))
        np.add.at(self._coefficients, (terms.powers % _BLOCK, index), terms.values)
        self._complex = self._coefficients.astype(complex)
        self._blocks = keys % blocks
        self._entries, self._starts = np.unique(keys // blocks, return_index=True)
        self.width = max(len(keys), size**2, blocks, _BLOCK)
        """How many numbers the work on one point takes."""

    def __call__(self, x: np.ndarray) -> np.ndarray:
        small = np.vander(x, _BLOCK + 1, increasing=True)
        large = np.vander(small[:, -1], self.degree // _BLOCK + 1, increasing=True)
        values = np.zeros((len(x), self.size**2), x.dtype)
        if len(self._entries):
            parts = small[:, :-1] @ (self._complex if np.iscomplexobj(x) else self._coefficients)
            parts *= large.take(self._blocks, axis=1)
            values[:, self._entries] = np.add.reduceat(parts, self._starts, axis=1)
        return values.reshape(len(x), self.size, self.size)


def core_states(A: csr_array, most: int) -> np.ndarray | None:
    """States that between them lie on every cycle of A, chosen greedily; None if over `most`."""
    core = A.diagonal() != 0
    while core.sum() <= most:
        (others,) = np.nonzero(~core)
        links = csr_array(A[others][:, others] != 0)
        _, labels = connected_components(links, connection="strong")
        (cyclic,) = np.nonzero(np.bincount(labels, minlength=1) > 1)
        if not len(cyclic):
            # With the states where paths join, or else those where they part, no two entries in
            # different rows and columns share a line. That keeps the polynomials few and short.
            wider = min(
                (core | (csr_array(A != 0).sum(axis) > 1) for axis in (1, 0)), key=np.count_nonzero
            )
            return np.flatnonzero(wider if wider.sum() <= 2 * most else core)
        traffic = links.sum(0) * links.sum(1)
        core[others[[np.argmax(traffic * (labels == label)) for label in cyclic]]] = True
    return None


def eliminated(whole: csr_array, order: int, core: np.ndarray) -> Terms:
    """The paths among the core and the signals, with the number of other states on each as power.

    `whole` is (A, B; C, D), and A has `order` rows. In the result the core comes first.
    """
    kept = np.concatenate([core, np.arange(order, len(whole.diagonal()))])
    lines = np.setdiff1d(np.arange(order), core)
    to_kept, to_lines = whole[kept], whole[lines]
    out, along = to_kept[:, lines], to_lines[:, lines]
    response, inside = to_kept[:, kept].toarray(), to_lines[:, kept].toarray()
    found = []
    for power in range(len(lines) + 1):
        rows, columns = np.nonzero(response)
        found.append((rows, columns, np.full(len(rows), power), response[rows, columns]))
        if not inside.any():
            break
        response, inside = out @ inside, along @ inside
    return Terms(*map(np.concatenate, zip(*found, strict=True)))


def without_copies(A: csr_array) -> csr_array:
    """A, less the states whose update repeats another's. Only eigenvalues at 0 are lost.

    A predictor holds the same past inputs as the plant. Left apart, the two registers would turn
    rounding errors into a ring of poles that the loop does not have.
    """
    n, diagonal = len(A.diagonal()), A.diagonal()[A.indices]
    # The diagonal has been stored less 1, which rounds it. Its copy in another row has not.
    values = np.where((diagonal != 0) & ((A.data - 1) + 1 == diagonal), diagonal, A.data)
    twin, states = np.arange(n), list(range(n))
    while True:
        seen = {}
        for state in states:
            span = slice(A.indptr[state], A.indptr[state + 1])
            row = twin[A.indices[span]].tobytes(), values[span].tobytes()
            if (first := seen.setdefault(row, state)) != state:
                twin[twin == state] = first
        left = [state for state in reversed(states) if twin[state] == state]
        if len(left) == len(states):
            break
        states = left
    kept, index = np.unique(twin, return_inverse=True)
    merging = scipy.sparse.coo_array((np.ones(n), (np.arange(n), index)), (n, len(kept)))
    return csr_array(A[kept] @ merging)
