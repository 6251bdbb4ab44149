"""A black box before its fit: a linear model, a silent network, and the prior of their weights."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from ..estimation.belief import Belief
from ..model.build import discrete
from ..model.log import Log
from ..model.signals import wrap
from .fit import Fit, Prior
from .likelihood import Noise
from .network import LearnedOutput, LearnedStep, Weights
from .subspace import Linear

_OUTPUT_WIDTH = 6
_ALONE = -1
"""The group of a weight whose precision stays as it is."""


class Units(NamedTuple):
    """The (mean, scale) of the inputs and of the outputs. Angles stay in radians."""

    example: Log
    angles: np.ndarray
    u: tuple[np.ndarray, np.ndarray]
    y: tuple[np.ndarray, np.ndarray]
    spread: np.ndarray

    @staticmethod
    def of(pieces: list[Log], angles: np.ndarray) -> "Units":
        u, y = (np.concatenate([getattr(piece, name) for piece in pieces]) for name in "uy")
        of_y = np.where(angles, 0, np.nanmean(y, 0)), np.where(angles, 1, np.nanstd(y, 0))
        of_u = np.nanmean(u, 0), np.nanstd(u, 0)
        return Units(pieces[0], angles, of_u, of_y, np.nanstd(wrap(y, angles), 0))


class Guess(NamedTuple):
    start: Linear
    kind: str = "linear"
    width: int = 0
    measured: bool = False
    """Whether the first states are the outputs, and stay so."""
    idle: int = 0
    """States to add that take no part, so that models of several orders share compiled code."""

    def fit(self, units: Units, rng: np.random.Generator) -> Fit:
        start, log = _padded(self.start, self.idle), units.example
        n, p = len(start.dynamics), len(start.readout)
        angles = np.pad(units.angles, (0, n - p)) if self.measured else np.zeros(n, bool)
        weights, prior = self._weights(start, int(angles.sum()), rng)
        names = _state_names(n, log)
        plant = discrete(
            LearnedStep(self.kind, angles, *units.u),
            dt=log.dt,
            states=names,
            inputs=log.inputs,
            outputs=log.outputs,
            output=LearnedOutput(self.kind, angles, *units.y),
            params=weights,
            angles=[name for name, angle in zip(names, angles, strict=True) if angle],
        )
        levels = np.log(np.r_[start.process, start.sensor * units.y[1]])
        noise = Noise(levels, Belief(np.zeros(n), np.diag(1.0 + angles)))
        return Fit(plant, noise, np.r_[np.ones(n), units.spread], prior, np.ones(n + p, bool))

    def _weights(
        self, start: Linear, cosines: int, rng: np.random.Generator
    ) -> tuple[Weights, Prior]:
        n, p, width = len(start.dynamics), len(start.readout), self.width
        change = start.dynamics - np.eye(*start.dynamics.shape)
        change = np.insert(change, [n] * cosines, 0, axis=1)
        inputs, second = change.shape[1], _OUTPUT_WIDTH if width and not self.measured else 0
        pace = np.hypot(np.linalg.norm(change, axis=1), start.process)[:, None]
        live = np.arange(n) < n - self.idle

        def layer(units: int, columns: int) -> np.ndarray:
            return np.tile(np.r_[np.full(columns - 1, (columns - 1) ** -0.5), 1], (units, 1))

        scale = Weights(
            linear=pace * np.outer(live, np.r_[live, np.ones(inputs - n)]),
            hidden=layer(width, inputs),
            top=pace * np.ones(width) / (width or 1) ** 0.5,
            readout=np.outer(np.ones(p), np.r_[live, 1]) * (not self.measured),
            output_hidden=layer(second, n + cosines + 1),
            output_top=np.full((p, second), 0.1),
        )
        drawn = (scale.hidden, scale.output_hidden, 0.01 * scale.top, 0.01 * scale.output_top)
        hidden, output_hidden, top, output_top = (a * rng.normal(size=a.shape) for a in drawn)
        weights = Weights(change, hidden, top, start.readout, output_hidden, output_top)
        # Each input of the network, and each state that it drives, has a precision of its own.
        groups = Weights(
            linear=_ALONE,
            hidden=np.r_[: inputs - 1, _ALONE],
            top=inputs + np.arange(n)[:, None],
            readout=_ALONE,
            output_hidden=np.r_[np.full(n + cosines, inputs + n), _ALONE],
            output_top=inputs + n + 1,
        )
        free = tuple(bool(np.any(leaf)) for leaf in jax.tree.leaves(scale))

        def flat(tree: Weights) -> np.ndarray:
            rows = zip(jax.tree.leaves(tree), jax.tree.leaves(scale), free, strict=True)
            return np.concatenate([np.broadcast_to(a, s.shape).ravel() for a, s, f in rows if f])

        centre = dataclasses.replace(weights, top=0, output_top=0)
        weak = 0.1 if width else 0.01
        precision = Weights(weak, 1, 1, weak, 1, 1)
        return weights, Prior(free, flat(centre), flat(scale), flat(precision), flat(groups))


def _padded(model: Linear, extra: int) -> Linear:
    n = len(model.dynamics)
    dynamics, readout = (np.insert(M, [n] * extra, 0, axis=1) for M in model[:2])
    process = np.pad(model.process, (0, extra), constant_values=1)
    return Linear(np.pad(dynamics, ((0, extra), (0, 0))), readout, process, model.sensor)


def _state_names(count: int, log: Log) -> tuple[str, ...]:
    prefix = "x"
    while {f"{prefix}{i}" for i in range(count)} & {*log.inputs, *log.outputs}:
        prefix += "_"
    return tuple(f"{prefix}{i}" for i in range(count))
