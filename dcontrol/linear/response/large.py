"""The frequency response of a system with too many states for the pencils of `frequency`."""

import abc
import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import scipy.sparse
from scipy.sparse import csr_array

from . import lags
from .aberth import Characteristic
from .frequency import Matrices, Response, back_substitute, in_batches, resolvent
from .panels import Panels

MOST_CORE_STATES = 64
"""Delay lines are eliminated if no more than so many states remain."""

_FEWEST_WITH_LINES, _FEWEST_DENSE = 80, 250
"""The orders from which the panels are quicker than the pencils."""

_MOST_TOGETHER = 10


Values = Callable[[np.ndarray], tuple[np.ndarray, ...]]
"""As `Response.with_term_sizes`."""


class LargeSystem(Response, abc.ABC):
    """A square system, and the panels that the responses of any of its signals share."""

    @abc.abstractmethod
    def among(self, signals: list[int]) -> Values:
        """The response from these inputs to the outputs of the same numbers."""

    def group(self, signals: Sequence[int]) -> "_Group":
        """A set of signals that includes these."""
        return _Group(self, list(signals))

    @staticmethod
    def of(system: Matrices, dt: float | None) -> "LargeSystem | None":
        """None for a system that `Response` handles sooner. A sampled one is given with A - I."""
        n = len(system.A)
        if n < _FEWEST_WITH_LINES or not all(np.isfinite(M).all() for M in system):
            return None
        if dt is not None and np.count_nonzero(system.A) < 2 * MOST_CORE_STATES * n:
            A = csr_array(csr_array(system.A) + scipy.sparse.identity(n))
            # Each frequency costs the cube of the core, so a large one pays only in a long loop.
            core = lags.core_states(A, min(MOST_CORE_STATES, max(20, n // 30)))
            if core is not None:
                return Delayed(system, dt, A, core)
        return Dense(system, dt) if n >= _FEWEST_DENSE else None

    @functools.cached_property
    def unit(self) -> float:
        """The v at a quarter turn of the circle, to which a continuous system's axis is bent."""
        sizes = np.abs(self.poles)
        return float(np.median(sizes[sizes > 0])) if self.dt is None and sizes.any() else 1.0

    @functools.cached_property
    def panels(self) -> Panels:
        poles = self.poles
        with np.errstate(all="ignore"):
            z = poles + 1 if self.dt is not None else (self.unit + poles) / (self.unit - poles)
            return Panels(np.log(z), len(self.given.A))

    def v(self, angles: np.ndarray) -> np.ndarray:
        return self.unit * np.tan(angles / 2)


class Dense(LargeSystem):
    """A large system with no structure to use. One Schur form serves all its signals."""

    def among(self, signals: list[int]) -> Values:
        (_, B, C, D), (T, Z) = self.system, self.schur
        B, C, D = Z.conj().T @ B[:, signals], C[signals] @ Z, D[signals][:, signals]

        def batch(v: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return self._outputs(back_substitute(T, B, self.points(v)).transpose(1, 0, 2), C, D, v)

        return lambda v: in_batches(batch, v, B.size, numbers=2**20)


class Delayed(LargeSystem):
    """A sampled system that is mostly delay lines. Its A is given less the identity."""

    def __init__(self, system: Matrices, dt: float, A: csr_array, core: np.ndarray) -> None:
        super().__init__(system, dt)
        self._A, self._core, self._all = A, core, _Group(self, list(range(len(system.D))))

    def group(self, signals: Sequence[int]) -> "_Group":
        """Behind delay lines, a few signals cost no more than one."""
        return self._all if len(self.given.D) <= _MOST_TOGETHER else super().group(signals)

    @functools.cached_property
    def _characteristic(self) -> Characteristic:
        A = lags.without_copies(self._A)
        core = lags.core_states(A, MOST_CORE_STATES)
        if core is None:
            A, core = self._A, self._core
        return Characteristic(lags.eliminated(A, len(A.diagonal()), core), len(core))

    @functools.cached_property
    def _roots(self) -> np.ndarray | None:
        with np.errstate(all="ignore"):
            return self._characteristic.roots()

    @functools.cached_property
    def poles(self) -> np.ndarray:
        if self._roots is None:  # Slow, but it cannot fail.
            return super().poles
        order = len(self.given.A)
        roots = self._roots[np.argsort(-np.abs(self._roots))][:order]  # Any more are 0.
        return np.pad(roots, (0, order - len(roots))) - 1

    @property
    def stable(self) -> bool:
        if self._roots is None:
            return super().stable
        with np.errstate(all="ignore"):
            return self._characteristic.is_stable(self._roots)

    def among(self, signals: list[int]) -> Values:
        (A, B, C, D), core, r = self.given, self._core, len(self._core)
        blocks = [[self._A, B[:, signals]], [C[signals], D[signals][:, signals]]]
        whole = csr_array(scipy.sparse.bmat([[csr_array(M) for M in row] for row in blocks]))
        terms = lags.eliminated(whole, len(A), core)
        # The diagonal is taken less 1, as given, which keeps the digits of poles near 1.
        own = (terms.rows == terms.columns) & (terms.rows < r) & (terms.powers == 0)
        terms, diagonal = terms._replace(values=terms.values * ~own), np.diag(A[core, core])[None]
        paths = lags.MatrixPolynomial(terms, r + len(signals))
        sizes = lags.MatrixPolynomial(terms._replace(values=np.abs(terms.values)), paths.size)
        sizes = sizes(np.ones(1)) * (1 + paths.degree / 25)  # Errors add up in a high power.

        def batch(v: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            less_one = self.points(v)
            P = paths(1 + less_one.conj())
            X = resolvent(P[:, :r, :r] + diagonal, P[:, :r, r:], less_one, off_poles=True)
            return P[:, r:, :r] @ X + P[:, r:, r:], sizes[:, r:, :r] @ np.abs(X) + sizes[:, r:, r:]

        return lambda v: in_batches(batch, v, paths.width)


@dataclass
class _Group:
    large: LargeSystem
    signals: list[int]

    @functools.cached_property
    def evaluate(self) -> Values:
        return self.large.among(self.signals)

    @functools.cached_property
    def table(self) -> np.ndarray:
        """The values at the panels' nodes."""
        return self.evaluate(self.large.v(self.large.panels.nodes))[0]


class LargeResponse(Response):
    """The response among some signals of a `LargeSystem`."""

    def __init__(self, large: LargeSystem, signals: Sequence[int]) -> None:
        self._large, self.dt, self._added = large, large.dt, 0.0
        self._group = large.group(signals)
        own = [self._group.signals.index(signal) for signal in signals]
        self._own = (slice(None), *np.ix_(own, own))

    def _table(self) -> np.ndarray:
        return self._group.table[self._own]

    def plus(self, amount: float) -> "LargeResponse":
        other = copy.copy(self)
        other._added += amount
        return other

    @functools.cached_property
    def corner_frequencies(self) -> np.ndarray:
        return self._large.v(self._large.panels.middles)

    def _shifted(self, values: np.ndarray) -> np.ndarray:
        return values + self._added * np.eye(values.shape[1])[None]

    def with_term_sizes(self, v: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values, sizes = (M[self._own] for M in self._group.evaluate(v))
        return self._shifted(values), sizes + abs(self._added)

    def _roots(self, values: np.ndarray) -> np.ndarray:
        return self._large.v(self._large.panels.roots(values))

    def real_frequencies(self) -> np.ndarray:
        return self._roots(np.imag(self._table()[:, 0, 0]))

    def imaginary_frequencies(self) -> np.ndarray:
        return self._roots(np.real(self._table()[:, 0, 0]) + self._added)

    def level_frequencies(self, level: float, scale: np.ndarray | None = None) -> np.ndarray:
        G = self._shifted(self._table()) / level
        if G.shape[1] == 1:
            return self._roots(np.abs(G[:, 0, 0]) ** 2 - 1)
        if scale is not None:
            G = G * (scale[:, None] / scale[None])[None]
        gram = G.conj().transpose(0, 2, 1) @ G
        return self._roots(np.linalg.det(gram - np.eye(G.shape[1])[None]).real)
