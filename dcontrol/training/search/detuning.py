"""Find a linear design at the goal that has the margins, at the least cost, to start from."""

import math
from collections.abc import Callable

import equinox as eqx
import jax
import numpy as np

from ... import tuning
from ...design.detuning import Detuning
from ...model.requirements import missing
from ...model.training_hooks import Parametrization
from ...runtime.arrays import cast
from ..stability_check import StabilityCheck
from ..validation import Validation
from .context import Context, scores_of

_RAYS = np.array(
    [
        (1, 0, 0, 0, 0),
        (1, 0, 1, 0, 0),
        (0, 0, 0, 1, 0),
        (1, 0, 0, 1, 0),
        (0.5, 0, 0, -1, -1),
        (0, 0, -1, 0, 0),
        (0.5, 0, -1, -1, -1),
        (1, 1, 0, 0, 0),
        (-0.5, 1, 0, 0, 0),
    ]
)
"""The usual ways to buy margins, and one to buy speed, as directions of `Detuning`."""

_LENGTHS, _STRIDES, _MOST_DECADES = (1, 2, 3, 4.5, 6, 9), (1, 0.5, 0.5, 0.25), 12
_UNSTABLE = 1e4

Detuner = Callable[[Detuning], Parametrization | None]


def _response_lack(context: Context, found: Validation) -> float:
    aims = context.problem.response
    return sum(
        max(0, missing(name, float(found.response[name]), float(aims[name]))) for name in aims
    )


def _suffices(context: Context, check: StabilityCheck, design: Parametrization) -> bool:
    design = cast(design, context.problem.dtype)
    if check.wanting(design.assembled(), 0)[0] > 0:
        return False
    return not (context.problem.response and _response_lack(context, context.tried(design, 1.0)))


class _Designs:
    """The designs that have been tried, and the best of them."""

    def __init__(self, context: Context, check: StabilityCheck, make: Detuner) -> None:
        self._context, self._check, self._make = context, check, make
        self._seen, self._cheapest = set[bytes](), math.inf
        self.point, self.loss = np.zeros(len(Detuning._fields)), math.inf
        self.best: Parametrization | None = None

    def judge(self, design: Parametrization, point: np.ndarray) -> float:
        """The logarithm of its cost, plus a penalty; or infinity if that cannot be the least."""
        design = cast(design, self._context.problem.dtype)
        key = b"".join(np.asarray(a).tobytes() for a in jax.tree.leaves(design) if eqx.is_array(a))
        if key in self._seen:  # The policy has no use for the knob that was turned.
            return math.inf
        self._seen.add(key)
        spare = self.loss - self._cheapest if self._cheapest < math.inf else math.inf
        enough = max(spare / tuning.DETUNING_PENALTY, 0)
        wanting, decay = self._check.wanting(design.assembled(), enough)
        if (wanting := max(0, wanting)) > enough:
            return math.inf
        if wanting > 1:
            loss = _UNSTABLE + wanting
        else:
            loss = self._cost(design)
            # A slow mode that these starts do not excite would hold on to what large ones do.
            loss += tuning.STRAY_PENALTY * max(0, 1 - decay / self._context.brisk)
            self._cheapest = min(self._cheapest, loss)
            misses = wanting > 1 - 1 / tuning.MARGIN_HEADROOM
            loss += tuning.DETUNING_PENALTY * (wanting + misses / 3)
        if loss < self.loss - 1e-3:
            self.point, self.loss, self.best = point, loss, design
        return loss

    def _cost(self, design: Parametrization) -> float:
        """From small starts and from the task's, which a linear law may not bring home at all."""
        small, full = (
            self._context.tried(design, shrink) for shrink in (tuning.LINEAR_SHRINK, 1.0)
        )
        cost = sum(math.log(abs(scores_of(each).mean()) + 1e-300) for each in (small, full)) / 2
        cost += tuning.DETUNING_PENALTY * _response_lack(self._context, full) / 2
        return cost + tuning.STRAY_PENALTY * float(2 - small.close - full.close) / 2

    def improves(self, point: np.ndarray) -> bool:
        before = self.loss
        if np.abs(point).max() <= _MOST_DECADES and (design := self._make(Detuning(*point))):
            self.judge(design, point)
        return self.loss < before


def robust_start(
    context: Context, start: Parametrization, show: Callable[[float], None]
) -> Parametrization:
    """`start`, unless it lacks margins or speed and another design lacks less.

    Rays of designs are tried first, and a pattern search (Hooke and Jeeves, 1961) goes on from the
    best.
    """
    check = context.check
    if check is None or _suffices(context, check, start):
        return start
    if (make := start.detuner(check.task)) is None:
        return start
    designs = _Designs(context, check, make)
    designs.judge(start, designs.point)
    for done, length in enumerate(_LENGTHS):
        show(done / (len(_LENGTHS) + len(_STRIDES)))
        for ray in () if _suffices(context, check, designs.best or start) else _RAYS:
            designs.improves(length * ray)
    moves = np.vstack([np.eye(len(designs.point)), _RAYS[[1, 4]]])
    for done, stride in enumerate(_STRIDES, len(_LENGTHS)):
        show(done / (len(_LENGTHS) + len(_STRIDES)))
        for move in stride * moves:
            for step in (move, -move):
                while designs.improves(designs.point + step):
                    pass
    return designs.best or start
