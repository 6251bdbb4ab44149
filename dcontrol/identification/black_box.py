"""Linear, piecewise linear and neural models: where to start them, and the choice among them."""

from typing import Any

import numpy as np

from ..errors import InputError
from ..model.log import Log, held_inputs
from ..runtime import cores
from . import stages
from .committee import agreed
from .data import Data, fitted_rows
from .fit import Fit
from .guess import Guess, Units
from .subspace import Linear, Subspace


class BlackBox:
    """The search for a model of some pieces of logs."""

    def __init__(self, pieces: list[Log], angles: np.ndarray, seed: int) -> None:
        self._units, self._angles = Units.of(pieces, angles), angles
        self._rng, every = np.random.default_rng(seed), -(-sum(map(len, pieces)) // 20_000)
        self._scaled = [self._gapless(piece[: fitted_rows(piece)]) for piece in pieces[::every]]
        self.data = Data.of(pieces)
        self._few = self.data.sample()

    def _gapless(self, piece: Log) -> tuple[np.ndarray, np.ndarray]:
        """Scaled inputs and outputs, with missing outputs interpolated. It is only for a guess."""
        rows, y = np.arange(len(piece)), (piece.y - self._units.y[0]) / self._units.y[1]
        for column, angle in zip(y.T, self._angles, strict=True):
            seen = np.isfinite(column)
            values = np.unwrap(column[seen]) if angle else column[seen]
            column[:] = np.interp(rows, rows[seen], values) if seen.any() else 0
        known = np.where(np.isnan(piece.u).all(0), self._units.u[0], piece.u)
        return (held_inputs(known) - self._units.u[0]) / self._units.u[1], y

    def linear(self, states: int | None) -> tuple[Fit, Fit]:
        """The best model without the held-out rows, and the final one."""
        if self._angles.any():
            raise InputError("A linear model has no `angles`. Unwrap them, or fit a neural model.")
        best = stages.judged(self._guess(self._start(states)), self._few, 40).fit
        return best, stages.on_all_data(best, self.data)

    def _start(self, states: int | None, least: int = 1) -> Linear:
        """The subspace model. By default, of the least order that predicts as well as any."""
        most = states or max(least, min(4 + 2 * len(self._angles), 12))
        subspace = Subspace(self._scaled, most)

        def scored(order: int) -> tuple[float, int]:
            guess = self._guess(subspace.model(order), idle=most - order)
            fit = stages.likeliest(guess, self._few.fitted(), 16)
            return stages.graded(fit, self._few).score + 0.04 * order, order

        scores = []
        for order in () if states else range(least, most + 1, 2):
            scores += cores.each(scored, range(order, min(order + 2, most + 1)))
            if min(scores)[1] < order:
                break
        return subspace.model(states or min(scores)[1])

    def nonlinear(self, kind: str, states: int | None, width: int) -> tuple[Fit, Fit]:
        """The best model without the held-out rows, and the final one."""
        p, starts = len(self._angles), []
        if self._angles.any():
            states = states or p + len(self._without_rates())
            if states < p:
                raise InputError(f"With `angles`, `states` must be at least the {p} outputs.")
        else:
            start = self._start(states, max(2, min(p, 6)))
            states, starts = len(start.dynamics), [(start, False)] * 2
        if states >= p:
            starts.insert(1, (self._chains(states), True))

        def guess(number: int) -> Fit:
            start, measured = starts[number % len(starts)]
            return self._guess(start, kind, width, measured)

        found = cores.each(lambda fit: stages.judged(fit, self._few, 70), [guess(0), guess(1)])
        fits = [judged.fit for judged in sorted(found, key=lambda judged: judged.score)]
        finals = cores.each(lambda fit: stages.on_all_data(fit, self._few), fits)
        final = agreed(finals, guess, self.data, self._rng)
        return fits[0], final if len(self._few.chunks) == len(
            self.data.chunks
        ) else stages.on_all_data(final, self.data)

    def _changes(self) -> tuple[np.ndarray, np.ndarray]:
        """Each output's mean change in a sample around each row, and the output there."""
        pairs = [((y[3:] - y[:-3]) / 3, (y[1:-2] + y[2:-1]) / 2) for _, y in self._scaled]
        change, middle = map(np.concatenate, zip(*pairs, strict=True))
        return change, middle

    def _without_rates(self) -> list[int]:
        """The outputs that neither are the rate of another nor have their own rate measured."""
        change, middle = self._changes()
        p = len(self._angles)
        paired = np.abs(np.nan_to_num(np.corrcoef(change.T, middle.T)[:p, p:])) > 0.7
        paired &= ~np.eye(p, dtype=bool) & ~self._angles[None]
        return [i for i in range(p) if not (paired[i].any() or paired[:, i].any())]

    def _chains(self, states: int) -> Linear:
        """The first states are the outputs, and each further one is the rate of an earlier one."""
        p, m = len(self._angles), len(self._units.u[0])
        pace = np.r_[self._changes()[0].std(0) + 1e-4, np.zeros(states - p)]
        alone = self._without_rates()
        sources = [*alone, *(i for i in range(p) if i not in alone), *range(p, states)]
        dynamics = np.eye(states, states + m + 1)
        for rate, source in enumerate(sources[: states - p], p):
            dynamics[source, rate], dynamics[rate, rate] = pace[source], 0.9
            pace[rate] = min(0.5, 2 * pace[source])
        return Linear(dynamics, np.eye(p, states + 1), pace / 2, pace[:p] / 4)

    def _guess(self, start: Linear, *shape: Any, **more: Any) -> Fit:
        return Guess(start, *shape, **more).fit(self._units, self._rng)
