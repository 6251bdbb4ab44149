"""Linear, piecewise linear and neural models: their first guesses, and the choice among them."""

import dataclasses

import jax
import numpy as np

from ...errors import InputError
from ...estimation.belief import Belief
from ...model.build import discrete
from ...model.log import Log, held_inputs
from ...model.signals import wrap
from ...simulation import cores
from . import stages
from .committee import agreed
from .data import Data, fitted_rows
from .fit import Fit, Prior
from .likelihood import Noise
from .network import LearnedOutput, LearnedStep, Weights
from .subspace import Linear, Subspace

_OUTPUT_WIDTH = 6


class BlackBox:
    """The search for a model of some pieces of logs."""

    def __init__(self, pieces: list[Log], angles: np.ndarray, seed: int) -> None:
        self._first, self._angles = pieces[0], angles
        self._rng = np.random.default_rng(seed)
        u, y = (np.concatenate([getattr(piece, name) for piece in pieces]) for name in "uy")
        self._u = np.nanmean(u, 0), np.nanstd(u, 0)
        self._y = np.where(angles, 0, np.nanmean(y, 0)), np.where(angles, 1, np.nanstd(y, 0))
        self._y_size = np.nanstd(np.where(angles, wrap(y, angles), y), 0)
        every = -(-len(y) // 20_000)
        self._scaled = [self._gapless(piece[: fitted_rows(piece)]) for piece in pieces[::every]]
        m, p = u.shape[1], y.shape[1]
        nothing = Linear(np.zeros((1, m + 2)), np.zeros((p, 2)), np.ones(1), np.ones(p))
        self.data = Data.of(pieces, self._guess("linear", nothing, 0).plant)
        self._few = self.data.sample()

    def _gapless(self, piece: Log) -> tuple[np.ndarray, np.ndarray]:
        """Scaled inputs and outputs, with missing outputs interpolated. It is only for a guess."""
        rows, y = np.arange(len(piece)), (piece.y - self._y[0]) / self._y[1]
        for column, angle in zip(y.T, self._angles, strict=True):
            seen = np.isfinite(column)
            values = np.unwrap(column[seen]) if angle else column[seen]
            column[:] = np.interp(rows, rows[seen], values) if seen.any() else 0
        known = np.where(np.isnan(piece.u).all(0), self._u[0], piece.u)
        return (held_inputs(known) - self._u[0]) / self._u[1], y

    def linear(self, states: int | None) -> tuple[Fit, Fit]:
        """The best model without the held-out rows, and the final one."""
        if self._angles.any():
            raise InputError("A linear model has no `angles`. Unwrap them, or fit a neural model.")
        best = stages.judged(self._guess("linear", self._start(states), 0), self._few, 40).fit
        return best, stages.on_all_data(best, self.data)

    def _start(self, states: int | None, least: int = 1) -> Linear:
        """The subspace model. By default, of the least order that predicts as well as any."""
        most = states or max(least, min(4 + 2 * len(self._angles), 12))
        subspace = Subspace(self._scaled, most)

        def scored(order: int) -> tuple[float, int]:
            # Idle states pad each order to the largest, so that all share one compiled program.
            guess = self._guess("linear", _padded(subspace.model(order), most), 0, order)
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
            return self._guess(kind, start, width, measured=measured)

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
        p, m = len(self._angles), len(self._u[0])
        pace = np.r_[self._changes()[0].std(0) + 1e-4, np.zeros(states - p)]
        alone = self._without_rates()
        sources = [*alone, *(i for i in range(p) if i not in alone), *range(p, states)]
        dynamics = np.eye(states, states + m + 1)
        for rate, source in enumerate(sources[: states - p], p):
            dynamics[source, rate], dynamics[rate, rate] = pace[source], 0.9
            pace[rate] = min(0.5, 2 * pace[source])
        return Linear(dynamics, np.eye(p, states + 1), pace / 2, pace[:p] / 4)

    def _guess(
        self,
        kind: str,
        start: Linear,
        width: int,
        active: int | None = None,
        measured: bool = False,
    ) -> Fit:
        """`start` with a silent network. If `measured`, the first states stay the outputs."""
        (p, _), n, rng = start.readout.shape, len(start.dynamics), self._rng
        angles = np.pad(self._angles, (0, n - p)) if measured else np.zeros(n, bool)
        change = start.dynamics - np.eye(*start.dynamics.shape)
        change = np.insert(change, [n] * angles.sum(), 0, axis=1)
        seen, inputs = n + angles.sum() + 1, change.shape[1]
        second = 0 if measured or not width else _OUTPUT_WIDTH
        pace = np.hypot(np.linalg.norm(change, axis=1), start.process)[:, None]

        def layer(rows: int, columns: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            scale = np.r_[np.full(columns - 1, (columns - 1) ** -0.5), 1] * np.ones((rows, 1))
            return rng.normal(size=scale.shape) * scale, scale, np.r_[: columns - 1, -1000]

        hidden, output_hidden = layer(width, inputs), layer(second, seen)
        top, output_top = pace * np.ones(width) / (width or 1) ** 0.5, np.full((p, second), 0.1)
        weights = Weights(
            change, hidden[0], 0.01 * top * rng.normal(size=top.shape),
            start.readout, output_hidden[0], 0.01 * output_top * rng.normal(size=output_top.shape),
        )  # fmt: skip
        live = np.arange(n) < (active or n)
        scale = Weights(
            pace * np.outer(live, np.r_[live, np.ones(inputs - n)]), hidden[1], top,
            np.outer(np.ones(p), np.r_[live, 1]) * (not measured), output_hidden[1], output_top,
        )  # fmt: skip
        groups = Weights(
            np.array(-1), hidden[2], inputs + np.arange(n)[:, None],
            np.array(-1), inputs + n + np.minimum(output_hidden[2], 0), np.array(inputs + n + 1),
        )  # fmt: skip
        free = tuple(bool(np.any(leaf)) for leaf in jax.tree.leaves(scale))

        def flat(tree: Weights) -> np.ndarray:
            rows = zip(jax.tree.leaves(tree), jax.tree.leaves(scale), free, strict=True)
            return np.concatenate([np.broadcast_to(a, s.shape).ravel() for a, s, f in rows if f])

        centre = flat(dataclasses.replace(weights, top=0 * top, output_top=0 * output_top))
        weak = np.array(0.1 if width else 1e-2)
        precision = flat(Weights(weak, 1, 1, weak, 1, 1))
        prior = Prior(free, centre, flat(scale), precision, np.maximum(flat(groups), -1))
        plant = discrete(
            LearnedStep(kind, angles, *self._u),
            dt=self._first.dt,
            states=(names := _state_names(n, self._first)),
            inputs=self._first.inputs,
            outputs=self._first.outputs,
            output=LearnedOutput(kind, angles, *self._y),
            params=weights,
            angles=[name for name, angle in zip(names, angles, strict=True) if angle],
        )
        levels = np.log(np.r_[start.process, start.sensor * self._y[1]])
        noise = Noise(levels, Belief(np.zeros(n), np.diag(1.0 + angles)))
        return Fit(plant, noise, np.r_[np.ones(n), self._y_size], prior, np.ones(n + p, bool))


def _padded(model: Linear, states: int) -> Linear:
    n = len(model.dynamics)
    dynamics, readout = (np.insert(M, [n] * (states - n), 0, axis=1) for M in model[:2])
    process = np.pad(model.process, (0, states - n), constant_values=1)
    return Linear(np.pad(dynamics, ((0, states - n), (0, 0))), readout, process, model.sensor)


def _state_names(count: int, log: Log) -> tuple[str, ...]:
    prefix = "x"
    while {f"{prefix}{i}" for i in range(count)} & {*log.inputs, *log.outputs}:
        prefix += "_"
    return tuple(f"{prefix}{i}" for i in range(count))
