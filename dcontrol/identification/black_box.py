"""Linear, piecewise linear and neural models: where to start them, and the choice among them."""

import numpy as np

from ..errors import InputError
from ..model.log import Log, held_inputs
from ..runtime import cores
from .data import packed, training_rows
from .ensemble import distilled
from .fit import Fit, likeliest, on_all_data
from .initial import Initialiser
from .selection import score, selected
from .subspace import LinearModel, Subspace


class BlackBox:
    """The search for a model. It gives the best without the held-out rows, and the final one."""

    def __init__(self, pieces: list[Log], angles: np.ndarray, seed: int) -> None:
        self._rng, every = np.random.default_rng(seed), -(-sum(map(len, pieces)) // 20_000)
        self._initial, self._angles = Initialiser(pieces, angles, self._rng), angles
        self._scaled = [self._gapless(piece[: training_rows(piece)]) for piece in pieces[::every]]
        self.data = packed(pieces)
        self._few = self.data.subset()

    def _gapless(self, piece: Log) -> tuple[np.ndarray, np.ndarray]:
        """Scaled inputs and outputs, with missing outputs interpolated. It is only for a start."""
        (u_mean, u_scale), (y_mean, y_scale) = self._initial.u, self._initial.y
        rows, y = np.arange(len(piece)), (piece.y - y_mean) / y_scale
        for column, angle in zip(y.T, self._angles, strict=True):
            seen = np.isfinite(column)
            values = np.unwrap(column[seen]) if angle else column[seen]
            column[:] = np.interp(rows, rows[seen], values) if seen.any() else 0
        known = np.where(np.isnan(piece.u).all(0), u_mean, piece.u)
        return (held_inputs(known) - u_mean) / u_scale, y

    def linear(self, states: int | None) -> tuple[Fit, Fit]:
        if self._angles.any():
            raise InputError("A linear model has no `angles`. Unwrap them, or fit a neural model.")
        best = selected(self._initial(self._subspace_model(states)), self._few, 40)[1]
        return best, on_all_data(best, self.data)

    def _subspace_model(self, states: int | None, least: int = 1) -> LinearModel:
        """By default, of the least order that predicts as well as any."""
        most = states or max(least, min(4 + 2 * len(self._angles), 12))
        subspace = Subspace(self._scaled, most)

        def scored(order: int) -> tuple[float, int]:
            fit = self._initial(subspace.model(order), unused=most - order)
            return score(likeliest(fit, self._few.training(), 16), self._few) + 0.04 * order, order

        scores = []
        for order in () if states else range(least, most + 1, 2):
            scores += cores.each(scored, range(order, min(order + 2, most + 1)))
            if min(scores)[1] < order:
                break
        return subspace.model(states or min(scores)[1])

    def nonlinear(self, kind: str, states: int | None, width: int) -> tuple[Fit, Fit]:
        p, starts, few = len(self._angles), [], self._few
        if self._angles.any():
            states = states or p + len(self._without_rates())
            if states < p:
                raise InputError(f"With `angles`, `states` must be at least the {p} outputs.")
        else:
            starts = [self._subspace_model(states, max(2, min(p, 6)))] * 2
            states = len(starts[0].dynamics)
        if states >= p:
            starts.insert(1, self._integrator_chains(states))

        def initial(number: int) -> Fit:
            return self._initial(starts[number % len(starts)], kind, width)

        found = cores.each(lambda fit: selected(fit, few, 70), [initial(0), initial(1)])
        fits = [fit for _, fit in sorted(found, key=lambda pair: pair[0])]
        best, second = cores.each(lambda fit: on_all_data(fit, few), fits)
        final = distilled(best, second, initial, self.data, self._rng)
        return fits[0], final if len(few.y) == len(self.data.y) else on_all_data(final, self.data)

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

    def _integrator_chains(self, states: int) -> LinearModel:
        """The first states are the outputs, and each further one is the rate of an earlier one."""
        p, m = len(self._angles), len(self._initial.u[0])
        step = np.r_[self._changes()[0].std(0) + 1e-4, np.zeros(states - p)]
        alone = self._without_rates()
        sources = [*alone, *(i for i in range(p) if i not in alone), *range(p, states)]
        dynamics = np.eye(states, states + m + 1)
        for rate, source in enumerate(sources[: states - p], p):
            dynamics[source, rate], dynamics[rate, rate] = step[source], 0.9
            step[rate] = min(0.5, 2 * step[source])
        return LinearModel(dynamics, np.eye(p, states + 1), step / 2, step[:p] / 4, measured=True)
