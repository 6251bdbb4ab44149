"""A black box before its fit: a linear model, a network that adds little, and their prior."""

from itertools import compress

import numpy as np

from ..estimation.belief import Belief
from ..model.build import discrete
from ..model.log import Log
from ..model.signals import wrap
from .fit import Fit, Prior
from .likelihood import Noise
from .network import LearnedOutput, LearnedStep, Weights
from .subspace import LinearModel

_OUTPUT_WIDTH = 6
_UNGROUPED = -1
"""The group of a weight whose precision stays as it is."""


class Initialiser:
    """`u` and `y` are the (mean, scale) of the inputs and outputs. Angles stay in radians."""

    def __init__(self, pieces: list[Log], angles: np.ndarray, rng: np.random.Generator) -> None:
        u, y = (np.concatenate([getattr(piece, name) for piece in pieces]) for name in "uy")
        self.u = np.nanmean(u, 0), np.nanstd(u, 0)
        self.y = np.where(angles, 0, np.nanmean(y, 0)), np.where(angles, 1, np.nanstd(y, 0))
        self._log, self._angles, self._rng = pieces[0], angles, rng
        self._spread = np.nanstd(wrap(y, angles), 0)

    def __call__(
        self, start: LinearModel, kind: str = "linear", width: int = 0, unused: int = 0
    ) -> Fit:
        """`unused` states are added, so that models of several orders share compiled code."""
        start, log, prefix = start.padded(unused), self._log, "x"
        n, p = len(start.dynamics), len(start.readout)
        angles = np.pad(self._angles, (0, n - p)) if start.measured else np.zeros(n, bool)
        weights, prior = self._weights(start, width, unused, int(angles.sum()))
        while set(names := [f"{prefix}{i}" for i in range(n)]) & {*log.inputs, *log.outputs}:
            prefix += "_"
        plant = discrete(
            LearnedStep(kind, angles, *self.u),
            dt=log.dt,
            states=names,
            inputs=log.inputs,
            outputs=log.outputs,
            output=LearnedOutput(kind, angles, *self.y),
            params=weights,
            angles=list(compress(names, angles)),
        )
        levels = np.log(np.r_[start.process, start.sensor * self.y[1]])
        noise = Noise(levels, Belief(np.zeros(n), np.diag(1.0 + angles)))
        return Fit(plant, noise, np.r_[np.ones(n), self._spread], prior, np.ones(n + p, bool))

    def _weights(
        self, start: LinearModel, width: int, unused: int, cosines: int
    ) -> tuple[Weights, Prior]:
        n, p = len(start.dynamics), len(start.readout)
        change = start.dynamics - np.eye(*start.dynamics.shape)
        change = np.insert(change, [n] * cosines, 0, axis=1)
        inputs, second = change.shape[1], _OUTPUT_WIDTH if width and not start.measured else 0
        rate = np.hypot(np.linalg.norm(change, axis=1), start.process)[:, None]
        used, weak = np.arange(n) < n - unused, 0.1 if width else 0.01

        def layer(units: int, columns: int) -> np.ndarray:
            return np.tile(np.r_[np.full(columns - 1, (columns - 1) ** -0.5), 1], (units, 1))

        layers = layer(width, inputs), layer(second, n + cosines + 1)
        tops = rate * np.ones(width) / (width or 1) ** 0.5, np.full((p, second), 0.1)
        hidden, output_hidden = (a * self._rng.normal(size=a.shape) for a in layers)
        top, output_top = (0.01 * a * self._rng.normal(size=a.shape) for a in tops)
        # The centre, scale, precision and group of each field of `Weights`. Each input of the
        # network, and each state that it drives, has a precision of its own.
        table = [
            (change, rate * np.outer(used, np.r_[used, np.ones(inputs - n)]), weak, _UNGROUPED),
            (hidden, layers[0], 1, np.r_[: inputs - 1, _UNGROUPED]),
            (0, tops[0], 1, inputs + np.arange(n)[:, None]),
            (start.readout, np.r_[used, 1.0] * (not start.measured), weak, _UNGROUPED),
            (output_hidden, layers[1], 1, np.r_[np.full(n + cosines, inputs + n), _UNGROUPED]),
            (0, tops[1], 1, inputs + n + 1),
        ]
        free = tuple(bool(np.any(row[1])) for row in table)
        columns = zip(*(np.broadcast_arrays(*row) for row in compress(table, free)), strict=True)
        prior = Prior(free, *(np.concatenate(column, axis=None) for column in columns))
        return Weights(change, hidden, top, start.readout, output_hidden, output_top), prior
