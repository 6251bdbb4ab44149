"""What all candidates of one run share."""

import functools
import math
from dataclasses import dataclass
from typing import TypeVar

import equinox as eqx
import jax
import numpy as np

from ... import tuning
from ...design.local_design import LocalDesign
from ...model.training_hooks import Parametrization
from ...runtime.arrays import cast, to_numpy
from ..checkpoints import Checkpoints
from ..problem import TrainingProblem
from ..sampling import Draws
from ..stability_check import StabilityCheck
from ..validation import Validation, validate

T = TypeVar("T")


@dataclass(frozen=True)
class Context:
    problem: TrainingProblem
    design: LocalDesign
    check: StabilityCheck | None
    checkpoints: Checkpoints
    side_by_side: bool
    estimated: bool = False
    """Whether the outputs are estimates, whose slope is too unsure to give up margins."""
    linear: bool = False
    """Whether the whole loop is, so that its linearised margins are its real ones."""
    line: int = 0
    """Room for the delays that episodes are trained under, in samples; 0 for no stress."""

    @property
    def is_patient(self) -> bool:
        """Whether the cost's own optimum is too slow to arrive within an episode."""
        return bool(np.isinf(self.problem.slack).all())

    @property
    def brisk(self) -> float:
        """The rate of decay, per sample, beyond which no mode need be hurried."""
        own = -math.log(self.design.radius + 1e-9)
        return min(tuning.BRISK / self.problem.task.horizon, own / 2)

    def typed(self, tree: T) -> T:
        """Floats as arrays of the precision that training runs in, so that none is compiled in."""
        arrays = jax.tree.map(lambda a: np.asarray(a) if isinstance(a, float) else a, tree)
        return cast(arrays, self.problem.dtype)

    def tried(self, parameters: Parametrization, shrink: float) -> Validation:
        """How a policy does from starts, and under noise, that are so many times smaller."""
        x0, goals = self.problem.episodes.x0, self.problem.targets.x
        nearer = eqx.tree_at(lambda p: p.episodes.x0, self.problem, goals + (x0 - goals) / shrink)
        draws = self._draws._replace(noise_level=1 / shrink)
        return to_numpy(validate(nearer, parameters, *self.typed((draws, 0.0)))[1])

    @functools.cached_property
    def _draws(self) -> Draws:
        return Draws.of(self.problem, np.random.default_rng(0))


def scores_of(found: Validation) -> np.ndarray:
    """Each episode's cost, which is high for one that diverged."""
    lost = np.maximum(found.scores, tuning.DIVERGED_COST * np.median(np.abs(found.scores)))
    return np.where(found.ok, found.scores, lost)
